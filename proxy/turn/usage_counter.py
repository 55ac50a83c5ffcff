"""Counts this worker's turns, and adds them to the usage ledger in batches."""

import asyncio
import time
from contextlib import suppress
from itertools import islice
from os import urandom

from cachetools import LRUCache

from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.store.backend import Backend, StoreError
from proxy.store.quota import day_of
from proxy.store.usage import Batch, Count, add_usage
from proxy.wire.caller import short_name

FLUSH_SECONDS = 0.5
MOST_WAITING = 20_000
"""The rows that wait out a store outage with their users. As many again wait without, and any more are lost."""
MOST_UNLISTED_MODELS = 16
_BATCH_ROWS = 100
_CLOSE_SECONDS = 5
_CLOSE_PAUSES = (0, 0.25, 0.5)


class UsageCounter:
    """The usage that this worker has counted and the store does not have yet."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: dict[tuple[str, str, str, str], Count] = {}
        self._batch = Batch(urandom(8).hex(), 0, ())
        """The last one. It keeps its counts until the store is known to have them."""
        self._writing = asyncio.Lock()
        self._unlisted: LRUCache[tuple[str, str], set[str]] = LRUCache(1024)
        self._has_lost = False

    def row(self, tenant: str, user: str, model: str, began: float) -> Count:
        """Today's waiting count, to add to at once. `began` is when the turn began, by `time.time`."""
        day, began_ms, waiting = day_of(time.time()), int(began * 1000), self._waiting
        key = day, tenant, short_name(user), model
        if key not in waiting and len(waiting) >= MOST_WAITING:
            key = day, tenant, "", model
        if count := waiting.get(key):
            count.began = min(count.began, began_ms)
            return count
        count = Count(day, tenant, key[2] or None, model, began=began_ms)
        if len(waiting) < 2 * MOST_WAITING:
            waiting[key] = count
        elif not self._has_lost:
            self._has_lost = True
            log.error("Usage is being lost: too much of it is waiting for the store")
        return count

    def unlisted_model(self, tenant: str, name: str) -> str:
        """What to count a model under that no engine lists. The caller may have made it up, so a tenant gets few."""
        names = self._unlisted.setdefault((day_of(time.time()), tenant), set())
        if name and len(names) < MOST_UNLISTED_MODELS:
            names.add(short_name(name))
        return short_name(name) if short_name(name) in names else metrics.OTHER

    async def flush(self) -> None:
        """Stores all that has been counted so far. If the store is away, that waits for the next flush."""
        async with self._writing:
            with suppress(StoreError):
                await self._write_batch()
                for _ in range(0, len(self._waiting), _BATCH_ROWS):
                    counts = [self._waiting.pop(key) for key in list(islice(self._waiting, _BATCH_ROWS))]
                    self._batch = Batch(self._batch.writer, self._batch.number + 1, counts)
                    await self._write_batch()
                self._has_lost = False

    async def _write_batch(self) -> None:
        if self._batch.counts:
            await add_usage(self._backend, self._batch)
            self._batch = self._batch._replace(counts=())

    async def aclose(self) -> None:
        """Flushes, and gives a store that is away a moment to come back."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                for pause in _CLOSE_PAUSES:
                    await asyncio.sleep(pause)
                    await self.flush()
                    if not (self._batch.counts or self._waiting):
                        break
        if self._batch.counts or self._waiting:
            turns = sum(count.turns for count in (*self._batch.counts, *self._waiting.values()))
            log.error("The usage of %d turns may be lost: the store did not take it before the shutdown", turns)
