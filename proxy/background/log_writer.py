"""The sink of a background turn: its event log in the store."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from proxy.background.offer import Offer
from proxy.store.backend import StoreError
from proxy.store.doubt import until_stored
from proxy.store.jobs import OUTAGE_SECONDS, Claim, ClaimLost, Jobs
from proxy.tasks import TaskPool
from proxy.turn.cancel_scope import CancelScope
from proxy.turn.stream import HandedOver, TurnResult
from proxy.wire.codec import decode
from proxy.wire.errors import ApiError, Cancelled, ShuttingDown
from proxy.wire.events import Event, ResponseEvent
from proxy.wire.sse import EventChunk

_WRITE_INTERVAL = 0.1


class LogWriter:
    """An `EventSink` that writes a turn's events to its log a chunk at a time, for as long as it owns the turn."""

    takes_error_event = True

    def __init__(
        self, jobs: Jobs, tasks: TaskPool, claim: Claim, turn: CancelScope, offer: Offer, *, restartable: bool
    ) -> None:
        """`turn` is cancelled when the claim is lost or the log cannot be written."""
        self.claim = claim
        self._jobs = jobs
        self._tasks = tasks
        self._turn = turn
        self._offer = offer
        self._restartable = restartable
        self._unwritten: list[Event] = []
        self._writing = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None

    async def send(self, events: list[Event]) -> None:
        self._unwritten += events
        self._timer = self._timer or self._tasks.spawn(self._write_at_intervals())

    async def _write_at_intervals(self) -> None:
        try:
            while self._unwritten:
                await asyncio.sleep(_WRITE_INTERVAL)
                await self.sync()
        except ApiError as error:
            self._turn.cancel(error)
        finally:
            self._timer = None

    async def sync(self) -> None:
        async with self._writing:
            if not (events := self._unwritten.copy()):
                return
            chunk, status = EventChunk.of(events), _last_status(events)
            try:
                await _retry_through_outage(lambda: self._jobs.log(self.claim, chunk, status))
            except ClaimLost:
                raise Cancelled from None
            del self._unwritten[: len(events)]

    async def finish(self, events: list[Event], result: TurnResult) -> None:
        """Writes the turn's record with its last events, or hands over a turn that a shutdown stopped early enough."""
        async with self._writing:
            chunk, self._unwritten = EventChunk.of(self._unwritten + events), []
            if await self._offer.was_taken():
                raise HandedOver
            if self._restartable and isinstance(result.error, ShuttingDown) and not decode(result.response["output"]):
                await self._jobs.hand_over(self.claim)
                raise HandedOver
            try:
                await _retry_through_outage(
                    lambda: self._jobs.finish(self.claim, result.record, chunk, result.conversation)
                )
            except ClaimLost:
                return  # The lease belongs to the new owner.
        with suppress(StoreError):  # Then the lease lapses, and whoever takes it finds the turn finished.
            await self._jobs.release(self.claim.address)

    def check_claim(self) -> None:
        """Starts a check that the turn is still ours, which cancels the turn if it is not."""

        async def check() -> None:
            async with self._writing:
                if not await self._jobs.owns(self.claim):
                    self._turn.cancel(Cancelled())

        self._tasks.spawn(check())


def _last_status(events: list[Event]) -> str | None:
    return next((event.response["status"] for event in reversed(events) if type(event) is ResponseEvent), None)


async def _retry_through_outage(write: Callable[[], Awaitable[None]]) -> None:
    """No client waits on the write, so it can wait for the store. A full one fails the turn at once."""
    await until_stored(write, OUTAGE_SECONDS, unless_full=True)
