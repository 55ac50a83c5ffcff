"""Holds each team and each of its users to a budget of requests and tokens, across all replicas."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Self

from proxy.store import quota
from proxy.store.backend import Backend, StoreError
from proxy.store.quota import TEAM, Hold, Use
from proxy.tasks import TaskPool
from proxy.turn.budget_rules import Account, Crowded, Stage, accounts_of
from proxy.wire.caller import Caller
from proxy.wire.errors import LimitExceeded
from proxy.wire.rate_limits import Allowance

CROWDED_SECONDS = 5.0
"""How long a request waits for turns in flight to show how much of a nearly spent budget they leave."""
_STORE_SECONDS = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_UNKNOWN_TURN = 4096
"""What a turn is expected to use while none of its team's has ended in this worker."""
_MEAN_WEIGHT = 0.25


class Draw:
    """What one piece of work draws on the budgets of its team and its user."""

    def __init__(self, caller: Caller, user: str, stage: Stage, least_tokens: int = 0) -> None:
        self.caller = caller
        self.user = user
        self.stage = stage
        self.least_tokens = least_tokens
        self.accounts = accounts_of(caller.name, caller.policy, user) if caller.policy else []
        self.hold: Hold | None = None
        self.allowances: list[Allowance] = []
        self.refusal: LimitExceeded | None = None
        self.is_checked = False
        """False if the store was away."""

    def granted(self) -> Self:
        """Itself, or else it raises its refusal."""
        if refusal := self.refusal:
            self.refusal = None
            raise refusal
        return self

    @property
    def by_minute(self) -> list[str]:
        """The scopes that have a limit on tokens per minute."""
        return [account.scope for account in self.accounts if account.budget.tokens_per_minute]

    @property
    def by_day(self) -> list[str]:
        """The scopes whose sums for the day and the month cannot wait for the usage ledger's next batch."""
        if not any(account.budget.limits_days for account in self.accounts):
            return []
        return [TEAM, quota.scope_of(self.user)] if self.user else [TEAM]


class _Gate:
    """Admits one team's work in this worker.

    One task does so, by compare-and-set, so work that comes at the same time shares a read and a write. A turn's tokens
    are known only when it ends, so running turns count by an estimate. Otherwise any number could start on the same
    unspent allowance.
    """

    def __init__(self, team: str, backend: Backend, tasks: TaskPool) -> None:
        self._team = team
        self._backend = backend
        self._tasks = tasks
        self._waiting: list[Draw] = []
        self._round: asyncio.Event | None = None
        """Set when those who are waiting have their answer."""
        self._task: asyncio.Task[None] | None = None
        self._mean: float | None = None
        """A moving average of the tokens of the team's turns."""
        self._running: dict[str, OrderedDict[Draw, float]] = {}
        """When each running turn started, for the scopes that have a limit on tokens per minute."""

    async def decide(self, draw: Draw) -> None:
        """Returns once the draw has its answer. If that is not waited for, what it took is given back."""
        self._waiting.append(draw)
        answered = self._round = self._round or asyncio.Event()
        self._task = self._task or self._tasks.spawn(self._keep_deciding())
        try:
            await answered.wait()
        except asyncio.CancelledError:
            self._tasks.spawn(self._give_back(draw, answered))
            raise

    async def _give_back(self, draw: Draw, answered: asyncio.Event) -> None:
        await answered.wait()
        self.note_end(draw, 0)
        if draw.hold:
            await quota.spend(self._backend, self._team, 0, draw.hold, by_minute=())

    async def _keep_deciding(self) -> None:
        try:
            while answered := self._round:
                draws, self._waiting, self._round = self._waiting, [], None
                try:
                    while not await self._try(draws):
                        pass
                except (StoreError, TimeoutError):
                    self._answer_without_store(draws)
                finally:
                    answered.set()
        finally:
            self._task = None

    def _answer_without_store(self, draws: list[Draw]) -> None:
        """Unstored turns go on through a store outage, so a count that cannot be read refuses nobody."""
        for draw in draws:
            if not (draw.is_checked or draw.stage is Stage.DEQUEUE):
                try:
                    self._check_running(draw)
                    self._note_start(draw)
                except LimitExceeded as refusal:
                    draw.refusal = refusal
            draw.is_checked = False

    async def _try(self, draws: list[Draw]) -> bool:
        """Answers each draw in order, and stores what they took. Returns False if another worker was first."""
        budgets = {account.scope: account.budget for draw in draws for account in draw.accounts}
        for draw in draws:
            self.note_end(draw, 0)
            draw.hold, draw.refusal, draw.is_checked = None, None, False
        now, changed = quota.clock(), set()
        waits: dict[tuple[str, int], int] = {}
        async with asyncio.timeout(_STORE_SECONDS):
            uses = await quota.read_use(self._backend, self._team, budgets, now)
        for draw in draws:
            try:
                await self._check(draw, uses, now, waits)
                changed |= self._take(draw, uses, now)
            except LimitExceeded as refusal:
                refusal.drop_frames()
                draw.refusal = refusal
            draw.allowances = [
                each for account in draw.accounts for each in account.allowances(uses[account.scope], now)
            ]
            draw.is_checked = True
        if not changed:
            return True
        holds = [draw.hold for draw in draws if draw.hold]
        async with asyncio.timeout(_STORE_SECONDS):
            return await quota.admit(self._backend, self._team, {scope: uses[scope] for scope in changed}, holds)

    async def _check(self, draw: Draw, uses: dict[str, Use], now: float, waits: dict[tuple[str, int], int]) -> None:
        """Raises if the draw has to be refused. `waits` remembers what the store has said of tokens per minute."""
        stage, accounts = draw.stage, [(account, uses[account.scope]) for account in draw.accounts]
        if spent := [refusal for account, use in accounts for refusal in account.spent(use, now)]:
            raise max(spent, key=lambda refusal: refusal.resets_at)
        for account, use in accounts:
            if stage is not Stage.DEQUEUE:
                account.check_requests(use, now)
            if stage is not Stage.QUEUE and (limit := account.budget.tokens_per_minute):
                # Queued work can wait, so it leaves room for all that is running.
                key = account.scope, limit - (use.held if stage is Stage.DEQUEUE else 0)
                if key not in waits:
                    waits[key] = await self._seconds_to_wait(account, use, key[1])
                if waits[key]:
                    raise account.rate_limited("tokens_per_minute", waits[key])
        if stage in (Stage.LOOK, Stage.RUN):
            self._check_running(draw)
        if stage in (Stage.RUN, Stage.DEQUEUE):
            for account, use in accounts:
                account.check_holds(use, now)

    async def _seconds_to_wait(self, account: Account, use: Use, allowance: int) -> int:
        if allowance <= 0:
            return 1
        async with asyncio.timeout(_STORE_SECONDS):
            return await quota.seconds_to_wait(self._backend, self._team, account.scope, use, allowance)

    def _check_running(self, draw: Draw) -> None:
        """Raises if the turns that this worker has started within a minute are alone about to use that minute's tokens.

        They are not added to what has been charged, since that would refuse long turns at half the allowance.
        """
        long_ago = time.monotonic() - quota.WINDOW_SECONDS
        for account in draw.accounts:
            if (limit := account.budget.tokens_per_minute) and (running := self._running.get(account.scope)):
                while running and next(iter(running.values())) < long_ago:
                    running.popitem(last=False)
                if len(running) * (self._mean or 0) >= limit:
                    name = "tokens_per_minute"
                    raise LimitExceeded(account.setting(name), account.crowded(name), retry_after=1)

    def _take(self, draw: Draw, uses: dict[str, Use], now: float) -> set[str]:
        """Counts an admitted draw in `uses`, and returns the scopes that this changes."""
        stage, counted, held = draw.stage, [], []
        for scope, budget, *_ in draw.accounts:
            if budget.requests_per_minute and stage in (Stage.RUN, Stage.QUEUE):
                uses[scope].requests[int(now)] += 1
                counted.append(scope)
            if (stage is Stage.RUN and budget.limits_days) or (stage is Stage.DEQUEUE and budget.limits_tokens):
                held.append(scope)
        if held:
            draw.hold = Hold(int(now // 60), max(draw.least_tokens, math.ceil(self._mean or _UNKNOWN_TURN)), held)
            for scope in held:
                uses[scope].held += draw.hold.tokens
        self._note_start(draw)
        return {*counted, *held}

    def _note_start(self, draw: Draw) -> None:
        for scope in draw.by_minute if draw.stage is Stage.RUN else ():
            self._running.setdefault(scope, OrderedDict())[draw] = time.monotonic()

    def note_end(self, draw: Draw, tokens: int) -> None:
        for scope in draw.by_minute:
            if (running := self._running.get(scope)) is not None:
                running.pop(draw, None)
                if not running:
                    del self._running[scope]
        if tokens and draw.caller.policy:
            sample = min(tokens, draw.caller.policy.tokens_per_minute or tokens)  # One huge turn is soon forgotten.
            self._mean = (self._mean or sample) * (1 - _MEAN_WEIGHT) + sample * _MEAN_WEIGHT


class Budgets:
    """Decides whether budgets leave room for more work, and charges it. A team that has none never comes here."""

    def __init__(self, backend: Backend, tasks: TaskPool) -> None:
        self._backend = backend
        self._tasks = tasks
        self._gates: dict[str, _Gate] = {}
        self._charges: set[asyncio.Task[None]] = set()

    def _gate(self, team: str) -> _Gate:
        return self._gates.get(team) or self._gates.setdefault(team, _Gate(team, self._backend, self._tasks))

    async def admit(self, caller: Caller, user: str, stage: Stage) -> Draw | None:
        """Raises a 429 if a budget refuses a request. Either way, the caller learns how its budgets stand."""
        if not (draw := Draw(caller, user, stage)).accounts:
            return None
        gate, pause, until = self._gate(caller.name), _FIRST_PAUSE, time.monotonic() + CROWDED_SECONDS
        await gate.decide(draw)
        while isinstance(draw.refusal, Crowded) and time.monotonic() < until:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            await gate.decide(draw)
        caller.allowances = draw.allowances
        return draw.granted()

    async def dequeue(self, caller: Caller, user: str, least_tokens: int) -> Draw | None:
        """Sets tokens aside for a queued turn, or raises. Since it can wait, it does not start on an unread count."""
        draw = Draw(caller, user, Stage.DEQUEUE, least_tokens)
        if not any(account.budget.limits_tokens for account in draw.accounts):
            return None
        await self._gate(caller.name).decide(draw)
        if not (draw.refusal or draw.is_checked):
            self.charge(draw, 0)
            raise LimitExceeded("store", "The budgets cannot be read.", retry_after=1)
        return draw.granted()

    def charge(
        self, draw: Draw, tokens: int, on_failure: Callable[[], None] | None = None
    ) -> asyncio.Task[None] | None:
        """Starts to charge a draw's tokens, in place of its hold. Returns the write, if there is one."""
        self._gate(draw.caller.name).note_end(draw, tokens)
        for allowance in draw.allowances:
            if allowance.unit == "tokens" and tokens:
                allowance.remaining -= tokens
                allowance.resets_at = max(allowance.resets_at, int(quota.clock()) + quota.WINDOW_SECONDS)
        by_minute, by_day = (draw.by_minute, draw.by_day) if tokens else ([], [])
        if not (by_minute or by_day or draw.hold):
            return None

        def on_done(task: asyncio.Task[None]) -> None:
            self._charges.discard(task)
            if on_failure and by_day and (task.cancelled() or task.exception()):
                on_failure()

        spending = quota.spend(self._backend, draw.caller.name, tokens, draw.hold, by_minute=by_minute, by_day=by_day)
        self._charges.add(task := self._tasks.spawn(spending))
        task.add_done_callback(on_done)
        return task

    async def aclose(self) -> None:
        """Gives the charges that are on their way a moment to land."""
        if self._charges:
            _, late = await asyncio.wait(self._charges, timeout=_STORE_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
