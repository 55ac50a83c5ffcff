"""Takes the background turns that nobody is running: those in the store's queue, and those of a lost worker."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from itertools import zip_longest

from cachetools import LRUCache
from msgspec import Raw
from msgspec.structs import replace

from proxy.background.offer import Offer
from proxy.background.queue import BackgroundQueue
from proxy.background.runner import KEY_HINT_BYTES, BackgroundRunner, Job
from proxy.background.takeover import TakenTurn, end_from_log, take_over
from proxy.bounds import footprint
from proxy.bounds.memory import PER_REQUEST, MemoryBudget, current_reservation
from proxy.observe.logs import log
from proxy.settings import LiveSettings
from proxy.store.backend import NOBODY, StoreError
from proxy.store.jobs import QUEUE, RestartRecord
from proxy.store.turns import Address, status_of
from proxy.turn.admission import BACKGROUND, Admission, Ticket
from proxy.turn.plan import Planner, TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.state import State
from proxy.wire.caller import Caller, key_digest
from proxy.wire.errors import ApiError, LimitExceeded, unauthorized
from proxy.wire.events import ItemEvent
from proxy.wire.request import parse_request

TICK_SECONDS = 2
_GRACE_TICKS = 2
_ORPHANS_PER_TICK = 2048
DECLINE_SECONDS = 60
"""After this, a key that the worker still does not know has been withdrawn, and the turn is taken and failed."""
_MOST_OFFERS_READ = 4096
PULL_SECONDS = 0.05
_AT_ONCE = 8
_RETRY_SECONDS = 10
_RESTART_WITHIN = 600
"""For this long after a turn was made, a restart that fails for a passing reason is tried again."""


class LeaseReaper:
    """Recovers the background turns whose leases have lapsed or belong to a lost worker. It writes only to do that."""

    def __init__(
        self,
        admission: Admission,
        planner: Planner,
        resources: TurnResources,
        queue: BackgroundQueue,
        runner: BackgroundRunner,
        settings: LiveSettings,
        memory: MemoryBudget,
    ) -> None:
        self._admission = admission
        self._planner = planner
        self._resources = resources
        self._jobs = resources.store.jobs
        self._queue = queue
        self._runner = runner
        self._settings = settings
        self._memory = memory
        self._presence = resources.store.presence
        self._presence.stay_while(lambda: runner.owned)
        self._good_ticks = 0
        self._has_offers = False
        """Whether the store's queue had turns of other workers at the last look."""
        self._recovering: set[Address] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)  # A turn is read whole before its size can be reserved.
        self._mismatched: set[Address] = set()
        self._declined_at: LRUCache[Address, float] = LRUCache(_MOST_OFFERS_READ)

    async def tick(self, *, take_orphans: bool) -> None:
        """Looks at who holds leases and, unless this worker is shutting down, takes those that nobody is running."""
        try:
            if take_orphans:
                counts = await self._jobs.count_leases()
                await self._audit(counts.pop(self._presence.worker, 0))
                self._has_offers = counts.pop(QUEUE, 0) > 0
                await self._pull()
                await self._take_orphans(list(counts))
        except StoreError:
            self._good_ticks = 0
        else:
            self._good_ticks += 1

    async def pull_when_free(self, *, is_open: Callable[[], bool]) -> None:
        """Waits until a turn has ended here, and fills its slot from the store's queue."""
        await self._queue.slot_freed.wait()
        self._queue.slot_freed.clear()
        if is_open():
            with suppress(StoreError):
                await self._pull()

    async def _pull(self) -> None:
        """Takes as many turns from the store's queue as there are free slots, from each tenant in turn."""
        if not self._has_offers or self._queue.free_slots <= len(self._recovering):
            return
        by_tenant: dict[str, list[Address]] = {}
        for address in await self._jobs.leased_to(QUEUE, _MOST_OFFERS_READ):
            if address not in self._runner.owned and address not in self._recovering:
                by_tenant.setdefault(address.tenant, []).append(address)
        self._has_offers = bool(by_tenant)
        # A tenant that has turns waiting here is held back by its share or its limits, and more would wait too.
        for job in self._runner.owned.values():
            if not self._queue.can_start(job.ticket.caller.account):
                by_tenant.pop(job.claim.address.tenant, None)
        lines = random.sample(list(by_tenant.values()), len(by_tenant))
        in_turn = [address for row in zip_longest(*lines) for address in row if address]
        for address in in_turn[: max(self._queue.free_slots - len(self._recovering), 0)]:
            self._start_recovery(address, QUEUE)

    async def _take_orphans(self, holders: list[str]) -> None:
        for holder, gone in zip(holders, await asyncio.gather(*map(self._is_gone, holders)), strict=True):
            if gone and len(self._recovering) < _ORPHANS_PER_TICK:
                for address in await self._jobs.leased_to(holder, _ORPHANS_PER_TICK):
                    self._start_recovery(address, holder)

    async def _is_gone(self, holder: str) -> bool:
        if holder == NOBODY:
            # A replica of format 1 renews its leases, and an outage lets them all lapse. It gets the time to catch up.
            return self._good_ticks >= _GRACE_TICKS
        return await self._presence.is_lost(holder)

    async def _audit(self, count: int) -> None:
        """Brings this worker's leases in line with its turns. A failed write can leave either without the other."""
        me = self._presence.worker
        owned = {address for address, job in self._runner.owned.items() if not job.offer.is_open}
        before, self._mismatched = self._mismatched, set()
        if count == len(owned):
            return
        leased = set(await self._jobs.leased_to(me, count + _ORPHANS_PER_TICK))
        # The two also differ for a moment as a turn starts or ends, so only what is found twice running counts.
        self._mismatched = (leased ^ owned) - self._jobs.creating - self._recovering
        for address in self._mismatched & before:
            if address in leased:
                self._start_recovery(address, me)
            else:
                await self._jobs.take_lease(address, None)

    def _start_recovery(self, address: Address, holder: str) -> None:
        async def recover() -> None:
            try:
                if holder == QUEUE and await self._declines(address):
                    return
                async with self._slots, self._presence.shown():
                    if await self._jobs.take_lease(address, holder) and address not in self._runner.owned:
                        await self._recover(address, was_offered=holder == QUEUE)
            finally:
                self._recovering.discard(address)

        if address not in self._recovering:
            self._recovering.add(address)
            self._resources.tasks.spawn(recover())

    async def _recover(self, address: Address, *, was_offered: bool) -> None:
        if not (taken := await take_over(self._jobs, address)):
            await self._jobs.release(address)
            return
        restart = await self._restart_record(taken)
        caller = self._caller_of(address, restart)
        caller.user = taken.claim.owner.user
        with self._memory.reservation(caller.account):
            if await self._restart_or_fail(caller, taken, restart, was_offered=was_offered):
                return
        if was_offered:
            await self._jobs.offer(address)
        else:
            await self._jobs.hand_over(taken.claim, _RETRY_SECONDS)

    async def _declines(self, address: Address) -> bool:
        """Whether to leave an offered turn to others for now. Its key may be one that has yet to reach this worker."""
        caller = self._caller_of(address, await self._jobs.restart_of(address))
        is_unknown = caller.policy is None or any(len(key) == KEY_HINT_BYTES for key in caller.key_digests)
        if not (caller.name and is_unknown):
            return False
        return time.monotonic() - self._declined_at.setdefault(address, time.monotonic()) < DECLINE_SECONDS

    def _caller_of(self, address: Address, restart: RestartRecord | None) -> Caller:
        name = restart.tenant_name if restart else ""
        policy = self._settings.current.tenants().get(name)
        caller = Caller(address.tenant, name, policy, request_id=address.turn)
        if restart and restart.key_hints and policy:
            keys = (key_digest(key.encode()) for key in policy.keys)
            caller.key_digests = [key for key in keys if key[:KEY_HINT_BYTES] in restart.key_hints] or restart.key_hints
        return caller

    async def _restart_or_fail(
        self, caller: Caller, taken: TakenTurn, restart: RestartRecord | None, *, was_offered: bool
    ) -> bool:
        """Returns False if it did neither, so that this replica or another has a new try later."""
        may_try_again = was_offered or time.time() < taken.stored.response["created_at"] + _RESTART_WITHIN
        async with AsyncExitStack() as held:
            (reservation := current_reservation()).retain()
            held.callback(reservation.release)
            try:
                if restart:
                    held.enter_context(self._queue.place(caller))
            except LimitExceeded:
                if may_try_again:
                    return False
                restart = None
            ticket = await held.enter_async_context(self._admission.ticket(caller, BACKGROUND))
            ticket.report.response_id = response_id = taken.stored.response["id"]
            failure = ApiError(
                503, "replica_lost", "The replica that ran this response was lost. Send the request again."
            )
            try:
                if restart:
                    size = len(taken.stored.input) + sum(map(len, restart.request.values()))
                    await reservation.grow(PER_REQUEST + footprint.for_bytes(size))
                    plan = await self._plan_again(ticket, taken, restart)
                    offer = Offer(self._resources.store, taken.claim)
                    job = Job(plan, ticket, taken.claim, offer, taken.next_sequence, restartable=True)
                    self._runner.start(job, held.pop_all())
                    if not was_offered:
                        log.info("Restarted %s, whose replica was lost", response_id)
                    return True
            except ApiError as error:
                if error.status in (429, 503) and may_try_again:
                    ticket.lifecycle.move_to(State.HANDED_OVER, error)
                    return False
                failure = error if was_offered else failure
            await end_from_log(self._resources, taken, failure)
            ticket.lifecycle.fail(failure)
        return True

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
        plan = await self._planner.plan(ticket, request, locator=taken.claim.address.locator, is_restart=True)
        known = {"created_at": stored.response["created_at"], "status": status_of(stored.row)}
        return replace(plan, response=plan.response | known)
