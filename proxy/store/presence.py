"""Tells whether another worker is still alive, without comparing any clocks.

A worker that holds something in the store beats: it keeps changing a row of its own. Another takes it for lost only
after seeing that row stand still over several of its own looks. So neither a step of the clock, nor a pause or an
outage that both of them sit through, looks like a death.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from os import urandom

from cachetools import LRUCache
from msgspec import Struct

from proxy.store.backend import Backend, Put, Renew, StoreError, Transaction, now_ms

BEAT_SECONDS = 2
LOST_AFTER_SECONDS = 10
_PARTITION = "workers"
_ROW_MILLISECONDS = 3_600_000


class _Sighting(Struct):
    """Another worker's last beat that this one saw, and for how many looks it has stayed the same."""

    beat: str | None
    looked_at: float
    unchanged: int = 0


class Presence:
    """This worker's sign of life, and its view of the others'."""

    def __init__(self, backend: Backend) -> None:
        self.worker = urandom(8).hex()
        """This worker's name, which no other has had."""
        self._backend = backend
        self._holders = 0
        self._beating: asyncio.Task[None] | None = None
        self._has_beaten = False
        self._sightings: LRUCache[str, _Sighting] = LRUCache(4096)

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        """Within this block, no other worker takes this one for lost. Raises StoreError if it cannot beat."""
        self._holders += 1
        try:
            if not self._has_beaten:
                await self._beat()
            self._beating = self._beating or asyncio.create_task(self._keep_beating())
            yield
        finally:
            self._holders -= 1

    async def _beat(self) -> None:
        writes = [Put(self.worker, urandom(8).hex()), Renew(self.worker, now_ms() + _ROW_MILLISECONDS)]
        await self._backend.apply(_PARTITION, Transaction(writes, even_when_full=True))
        self._has_beaten = True

    async def _keep_beating(self) -> None:
        await asyncio.sleep(BEAT_SECONDS)
        while self._holders:
            with suppress(StoreError):
                await self._beat()
            await asyncio.sleep(BEAT_SECONDS)
        self._beating, self._has_beaten = None, False

    async def is_lost(self, worker: str) -> bool:
        """Looks at a worker's beat. To learn of a loss, ask again at least every `BEAT_SECONDS`."""
        if worker == self.worker:
            return False
        try:
            (row,) = await self._backend.read([(_PARTITION, worker)])
        except StoreError:
            self._sightings.clear()  # The others could not beat either.
            raise
        beat, now, seen = row.state if row else None, time.monotonic(), self._sightings.get(worker)
        if seen is None or seen.beat != beat:
            seen = self._sightings[worker] = _Sighting(beat, now)
        elif now - seen.looked_at >= BEAT_SECONDS:
            seen.looked_at, seen.unchanged = now, seen.unchanged + 1
        return seen.unchanged * BEAT_SECONDS >= LOST_AFTER_SECONDS

    def close(self) -> None:
        if self._beating:
            self._beating.cancel()
