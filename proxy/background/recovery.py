"""Renews this worker's leases, and restarts or fails the background turns of a replica whose leases have lapsed."""

import time
from contextlib import AsyncExitStack

from msgspec import Raw
from msgspec.structs import replace

from proxy.background.queue import BackgroundQueue
from proxy.background.runner import BackgroundRunner, Job
from proxy.background.takeover import TakenTurn, end_from_log, take_over
from proxy.observe.logs import log
from proxy.settings import LiveSettings
from proxy.store.backend import StoreError
from proxy.store.jobs import RestartRecord
from proxy.store.turns import Address, status_of
from proxy.turn.admission import Admission, Ticket
from proxy.turn.plan import Planner, TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.state import State
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, LimitExceeded, unauthorized
from proxy.wire.events import ItemEvent
from proxy.wire.request import parse_request

TICK_SECONDS = 2
_GRACE_TICKS = 2
_ORPHANS_PER_TICK = 2048
_RESTART_WITHIN = 600
"""For this long after a turn was made, a restart that fails for a passing reason is tried again."""


class LeaseReaper:
    """Recovers the background turns whose owner has stopped renewing their leases, and renews this worker's own."""

    def __init__(
        self,
        admission: Admission,
        planner: Planner,
        resources: TurnResources,
        queue: BackgroundQueue,
        runner: BackgroundRunner,
        settings: LiveSettings,
    ) -> None:
        self._admission = admission
        self._planner = planner
        self._resources = resources
        self._jobs = resources.store.jobs
        self._queue = queue
        self._runner = runner
        self._settings = settings
        self._good_ticks = 0

    async def tick(self, *, take_orphans: bool) -> None:
        """Renews this worker's own leases and, unless it is shutting down, takes those that have lapsed."""
        mine = self._runner.owned
        # After a store outage every lease has lapsed. Living replicas get the time to renew theirs.
        most_orphans = _ORPHANS_PER_TICK if take_orphans and self._good_ticks >= _GRACE_TICKS else 0
        try:
            orphans = await self._jobs.renew([job.claim for job in mine.values()], most_orphans)
        except StoreError:
            self._good_ticks = 0
            return
        self._good_ticks += 1
        for address in orphans:
            if address not in mine:
                self._resources.tasks.spawn(self._recover(address))

    async def _recover(self, address: Address) -> None:
        if not (taken := await take_over(self._jobs, address)):
            await self._jobs.release(address)
            return
        restart = await self._restart_record(taken)
        may_try_again = time.time() < taken.stored.response["created_at"] + _RESTART_WITHIN
        name = restart.tenant_name if restart else ""
        caller = Caller(address.tenant, name, self._settings.current.tenants().get(name), request_id=address.turn)
        async with AsyncExitStack() as held:
            try:
                if restart:
                    held.enter_context(self._queue.place(caller))
            except LimitExceeded:
                if may_try_again:
                    return  # Its lease lapses again, and this replica or another has a new try.
                restart = None
            ticket = await held.enter_async_context(self._admission.ticket(caller, "background"))
            ticket.report.response_id = response_id = taken.stored.response["id"]
            try:
                if restart:
                    plan = await self._plan_again(ticket, taken, restart)
                    job = Job(plan, ticket, taken.claim, taken.next_sequence, restartable=True)
                    self._runner.start(job, held.pop_all())
                    log.info("Restarted %s, whose replica was lost", response_id)
                    return
            except ApiError as error:
                if error.status in (429, 503) and may_try_again:
                    ticket.lifecycle.move_to(State.HANDED_OVER, error)
                    return
            lost = ApiError(503, "replica_lost", "The replica that ran this response was lost. Send the request again.")
            await end_from_log(self._resources, taken, lost)
            ticket.lifecycle.fail(lost)

    async def _restart_record(self, taken: TakenTurn) -> RestartRecord | None:
        """What the turn can be started again from, or None if it cannot be."""
        # A turn with output may have run a tool, and its readers have seen tokens that a new run would not repeat.
        if not taken.events or any(isinstance(event, ItemEvent) for event in taken.events):
            return None
        return await self._jobs.restart_of(taken.claim.address)

    async def _plan_again(self, ticket: Ticket, taken: TakenTurn, restart: RestartRecord) -> TurnPlan:
        """Plans the stored request afresh, under the id, the time and the status that its client knows."""
        if restart.tenant_name and ticket.caller.policy is None:
            raise unauthorized("Its tenant has been removed.")
        stored = taken.stored
        request = parse_request(restart.request | {"input": Raw(stored.input)})
        plan = await self._planner.plan(ticket, request, locator=taken.claim.address.locator)
        known = {"created_at": stored.response["created_at"], "status": status_of(stored.row)}
        return replace(plan, response=plan.response | known)
