"""Admission, quota and reporting: the one context in which any work for an engine runs."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self

from proxy.engines.chat_client import ChatClient
from proxy.engines.router import ModelRoute, Router
from proxy.observe.report import TurnReport
from proxy.turn.cancel_scope import CancelScope
from proxy.turn.limits import InFlight, TokenQuota
from proxy.turn.state import Lifecycle, State
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, Cancelled, internal_error, invalid

if TYPE_CHECKING:
    from proxy.observe.otel import Tracer


class Admission:
    """Gives out tickets, which hold work to the worker's and the tenant's limits."""

    def __init__(self, in_flight: InFlight, quota: TokenQuota, router: Router, tracer: "Tracer | None") -> None:
        self._in_flight = in_flight
        self._quota = quota
        self._router = router
        self._tracer = tracer

    def ticket(self, caller: Caller, transport: str) -> "Ticket":
        report = TurnReport(caller, transport)
        if self._tracer:
            report.trace_with(self._tracer)
        return Ticket(report, self._in_flight, self._quota, self._router)

    def report_refusal(self, caller: Caller, transport: str, model: str, error: ApiError) -> None:
        """Logs and counts a turn that a limit of its transport refused before it had a ticket."""
        TurnReport(caller, transport, model=self._router.label(model)).publish(State.REFUSED, error)


class Ticket:
    """The context of one turn, compaction, token count or passthrough request: `async with`, and then `admit`.

    However the block ends, the ticket charges the tenant's quota, frees its place, and writes one log line with its
    metrics. A block that raises has failed, and one that returns has completed, unless it set a final state itself.
    """

    __slots__ = ("_charged", "_in_flight", "_quota", "_router", "caller", "cancel_scope", "lifecycle", "report")

    def __init__(self, report: TurnReport, in_flight: InFlight, quota: TokenQuota, router: Router) -> None:
        self.caller = report.caller
        self.report = report
        self.lifecycle = Lifecycle()
        self.cancel_scope = CancelScope()
        """Cancelled when the client leaves or the worker stops. Whatever may wait runs within it."""
        self._in_flight = in_flight
        self._quota = quota
        self._router = router
        self._charged = False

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
            await self.charge()
        finally:
            self._in_flight.discard(self.cancel_scope)
            self.report.publish(lifecycle.state, lifecycle.error)

    async def admit(self, model: str, priority: object) -> ModelRoute:
        """Checks every limit, takes a place in the worker, and returns the route to the model's engines."""
        caller = self.caller
        try:
            self._in_flight.check_room(caller)
            self._in_flight.add(self.cancel_scope, caller)
            _check_priority(caller, priority)
            await self._quota.check(caller)
            route = await self._router.route(caller, model)
        except ApiError:
            self.report.model = self._router.label(model)
            raise
        self.report.model = route.label
        return route

    def chat_client(self, route: ModelRoute, flush: Callable[[], Awaitable[None]] | None = None) -> ChatClient:
        """A client whose generations count towards this ticket."""
        return ChatClient(self._router, route, self.report, flush)

    async def charge(self) -> None:
        """Charges the tokens used, once. A stream calls this before it ends, so that the next request meets them."""
        if not self._charged:
            self._charged, report = True, self.report
            await self._quota.charge(self.caller, report.usage.input + report.usage.output + report.unreported_tokens)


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
