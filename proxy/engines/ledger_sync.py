"""Keeps a worker's ledger of threads in step with those of the other workers and replicas, through the store."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from contextvars import Context

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from proxy.scheduling.ledger import Ledger
from proxy.scheduling.threads import Stage, Thread
from proxy.store.backend import StoreError
from proxy.store.journal import Journal
from proxy.store.presence import BEAT_SECONDS, LOST_AFTER_SECONDS

PARTITION = "threads1"
"""Workers that lay out a `Thread` differently must use different journals, so change the number with the layout."""
PATIENCE_SECONDS = 0.25
"""The longest that a turn waits for the store on the scheduler's account."""
_ACTIVE_SECONDS = 60
_TRIES = 3


class _Entry(Struct, array_like=True):
    """One worker's changes. Their times count from when it was written, since workers share no clock."""

    worker: str
    written_at: float
    threads: list[Thread]
    active: frozenset[int] | None = None
    """Now and then, every thread that has a turn in the worker. The end of any other was lost on its way."""


_decode = msgspec.msgpack.Decoder(_Entry).decode


class LedgerSync:
    """Writes this worker's changes to the journal in batches, and merges the others'. An idle worker does neither."""

    def __init__(
        self, journal: Journal, ledger: Ledger, worker: str, own: Collection[int], on_news: Callable[[], None]
    ) -> None:
        """`own` has the ids of the threads with a turn in this worker, on which no other's word is taken."""
        self._journal = journal
        self._ledger = ledger
        self._worker = worker
        self._own = own
        self._on_news = on_news
        self._changes: dict[int, Thread] = {}
        self._heard_at: dict[str, float] = {}
        self._changed_at = self._read_at = self._listed_at = -math.inf
        self._is_store_up = True
        self._running: asyncio.Task[None] | None = None
        self._next: asyncio.Task[None] | None = None

    def note(self, thread: Thread) -> None:
        self._changes[thread.id] = thread
        self._changed_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._read_at > 2 * BEAT_SECONDS

    def soon(self) -> asyncio.Task[None]:
        """An exchange that has not begun yet. All who ask meanwhile share it."""
        self._next = self._next or asyncio.create_task(self._exchange_after(self._running), context=Context())
        return self._next

    async def wait_for(self, exchange: asyncio.Task[None]) -> None:
        """Waits briefly, and not at all for a store that failed or was too slow the last time."""
        if self._is_store_up and not exchange.done():
            _, late = await asyncio.wait([exchange], timeout=PATIENCE_SECONDS)
            self._is_store_up = self._is_store_up and not late

    def tick(self, now: float) -> None:
        """Exchanges if that is due, and frees the room of workers that have fallen silent."""
        is_active = bool(self._own) or now - self._changed_at < _ACTIVE_SECONDS
        if is_active and (self._heard_at or now - self._read_at >= BEAT_SECONDS):
            self.soon()
        for worker in [worker for worker, at in self._heard_at.items() if now - at > LOST_AFTER_SECONDS]:
            del self._heard_at[worker]
            self._release_all(worker, but=())

    def _release_all(self, worker: str, *, but: Container[int]) -> None:
        for thread in [t for t in self._ledger.threads.values() if t.worker == worker and t.is_active]:
            if thread.id not in but:
                self._ledger.put(replace(thread, stage=Stage.RELEASED))

    async def _exchange_after(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        self._running, self._next = self._next, None
        try:
            await self._exchange()
        except StoreError:
            self._is_store_up = False
        else:
            self._is_store_up = True

    async def _exchange(self) -> None:
        for _ in range(_TRIES):
            now = time.monotonic()
            active = frozenset(self._own) if now - self._listed_at >= BEAT_SECONDS else None
            if not (self._changes or active):
                return await self._read()
            changes, self._changes = self._changes, {}
            entry = _Entry(self._worker, time.time(), [_shifted(thread, -now) for thread in changes.values()], active)
            if await self._journal.append(msgspec.msgpack.encode(entry)):  # If that raises, the changes are lost.
                self._read_at, self._listed_at = now, self._listed_at if active is None else now
                return None
            self._changes = changes | self._changes
            await self._read()
        return None

    async def _read(self) -> None:
        entries = await self._journal.read()
        now = time.monotonic()
        for data in entries:
            with suppress(msgspec.DecodeError):
                self._merge(_decode(data), now)
        self._read_at = now
        if entries:
            self._on_news()

    def _merge(self, entry: _Entry, now: float) -> None:
        if entry.worker != self._worker:
            # It was written since the last read, whatever the two clocks say.
            self._heard_at[entry.worker] = at = min(max(now - (time.time() - entry.written_at), self._read_at), now)
            for thread in entry.threads:
                if thread.id not in self._own:
                    self._ledger.merge(_shifted(thread, at))
            if entry.active is not None:
                self._release_all(entry.worker, but=entry.active)

    async def aclose(self) -> None:
        """Hands on the last changes, if the store takes them at once."""
        if self._changes:
            await self.wait_for(self.soon())
        tasks = [task for task in (self._running, self._next) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _shifted(thread: Thread, seconds: float) -> Thread:
    return replace(thread, since=thread.since + seconds, held_since=thread.held_since + seconds)
