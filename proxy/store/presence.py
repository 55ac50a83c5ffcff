"""Tells whether another worker is still alive, without comparing any clocks.

A worker that holds something in the store beats: it keeps changing a row of its own. Another takes it for lost only
after seeing that row stand still over several of its own looks, at times when it could write itself. So neither a step
of the clock, nor a pause or an outage that both of them sit through, looks like a death.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from os import urandom

from cachetools import LRUCache
from msgspec import Struct

from proxy.store.backend import Backend, Put, Renew, StoreError, Transaction, now_ms

BEAT_SECONDS = 2
LOST_AFTER_SECONDS = 10
_PARTITION = "workers"
_ROW_MILLISECONDS = 600_000
_LEFT = "left"
_MOST_BEATS_IN_A_LOOK = 1.25
"""Longer gaps between two looks count as this, since the other worker may have been held up too."""
_OVERDUE_BEATS = 1.5
_FAREWELL_SECONDS = 1


class _Sighting(Struct):
    """Another worker's last beat that this one saw, and for how many seconds it has watched that stay the same."""

    beat: str | None
    looked_at: float
    silence: float = 0


class Presence:
    """This worker's sign of life, and its view of the others'. A worker that holds nothing writes nothing."""

    def __init__(self, backend: Backend) -> None:
        self.worker = urandom(6).hex()
        """This worker's name, which no other has had."""
        self._backend = backend
        self._holders = 0
        self._conditions: list[Callable[[], object]] = []
        self._beating: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[StoreError | None] | None = None
        self._beaten_at = -math.inf
        self._sightings: LRUCache[str, _Sighting] = LRUCache(4096)

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        """Within this block, no other worker takes this one for lost. Raises StoreError if it cannot beat."""
        self._holders += 1
        try:
            await self._beat(unless_within=_OVERDUE_BEATS * BEAT_SECONDS if self._beating else 0)
            yield
        finally:
            self._holders -= 1

    def stay_while(self, condition: Callable[[], object]) -> None:
        """Has the effect of each `shown` block last for as long after it as `condition` is true."""
        self._conditions.append(condition)

    async def _beat(self, *, unless_within: float) -> None:
        """Beats, unless it has within that many seconds. Callers at the same time share one write."""
        if time.monotonic() - self._beaten_at >= unless_within:
            self._beating = self._beating or asyncio.create_task(self._keep_beating())
            self._writing = self._writing or asyncio.create_task(self._write_beat())
            if error := await asyncio.shield(self._writing):
                # The caller's own write has not been tried, so nothing of it is in doubt.
                raise StoreError(error.cause, full=error.code == "store_full")

    async def _write_beat(self) -> StoreError | None:
        try:
            await self._write(urandom(8).hex())
        except StoreError as error:
            self._sightings.clear()  # The others could not beat either.
            return error
        finally:
            self._writing = None
        self._beaten_at = time.monotonic()
        return None

    async def _write(self, state: str) -> None:
        writes = [Put(self.worker, state), Renew(self.worker, now_ms() + _ROW_MILLISECONDS)]
        await self._backend.apply(_PARTITION, Transaction(writes, even_when_full=True))

    async def _keep_beating(self) -> None:
        await asyncio.sleep(BEAT_SECONDS)
        while self._holders or any(condition() for condition in self._conditions):
            with suppress(StoreError):
                await self._beat(unless_within=0)
            await asyncio.sleep(BEAT_SECONDS)
        self._beating = None

    async def is_lost(self, worker: str) -> bool:
        """Looks at a worker's beat. To learn of a loss, ask again at least every `BEAT_SECONDS`."""
        if worker == self.worker:
            return False
        try:
            (row,) = await self._backend.read([(_PARTITION, worker)])
        except StoreError:
            self._sightings.clear()
            raise
        if (beat := row.state if row else None) == _LEFT:
            return True
        now, seen = time.monotonic(), self._sightings.get(worker)
        if seen is None or seen.beat != beat:
            seen = self._sightings[worker] = _Sighting(beat, now)
        elif seen.silence < LOST_AFTER_SECONDS:
            watched, seen.looked_at = min(now - seen.looked_at, _MOST_BEATS_IN_A_LOOK * BEAT_SECONDS), now
            if seen.silence + watched > _OVERDUE_BEATS * BEAT_SECONDS:
                await self._beat(unless_within=BEAT_SECONDS / 2)  # A store may answer reads and yet take no writes.
            seen.silence += watched
        return seen.silence >= LOST_AFTER_SECONDS

    async def aclose(self) -> None:
        """Says that this worker has left, so that nobody has to wait for its silence."""
        if self._beating:
            self._beating.cancel()
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                if self._writing:
                    await self._writing
                if self._beaten_at > -math.inf:
                    await self._write(_LEFT)
