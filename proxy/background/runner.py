"""Starts background turns, and runs them in this worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from msgspec import Raw

from proxy.background.log_writer import LogWriter
from proxy.background.offer import Offer
from proxy.background.queue import BackgroundQueue
from proxy.background.takeover import end_turn
from proxy.bounds.memory import current_reservation
from proxy.engines import estimates
from proxy.store.backend import StoreError
from proxy.store.jobs import Claim, RestartRecord
from proxy.store.turns import Address
from proxy.translation.events import EventBuffer
from proxy.turn.admission import BACKGROUND, Admission, Ticket
from proxy.turn.plan import Planner, TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.state import State
from proxy.turn.turn import Turn, emit_opening_events
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, Cancelled
from proxy.wire.ids import Locator
from proxy.wire.request import ResponseRequest
from proxy.wire.response import estimated_tokens
from proxy.wire.sse import EventChunk

_LIKELY_OUTPUT = 1024
KEY_HINT_BYTES = 2


class Job(NamedTuple):
    """A background turn that is in the store, and that this worker owns."""

    plan: TurnPlan
    ticket: Ticket
    claim: Claim
    offer: Offer
    next_sequence: int
    """The number of the first event that its log does not hold yet."""
    restartable: bool


class BackgroundRunner:
    """Runs this worker's background turns, each in a task of its own."""

    def __init__(
        self, admission: Admission, planner: Planner, resources: TurnResources, queue: BackgroundQueue
    ) -> None:
        self.owned: dict[Address, Job] = {}
        """The turns that are waiting or running here."""
        self._admission = admission
        self._planner = planner
        self._resources = resources
        self._store = resources.store
        self._queue = queue

    async def submit(
        self, caller: Caller, request: ResponseRequest, members: dict[str, Raw], locator: Locator
    ) -> TurnPlan:
        """Stores a new turn as queued, and starts it. `members` is the request as it was sent."""
        async with AsyncExitStack() as held:
            ticket = await held.enter_async_context(self._admission.ticket(caller, BACKGROUND))
            ticket.note_model(request.options.model)
            held.enter_context(self._queue.place(caller))
            (reservation := current_reservation()).retain()
            held.callback(reservation.release)
            plan = await self._planner.plan(ticket, request, locator=locator)
            restart = None
            if not _needs_credentials(plan):
                fields = {name: sent for name, sent in members.items() if name != "input"}
                restart = RestartRecord(caller.name, fields, [key[:KEY_HINT_BYTES] for key in caller.key_digests])
            emit_opening_events(events := EventBuffer(), plan)
            claim = await self._store.jobs.create(plan.record(plan.response), restart, EventChunk.of(events.take()))
            job = Job(plan, ticket, claim, Offer(self._store, claim), events.next_sequence, restart is not None)
            self.start(job, held.pop_all())
        return plan

    def start(self, job: Job, held: AsyncExitStack) -> None:
        """Runs a job once it has a slot. `held` has its ticket, its place and its memory, and is closed after it."""
        job.ticket.lifecycle.move_to(State.QUEUED)
        self.owned[job.claim.address] = job
        self._resources.tasks.spawn(self._run(job, held))

    async def _run(self, job: Job, held: AsyncExitStack) -> None:
        address, ticket, resources = job.claim.address, job.ticket, self._resources
        writer = LogWriter(
            self._store.jobs, resources.tasks, job.claim, ticket.cancel_scope, job.offer, restartable=job.restartable
        )
        try:
            async with held:
                with self._store.pubsub.watch(address.claim_topic, writer.check_claim):
                    turn = Turn(resources, job.plan, ticket, writer, next_sequence=job.next_sequence)
                    await turn.run(self._slot(job))
        except ApiError as error:
            # It could not be stored as it ended. If this fails too, its lease lapses and another try follows.
            with suppress(StoreError):
                await end_turn(resources, address, error)
        finally:
            if self.owned.get(address) is job:
                del self.owned[address]

    @asynccontextmanager
    async def _slot(self, job: Job) -> AsyncIterator[None]:
        """Waits for a slot here. Meanwhile another worker may take the turn, if it needs no credentials."""
        offer, offering = job.offer, None
        if job.restartable and not self._queue.can_start(job.ticket.caller.account):
            offering = self._resources.tasks.spawn(offer.open())  # To wait for it would lose the turn's place in line.

        async def try_to_start() -> bool:
            if offering:
                await asyncio.wait([offering])
            if not await offer.close():
                return False
            self._planner.check_tools_again(job.plan)
            return await job.ticket.try_to_start(job.plan.route, partial(_least_tokens, job.plan))

        async with self._queue.slot(job.ticket.report, try_to_start):
            yield

    async def cancel(self, address: Address) -> None:
        """Cancels a turn, on whichever replica it runs."""
        await end_turn(self._resources, address, Cancelled())
        if job := self.owned.get(address):
            job.ticket.cancel_scope.cancel(Cancelled())


def _least_tokens(plan: TurnPlan) -> int:
    """A low estimate of the tokens that a turn will use."""
    options = plan.options
    added = estimates.prompt_tokens([plan.input.items]) + estimated_tokens(len(options.instructions or ""))
    return plan.history.tokens + added + min(options.max_output_tokens or _LIKELY_OUTPUT, _LIKELY_OUTPUT)


def _needs_credentials(plan: TurnPlan) -> bool:
    """Whether the turn needs the caller's credentials. Those are never stored, so no other replica could restart it."""
    caller = plan.caller
    forwarded = caller.credentials and not all(engine.api_key for engine in plan.settings.engines())
    return bool(forwarded or caller.scope) or any(tool.holds_credentials for tool in plan.tools.hosted)
