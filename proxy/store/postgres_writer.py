"""The one path by which a worker writes to PostgreSQL, so that a write is made once, and never after it has failed.

One batch is under way at a time. What arises meanwhile forms the next, which is one round trip and one sync to disk.
A batch carries a serial number, by which the server knows a repeat, and a deadline in the server's own time.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import urandom
from time import monotonic
from zlib import crc32

from asyncpg import Connection, DiskFullError, PostgresError

from proxy.deadline import Deadline
from proxy.store.backend import Step, StoreError, without_data
from proxy.store.postgres_client import FAILURES, LAST_TRY_SECONDS, TRY_SECONDS, cause_of, connect, is_transient
from proxy.store.postgres_url import PostgresUrl
from proxy.wire.codec import Json, encode

_RUN_BATCH = "CALL rg_run_batch($1, $2, $3, $4, $5, $6, $7, NULL, NULL)"
_LOCKS = 1024
"""Partitions share this many locks, so that the server's table of them cannot overflow. All replicas must agree."""
_MOST_CHANGES, _MOST_BYTES = 128, 4 << 20
_RETRY_SECONDS = 2.0
"""How long a write waits for a server that cannot be reached."""
_RETRY_PAUSE = 0.1
_QUEUE_SECONDS = 20.0
"""How long a write waits for its turn behind batches that succeed."""
_CLOCK_MARGIN = 0.5
"""A batch's deadline is this long before it is given up on, which allows for the two clocks drifting apart."""


@dataclass(slots=True)
class _Change:
    """The steps of a transaction, or the argument of `rg_set_lease`."""

    content: Sequence[Step] | Json
    partitions: Sequence[str]
    size: int = 0
    queued_at: float = field(default_factory=monotonic)
    result: "asyncio.Future[bool]" = field(default_factory=asyncio.Future)

    def encoded(self, blobs: list[bytes]) -> str:
        if isinstance(self.content, dict):
            return encode(self.content).decode()
        return encode(
            [(s.partition, s.guards, without_data(s.writes, blobs), s.optional) for s in self.content]
        ).decode()

    def settle(self, outcome: bool | StoreError) -> None:
        if self.result.done():
            return
        if isinstance(outcome, StoreError):  # Each caller gets its own, since callers change them.
            full = outcome.code == "store_full"
            self.result.set_exception(StoreError(outcome.cause, full=full, in_doubt=outcome.in_doubt))
        else:
            self.result.set_result(outcome)


class _Refused(StoreError):
    """The server answered, and made nothing of the batch. That may be the fault of one change alone."""


class PostgresWriter:
    """Sends a worker's writes, in batches. Its futures raise StoreError."""

    def __init__(self, url: PostgresUrl) -> None:
        self.in_doubt: set[str] = set()
        """The partitions of batches that may be in the middle of their commit. Any later batch waits for those."""
        self._url = url
        self._name = urandom(8).hex()
        self._serial = 0
        self._queue: deque[_Change] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._connection: Connection | None = None
        self._clock_offset = 0.0
        """The server's clock, less our monotonic one. Delays make it too small, which brings a deadline forward."""
        self._unanswered_until = 0.0
        """When the last copy of the current batch that was sent, and never answered, can no longer be made."""

    def apply(self, steps: Sequence[Step]) -> "asyncio.Future[bool]":
        size = sum(len(getattr(write, "data", b"")) + 100 for step in steps for write in step.writes)
        return self._submit(_Change(steps, [step.partition for step in steps], size))

    def set_lease(self, change: Json) -> "asyncio.Future[bool]":
        return self._submit(_Change(change, [change["name"]]))

    def _submit(self, change: _Change) -> "asyncio.Future[bool]":
        self._queue.append(change)
        self._sender = self._sender or asyncio.create_task(self._keep_sending())
        return change.result

    async def _keep_sending(self) -> None:
        batch: list[_Change] = []
        try:
            while batch := self._next_batch():
                await self._settle(batch)
                self._fail_waiting(_QUEUE_SECONDS, "PostgreSQL does not keep up with the writes")
        finally:  # Anything is left only if this has been cut short.
            self._sender = None
            self._fail_waiting(0, "the write was never sent")
            for change in batch:
                change.settle(StoreError("the write was cut short", in_doubt=True))

    def _next_batch(self) -> list[_Change]:
        batch: list[_Change] = []
        room = _MOST_BYTES
        while self._queue and len(batch) < _MOST_CHANGES and (not batch or self._queue[0].size <= room):
            if not (change := self._queue.popleft()).result.done():  # Or its caller has given up.
                batch.append(change)
                room -= change.size
        return batch

    def _fail_waiting(self, longer_than: float, cause: str) -> None:
        while self._queue and monotonic() - self._queue[0].queued_at >= longer_than:
            self._queue.popleft().settle(StoreError(cause))

    async def _settle(self, batch: list[_Change]) -> None:
        outcomes: Sequence[bool | StoreError]
        try:
            outcomes = await self._run(batch)
        except _Refused as refusal:
            if half := len(batch) // 2:  # One write that does not fit must not take the others with it.
                await self._settle(batch[:half])
                return await self._settle(batch[half:])
            outcomes = [refusal]
        except StoreError as error:
            outcomes = [error] * len(batch)
            self._fail_waiting(_RETRY_SECONDS, error.cause)
        for nth, change in enumerate(batch):
            change.settle(outcomes[nth])

    async def _run(self, batch: list[_Change]) -> list[bool]:
        """Sends a batch until it is answered, or its time is up."""
        blobs: list[bytes] = []
        try:
            changes = [change.encoded(blobs) for change in batch]
        except ValueError as error:
            raise _Refused(type(error).__name__) from error
        partitions = {partition for change in batch for partition in change.partitions}
        locks = sorted({crc32(partition.encode()) % _LOCKS for partition in partitions})
        self._serial += 1
        self._unanswered_until, started, pause, is_last = 0.0, monotonic(), 0.0, False
        while True:
            try:
                seconds = max(started + TRY_SECONDS - monotonic(), LAST_TRY_SECONDS)
                results = await self._try(monotonic() + seconds, locks, changes, blobs)
                self.in_doubt.clear()
                return results
            except FAILURES as error:
                failure = error
            if is_last or not is_transient(failure):
                break
            is_last = monotonic() > started + (TRY_SECONDS - _RETRY_PAUSE if self._unanswered_until else _RETRY_SECONDS)
            await asyncio.sleep(pause)  # The first failure may be no more than a connection that went stale.
            pause = _RETRY_PAUSE
        if self._unanswered_until:
            await asyncio.sleep(self._unanswered_until - monotonic())
            self.in_doubt |= partitions
            raise StoreError(cause_of(failure), in_doubt=True)
        kind = _Refused if self._connection and not is_transient(failure) else StoreError
        raise kind(cause_of(failure), full=isinstance(failure, DiskFullError))

    async def _try(self, until: float, *content: object) -> list[bool]:
        is_sent = False
        try:
            with Deadline(until - monotonic()):
                connection = await self._connected()
                # The earliest time is a check on the clock: one that has stepped back would put the deadline off.
                window = monotonic() - _CLOCK_MARGIN / 2, until - _CLOCK_MARGIN
                earliest, latest = (int((moment + self._clock_offset) * 1000) for moment in window)
                is_sent = True
                results, now = await connection.fetchrow(
                    _RUN_BATCH, self._name, self._serial, earliest, latest, *content
                )
        except BaseException as error:
            # Any other failure, a fatal error among them, may have come after the commit.
            was_rolled_back = isinstance(error, PostgresError) and error.severity_en == "ERROR"
            if is_sent and not was_rolled_back:
                self._unanswered_until = until
            if not (was_rolled_back and isinstance(error, Exception) and not is_transient(error)):
                self._disconnect()
            raise
        self._clock_offset = now / 1000 - monotonic()
        if results is None:
            raise TimeoutError("the write did not run in time")
        return list(results)

    async def _connected(self) -> Connection:
        if self._connection is None or self._connection.is_closed():
            self._disconnect()
            # A statement's timeout would end the wait for a synchronous standby, and report the commit as made.
            self._connection = await connect(self._url, statement_seconds=0)
            self._clock_offset = await self._connection.fetchval("SELECT rg_now()") / 1000 - monotonic()
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.terminate()
            self._connection = None

    async def aclose(self) -> None:
        self._fail_waiting(0, "the store has been closed")
        if sender := self._sender:
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)
        self._disconnect()
