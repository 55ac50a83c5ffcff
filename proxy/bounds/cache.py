"""The one cache of a worker, which holds every copy that is kept to save work."""

from collections.abc import Hashable
from typing import Any

from cachetools import TTLCache

CACHE_SECONDS = 900
"""How long a worker keeps any prompt in memory after it was last cached."""

_ENTRY_OVERHEAD = 512


class Cache:
    """Holds values up to a bound on their bytes, and drops the least recently used. Its users each take a `section`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: TTLCache[Hashable, tuple[Any, int]] = TTLCache(
            capacity, CACHE_SECONDS, getsizeof=lambda entry: entry[1]
        )

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def section[Key: Hashable, Value](self) -> "CacheSection[Key, Value]":
        return CacheSection(self._entries)

    def expire(self) -> None:
        """Drops old entries. Otherwise only a write does, and an idle worker would keep prompts for ever."""
        self._entries.expire()


class CacheSection[Key: Hashable, Value]:
    """One user's keys in the cache. They share its room with all the others."""

    def __init__(self, entries: TTLCache[Hashable, tuple[Any, int]]) -> None:
        self._entries = entries

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get((self, key))
        return entry[0] if entry else None

    def put(self, key: Key, value: Value, size: int) -> None:
        """Keeps a value that takes `size` bytes of memory, unless that is more than the whole cache."""
        if size + _ENTRY_OVERHEAD <= self._entries.maxsize:
            self._entries[self, key] = value, size + _ENTRY_OVERHEAD
        else:
            self.pop(key)

    def pop(self, key: Key) -> Value | None:
        entry = self._entries.pop((self, key), None)
        return entry[0] if entry else None
