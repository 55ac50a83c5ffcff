"""A lock for each key that is in use."""

import asyncio
from weakref import WeakValueDictionary


class KeyedLock:
    """`async with locks[key]` runs one block at a time for that key. A lock that nobody holds or awaits is freed."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())
