"""Admission, quota and reporting: the one context in which any work for an engine runs."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self

from proxy.engines.chat_client import ChatClient, Terms
from proxy.engines.router import ModelRoute, Router
from proxy.observe.report import TurnReport
from proxy.store.quota import Hold
from proxy.turn.cancel_scope import CancelScope
from proxy.turn.in_flight import too_many_turns
from proxy.turn.limits import Limits
from proxy.turn.state import Lifecycle, State
from proxy.turn.tenant_turns import TurnSemaphore
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, Cancelled, LimitExceeded, internal_error, invalid, quoted
from proxy.wire.request import Options

if TYPE_CHECKING:
    from proxy.observe.otel import Tracer

BACKGROUND = "background"
"""The transport whose turns are queued. They meet the limits when they start, and not when they are admitted."""
_CHARGE_SECONDS = 0.25


class Admission:
    """Gives out tickets, which hold work to the worker's and the tenant's limits."""

    def __init__(self, limits: Limits, router: Router, tracer: "Tracer | None") -> None:
        self._limits = limits
        self._router = router
        self._tracer = tracer

    def ticket(self, caller: Caller, transport: str) -> "Ticket":
        report = TurnReport(caller, transport)
        if self._tracer:
            report.trace_with(self._tracer)
        return Ticket(report, self._limits, self._router)

    async def check(self, caller: Caller, transport: str = "json") -> None:
        """Raises and reports what `Ticket.admit` would raise for the caller's limits. It takes nothing."""
        limits = self._limits
        try:
            limits.in_flight.check_open()
            limits.in_flight.check_room(caller)
            await limits.quota.check(caller)
            if (semaphore := limits.tenant_turns.semaphore(caller.name)) and await semaphore.is_full():
                raise too_many_turns(semaphore.limit)
        except ApiError as error:
            self.report_refusal(caller, transport, "", error)
            raise

    def report_refusal(self, caller: Caller, transport: str, model: str, error: ApiError) -> None:
        """Logs and counts a turn that was refused before it had a ticket."""
        (lifecycle := Lifecycle()).fail(error)
        TurnReport(caller, transport, model=self._router.label(model)).publish(lifecycle.state, error)


class Ticket:
    """The context of one turn, compaction, token count or passthrough request: `async with`, and then `admit`.

    However the block ends, the ticket charges the tenant's quota, frees its place, and writes one log line with its
    metrics. A block that raises has failed, and one that returns has completed, unless it set a final state itself.
    """

    __slots__ = (
        "_hold",
        "_is_counted",
        "_is_settled",
        "_limits",
        "_router",
        "_semaphore",
        "caller",
        "cancel_scope",
        "lifecycle",
        "report",
    )

    def __init__(self, report: TurnReport, limits: Limits, router: Router) -> None:
        self.caller = report.caller
        self.report = report
        self.lifecycle = Lifecycle()
        self.cancel_scope = CancelScope()
        """Cancelled when the client leaves or the worker stops. Whatever may wait runs within it."""
        self._limits = limits
        self._router = router
        self._is_counted = self._is_settled = False
        self._semaphore: TurnSemaphore | None = None
        self._hold: Hold | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, failure: BaseException | None, __: object) -> None:
        lifecycle = self.lifecycle
        if not lifecycle.is_final:
            if failure is None:
                lifecycle.move_to(State.COMPLETED)
            else:
                lifecycle.fail(_as_api_error(failure))
        try:
            await self.settle()
        finally:
            if self._is_counted:
                self._limits.in_flight.remove_turn(self.caller)
            self._limits.in_flight.untrack(self.cancel_scope)
            self.report.publish(lifecycle.state, lifecycle.error)

    async def admit(self, model: str, priority: object, user: str = "") -> ModelRoute:
        """Checks every limit, takes a place in the worker, and returns the route to the model's engines.

        A background turn takes no place until `try_to_start`.
        """
        caller, limits = self.caller, self._limits
        try:
            limits.in_flight.check_open()
            limits.in_flight.track(self.cancel_scope)
            _check_priority(caller, priority)
            if self.report.transport != BACKGROUND:
                self._count()
                await limits.quota.check(caller)
                limits.quota.note_start(caller, self)
                await self._acquire()
            route = await self._router.route(caller, model)
        except ApiError:
            self.note_model(model)
            raise
        self.report.model = route.label
        return route

    def note_model(self, name: str) -> None:
        """Names the model in the report of a turn that is refused before it has a route."""
        self.report.model = self._router.label(name)

    def _count(self) -> None:
        self._limits.in_flight.add_turn(self.caller)
        self._is_counted = True

    async def _acquire(self) -> None:
        if semaphore := self._limits.tenant_turns.semaphore(self.caller.name):
            if not await semaphore.acquire():
                raise too_many_turns(semaphore.limit)
            self._semaphore = semaphore

    async def try_to_start(self, route: ModelRoute, least_tokens: Callable[[], int]) -> bool:
        """Holds a queued turn to the settings as they are now, and takes its place if they let it run.

        Returns False if it has to wait, and raises if it may no longer run. `least_tokens` estimates its cost.
        """
        caller, limits, holds = self.caller, self._limits, None
        caller.policy = limits.current_policy(caller)
        if not self._router.allows(caller, route.model):
            message = f"The model {quoted(route.model)} was withdrawn from this key while this response was queued."
            raise ApiError(404, "model_not_found", message, param="model")
        if caller.tokens_per_minute and not (holds := await limits.quota.room_for_queued(caller)):
            return False
        try:
            self._count()
            await self._acquire()
        except LimitExceeded:
            await self._step_back()
            return False
        if holds:
            self._hold = await limits.quota.hold(caller, least_tokens(), holds)
            if not self._hold:
                await self._step_back()
                return False
        caller.policy = limits.current_policy(caller)  # The settings may have changed while the store was asked.
        return True

    async def _step_back(self) -> None:
        if self._is_counted:
            self._is_counted = False
            self._limits.in_flight.note_answered(self.caller)
            self._limits.in_flight.remove_turn(self.caller)
        await self._release()

    async def _release(self) -> None:
        semaphore, self._semaphore = self._semaphore, None
        if semaphore:
            await semaphore.release()

    def chat_client(
        self, route: ModelRoute, options: Options, flush: Callable[[], Awaitable[None]] | None = None
    ) -> ChatClient:
        """A client whose generations count towards this ticket."""
        has_begun = options.background or bool(options.previous_response_id)
        terms = Terms(options.prompt_cache_key or options.conversation, options.is_flex, refusable=not has_begun)
        return ChatClient(self._router, route, self.report, flush, terms)

    async def settle(self) -> None:
        """Charges the tokens used and frees the tenant's place, once.

        A stream calls this before it ends, so that the client's next request finds both done.
        """
        if self._is_settled or not self._is_counted:
            return
        self._is_settled, report = True, self.report
        self._limits.in_flight.note_answered(self.caller)
        tokens = report.usage.input + report.usage.output + report.unreported_tokens
        charging = self._limits.quota.charge(self.caller, self, tokens, self._hold)
        await self._release()
        if charging:  # A slow store is not waited for, and the write goes on without us.
            await asyncio.wait([charging], timeout=_CHARGE_SECONDS)


def _check_priority(caller: Caller, priority: object) -> None:
    if (
        caller.policy
        and priority is not None
        and not (isinstance(priority, int) and priority >= caller.policy.priority)
    ):
        raise invalid(
            "priority", f"'priority' must be {caller.policy.priority} or more for this key. Lower runs sooner."
        )


def _as_api_error(failure: BaseException) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    return internal_error() if isinstance(failure, Exception) else Cancelled()
