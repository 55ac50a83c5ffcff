"""The histories of a WebSocket's unstored turns, which only that connection can continue."""

from collections import OrderedDict
from typing import NamedTuple

from proxy.bounds.cache import CacheSection
from proxy.bounds.memory import Reservation
from proxy.history.loaded import LoadedHistory

MAX_UNSTORED = 64


class _Kept(NamedTuple):
    history: LoadedHistory
    response_id: str
    parent_id: str | None
    size: int


type UnstoredCache = CacheSection[object, OrderedDict[str, _Kept]]


class UnstoredHistories:
    """What one connection remembers of its unstored turns.

    A client nearly always continues the newest turn of a stream, so that one is held under the connection's own
    reservation. The others are kept in the worker's cache, for as long as that has room.
    """

    def __init__(self, cache: UnstoredCache, cache_size: int, reservation: Reservation) -> None:
        self._cache = cache
        self._most_cached = cache_size // 4
        self._reservation = reservation
        self._reserved = 0
        self._newest: OrderedDict[str | None, _Kept] = OrderedDict()

    def get(self, response_id: str) -> LoadedHistory | None:
        cached = self._cache.get(self) or OrderedDict()
        if response_id in cached:
            cached.move_to_end(response_id)
            return cached[response_id].history
        return next((kept.history for kept in self._newest.values() if kept.response_id == response_id), None)

    def add(self, stream_id: str | None, response_id: str, parent_id: str | None, history: LoadedHistory) -> None:
        kept = _Kept(history, response_id, parent_id, history.footprint)
        self._newest.pop(stream_id, None)
        self._newest[stream_id] = kept
        if len(self._newest) > MAX_UNSTORED:
            self._newest.popitem(last=False)
        self._count_newest()  # The turn that made it is about to give back as much as it adds.

        cached = self._cache.get(self) or OrderedDict()
        cached[response_id] = kept
        while (size := _size_of(cached)) > self._most_cached or len(cached) > MAX_UNSTORED:
            cached.popitem(last=False)
        self._cache.put(self, cached, size)

    def forget(self, response_id: str) -> None:
        if cached := self._cache.get(self):
            cached.pop(response_id, None)
        for stream_id in [name for name, kept in self._newest.items() if kept.response_id == response_id]:
            del self._newest[stream_id]
        self._count_newest()

    def close(self) -> None:
        self._cache.pop(self)

    def _count_newest(self) -> None:
        size = _size_of({kept.response_id: kept for kept in self._newest.values()})
        self._reservation.count(size)
        self._reservation.shrink(self._reserved)
        self._reserved = size


def _size_of(histories: dict[str, _Kept]) -> int:
    """A history shares its parent's memory, unless a compaction has made it the smaller."""
    total = 0
    for kept in histories.values():
        parent = histories.get(kept.parent_id or "")
        total += kept.size - (parent.size if parent and parent.size <= kept.size else 0)
    return total
