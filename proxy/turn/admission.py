"""Admission, budgets, usage and reporting: the one context in which any work for an engine runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self

from proxy.engines.chat_client import ChatClient, Terms
from proxy.engines.router import ModelRoute, Router
from proxy.observe.report import TurnReport
from proxy.store.usage import Count
from proxy.turn.budget_rules import Stage
from proxy.turn.budgets import Draw
from proxy.turn.cancel_scope import CancelScope
from proxy.turn.in_flight import too_many_turns
from proxy.turn.limits import Limits
from proxy.turn.state import Lifecycle, State
from proxy.turn.tenant_turns import TurnSemaphore
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, BudgetSpent, Cancelled, LimitExceeded, internal_error, invalid, quoted
from proxy.wire.request import Options

if TYPE_CHECKING:
    from proxy.observe.otel import Tracer

BACKGROUND = "background"
"""The transport whose turns are queued. They meet the limits when they start, and not when they are admitted."""
_CHARGE_SECONDS = 0.25
_WORKED_ON = (State.COMPLETED, State.INCOMPLETE, State.CANCELLED)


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
            if caller.policy and caller.policy.has_budgets:
                await limits.budgets.admit(caller, caller.user, Stage.LOOK)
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

    However the block ends, the ticket charges the budgets, counts the usage, frees its place, and writes one log line
    with its metrics. A block that raises has failed, and one that returns has completed, unless it set a final state.
    """

    __slots__ = (
        "_draw",
        "_is_counted",
        "_is_settled",
        "_limits",
        "_may_be_turn",
        "_route",
        "_router",
        "_semaphore",
        "_user",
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
        self._draw: Draw | None = None
        self._route: ModelRoute | None = None
        self._user = ""
        self._may_be_turn = False
        """It has been settled with no sign of output, so how it ends tells whether it was a turn."""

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
            # A turn that ends well has settled itself. What returns without having done so only counted tokens.
            await self.settle(is_turn=failure is not None)
        finally:
            if self._may_be_turn and lifecycle.state in _WORKED_ON:
                self._usage().turns += 1
            if self._is_counted:
                self._limits.in_flight.remove_turn(self.caller)
            self._limits.in_flight.untrack(self.cancel_scope)
            self.report.publish(lifecycle.state, lifecycle.error)

    async def admit(self, model: str, priority: object, user: str = "") -> ModelRoute:
        """Checks every limit, takes a place in the worker, and returns the route to the model's engines.

        A background turn takes no place until `try_to_start`. `user` is the person whom the work counts against.
        """
        caller, limits, self._user = self.caller, self._limits, user
        has_budgets = caller.policy is not None and caller.policy.has_budgets
        try:
            limits.in_flight.check_open()
            limits.in_flight.track(self.cancel_scope)
            _check_priority(caller, priority)
            if self.report.transport != BACKGROUND:
                self._count()
                if has_budgets:
                    self._draw = await limits.budgets.admit(caller, user, Stage.RUN)
                await self._acquire()
            elif has_budgets and not self.report.response_id:  # One that has an id was admitted by another worker.
                await limits.budgets.admit(caller, user, Stage.QUEUE)
            route = self._route = await self._router.route(caller, model)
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
        caller, limits = self.caller, self._limits
        caller.policy = limits.current_policy(caller)
        if not self._router.allows(caller, route.model):
            message = f"The model {quoted(route.model)} was withdrawn from this key while this response was queued."
            raise ApiError(404, "model_not_found", message, param="model")
        try:
            if caller.policy and caller.policy.has_budgets:
                self._draw = await limits.budgets.dequeue(caller, self._user, least_tokens())
            self._count()
            await self._acquire()
        except BudgetSpent as error:
            raise error.without_429() from None
        except LimitExceeded:
            await self._step_back()
            return False
        caller.policy = limits.current_policy(caller)  # The settings may have changed while the store was asked.
        return True

    async def _step_back(self) -> None:
        draw, self._draw = self._draw, None
        if draw:
            self._limits.budgets.charge(draw, 0)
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

    async def settle(self, *, is_turn: bool = True) -> None:
        """Charges and counts the tokens used, and frees the tenant's place, once.

        A stream calls this before it ends, so that the client's next request finds all that done.
        """
        if self._is_settled or not self._is_counted:
            return
        self._is_settled, report = True, self.report
        self._limits.in_flight.note_answered(self.caller)
        tokens = report.usage.input + report.usage.output + report.unreported_tokens
        if is_turn and (tokens > report.unreported_tokens or report.first_token_at):
            count = self._usage()
            count.turns += 1
            count.input_tokens += report.usage.input
            count.cached_tokens += report.usage.cached
            count.output_tokens += report.usage.output
        else:
            count, self._may_be_turn = None, is_turn and report.sent_at is not None
        draw, charging = self._draw, None
        if draw:
            charging = self._limits.budgets.charge(draw, tokens, lambda: self._charge_later(tokens))
        if tokens and self.caller.name and not (draw and draw.by_day):  # A budget that is added later finds them.
            (count or self._usage()).uncharged += tokens
        await self._release()
        if charging:  # A slow store is not waited for, and the write goes on without us.
            await asyncio.wait([charging], timeout=_CHARGE_SECONDS)

    def _charge_later(self, tokens: int) -> None:
        self._usage().uncharged += tokens

    def _usage(self) -> Count:
        """The worker's count for this work's tenant, user and model."""
        usage, account, route = self._limits.usage, self.caller.account, self._route
        if route and route.listed:
            model = route.model
        elif len(served := self._router.fleet.models()) == 1:  # Its engine takes any name.
            model = next(iter(served))
        else:
            model = usage.unlisted_model(account, route.model if route else "")
        return usage.row(account, self._user, model, time.time() - (time.perf_counter() - self.report.started))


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
