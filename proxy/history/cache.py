"""The chains and conversations that this worker has translated lately."""

from itertools import islice

from msgspec import Struct

from proxy.bounds.cache import Cache, CacheSection
from proxy.history.loaded import LoadedHistory

_MOST_STOPS = 16
_COPIES = 3  # The items, the entries and the encoded messages.
_ROW_OVERHEAD = 1024


class CachedTree(Struct):
    """The loaded histories of one partition, by the key of the row at which each ends. The newest comes last."""

    version: str = ""
    histories: dict[str, LoadedHistory] = {}
    size: int = 0

    def stops_for(self, start: str) -> list[str]:
        """The rows at which a walk from `start` can stop, because what comes before them is cached."""
        return [start] if start in self.histories else list(islice(reversed(self.histories), _MOST_STOPS))

    def is_newest(self, key: str) -> bool:
        return next(reversed(self.histories)) == key


class HistoryCache:
    """Holds a `CachedTree` for each partition in use, within a bound on their bytes."""

    def __init__(self, cache: Cache) -> None:
        self._trees: CacheSection[str, CachedTree] = cache.section()

    def get(self, partition: str) -> CachedTree:
        """The partition's tree, or an empty one."""
        return self._trees.get(partition) or CachedTree()

    def add(self, partition: str, tree: CachedTree, history: LoadedHistory, new_bytes: int) -> None:
        """Adds a history to a tree. `new_bytes` is what it does not share with those that are there."""
        tree.histories[history.key] = history
        tree.size += _COPIES * new_bytes + _ROW_OVERHEAD
        self._trees.put(partition, tree, tree.size)
