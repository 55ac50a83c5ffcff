"""Streams a background turn's log from any point, while it runs or after."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic

from proxy.settings import LiveSettings
from proxy.store.backend import StoreError
from proxy.store.jobs import ENTRIES_PER_READ
from proxy.store.store import Store
from proxy.store.turns import Address
from proxy.wire.sse import EventChunk

_POLL_SECONDS = 1
_OUTAGE_READS = 3

type Read = asyncio.Task[list[EventChunk] | None]


class _Tail:
    """All the followers of one turn in this process. Those at the same place share one read of the store."""

    def __init__(self, store: Store, address: Address) -> None:
        self.followers = 0
        self.changed = asyncio.Event()
        self.subscription = ExitStack()
        self.subscription.enter_context(store.pubsub.watch(address.log, self._wake))
        self._jobs = store.jobs
        self._address = address
        self._reads: dict[int, Read] = {}

    def _wake(self) -> None:
        self.changed.set()
        self.changed, self._reads = asyncio.Event(), {}

    def read(self, start: int) -> Read:
        """Its result is None when there is nothing more, and never will be."""
        reads = self._reads
        if start not in reads:
            reads[start] = asyncio.create_task(self._read(start))
            reads[start].add_done_callback(partial(_forget, reads, start))
        return reads[start]

    async def _read(self, start: int) -> list[EventChunk] | None:
        if chunks := await self._jobs.read_log(self._address, start):
            return chunks
        if await self._jobs.is_running(self._address):
            return []
        return await self._jobs.read_log(self._address, start) or None


def _forget(reads: dict[int, Read], start: int, read: Read) -> None:
    del reads[start]
    if not read.cancelled():
        read.exception()  # Seen, even if all its followers have left.


class LogTailer:
    """Reads background turns' logs for the clients that stream them, and waits for more until each ends."""

    def __init__(self, store: Store, settings: LiveSettings) -> None:
        self._store = store
        self._settings = settings
        self._tails: dict[Address, _Tail] = {}

    async def chunks(self, address: Address, start: int) -> AsyncGenerator[EventChunk]:
        """The events from sequence number `start` on, each once, up to the terminal event or the log's erasure.

        A silence of `heartbeat` gets a comment. A queued turn logs nothing, and an event that was not in the log would
        take a number which other readers give to another.
        """
        tail = self._tails[address] = self._tails.get(address) or _Tail(self._store, address)
        tail.followers += 1
        heartbeat = self._settings.current.heartbeat
        failures, speak_at = 0, monotonic() + heartbeat
        try:
            while True:
                changed, read = tail.changed, tail.read(start)
                while not read.done():
                    if monotonic() >= speak_at:
                        yield EventChunk.keep_alive(start)
                        speak_at = monotonic() + heartbeat
                    await asyncio.wait([read], timeout=speak_at - monotonic())
                try:
                    chunks, failures = read.result(), 0
                except StoreError:
                    chunks, failures = [], failures + 1
                    if failures == _OUTAGE_READS:
                        raise
                if chunks is None:
                    return
                for chunk in chunks:
                    yield chunk.starting_at(start)
                    start, speak_at = chunk.end, monotonic() + heartbeat
                    if chunk.is_terminal:
                        return
                if len(chunks) < ENTRIES_PER_READ:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(_POLL_SECONDS, speak_at - monotonic())):
                            await changed.wait()
        finally:
            tail.followers -= 1
            if not tail.followers:
                self._tails.pop(address).subscription.close()
