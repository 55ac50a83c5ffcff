"""The chains and conversations that this worker has translated lately."""

from functools import partial
from itertools import islice

from msgspec import Struct

from proxy.bounds.cache import Cache, CacheSection
from proxy.history.loaded import LoadedHistory

_MOST_STOPS = 16
_MOST_COMPACTIONS = 64
_ROW_OVERHEAD = 1024
_SPAN_SIZE = 180


class CachedTree(Struct):
    """The loaded histories of one partition, by the key of the row at which each ends. The newest comes last."""

    version: str = ""
    histories: dict[str, LoadedHistory] = {}
    size: int = 0
    copy_size: int = 0
    """What one further copy of all its messages takes."""
    copies: int = 0
    compactions: list[str] = []
    """The keys of the latest rows with a compaction that have been loaded."""

    def after_compaction(self, key: str) -> "CachedTree":
        """The tree for a history that starts at this row. It is emptied once, to free what the compaction replaced."""
        if key in self.compactions:
            return self
        return CachedTree(self.version, compactions=[*self.compactions, key][-_MOST_COMPACTIONS:])

    def stops_for(self, start: str) -> list[str]:
        """The rows at which a walk from `start` can stop, because what comes before them is cached."""
        return [start] if start in self.histories else list(islice(reversed(self.histories), _MOST_STOPS))


class HistoryCache:
    """Holds a `CachedTree` for each partition in use, within a bound on their bytes."""

    def __init__(self, cache: Cache) -> None:
        self._trees: CacheSection[str, CachedTree] = cache.section()

    def get(self, partition: str) -> CachedTree:
        """The partition's tree, or an empty one."""
        return self._trees.get(partition) or CachedTree()

    def add(self, partition: str, tree: CachedTree, history: LoadedHistory, parent: LoadedHistory) -> None:
        """Adds a history to a tree that holds its `parent`, if it has one. It counts for what it does not share."""
        transcript, earlier = history.transcript, parent.transcript
        tree.histories[history.key] = history
        tree.size += transcript.footprint + len(history.last_output) + _ROW_OVERHEAD
        tree.size += _SPAN_SIZE * len(history.spans.added) if history.spans else 0
        tree.copy_size += transcript.copy_size
        if transcript.continues(earlier):
            tree.size -= earlier.footprint
            tree.copy_size -= earlier.copy_size
        transcript.folds.on_growth = partial(self._count_copies, partition)
        self._put(partition, tree, transcript.folds.copies)

    def _count_copies(self, partition: str, copies: int) -> None:
        if tree := self._trees.get(partition):
            self._put(partition, tree, copies)

    def _put(self, partition: str, tree: CachedTree, copies: int) -> None:
        tree.copies = max(tree.copies, copies)
        self._trees.put(partition, tree, tree.size + tree.copies * tree.copy_size)
