"""Whether a team's budget, and its user's, leave room for one more piece of work."""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from proxy.settings import Budget, TenantSettings
from proxy.store import quota
from proxy.store.quota import TEAM, WINDOW_SECONDS, Use
from proxy.wire.errors import BudgetSpent, LimitExceeded, quoted
from proxy.wire.rate_limits import Allowance, duration


class Stage(Enum):
    """The points at which work meets its budgets."""

    LOOK = auto()
    """Before a large body is read. It is refused as `RUN` would be, and takes nothing."""
    RUN = auto()
    """A request that starts at once."""
    QUEUE = auto()
    """A request for a background turn, which uses no tokens yet."""
    DEQUEUE = auto()
    """The start of a background turn, whose request has been counted."""


class Crowded(LimitExceeded):
    """The budget is not spent, but work in flight is likely to spend it."""


class Account(NamedTuple):
    """A team or one of its users, with a budget."""

    scope: str
    budget: Budget
    team: str
    user: str = ""

    @property
    def owner(self) -> str:
        return f"user {quoted(self.user)}" if self.user else f"team {quoted(self.team)}"

    def setting(self, name: str) -> str:
        """A limit's name for the log."""
        return f"{'user' if self.user else 'tenant'}.{name}"

    def rate_limited(self, name: str, wait: int) -> LimitExceeded:
        amount = f"{getattr(self.budget, name)} {name.replace('_', ' ')}"
        message = f"The {self.owner} has used its {amount}. Please try again in {wait}s."
        return LimitExceeded(self.setting(name), message, retry_after=wait)

    def crowded(self, name: str) -> str:
        amount = f"{getattr(self.budget, name)} {name.replace('_', ' ')}"
        return f"The turns in flight of the {self.owner} are likely to use the rest of its {amount}."

    def _calendar(self, use: Use, now: float) -> Iterator[tuple[str, int, int, float]]:
        """The name, size, use and end of its budgets for the month and the day."""
        if limit := self.budget.tokens_per_month:
            yield "tokens_per_month", limit, use.month, quota.month_end(quota.day_of(now)).timestamp()
        if limit := self.budget.tokens_per_day:
            yield "tokens_per_day", limit, use.day, quota.day_end(quota.day_of(now)).timestamp()

    def spent(self, use: Use, now: float) -> Iterator[BudgetSpent]:
        for name, limit, used, end in self._calendar(use, now):
            if used >= limit:
                message = (
                    f"The {self.owner} has spent its budget of {limit} {name.replace('_', ' ')}. "
                    f"It resets at {quota.day_of(end)}T00:00:00Z, in {duration(end - now)}."
                )
                yield BudgetSpent(self.setting(name), message, end)

    def check_requests(self, use: Use, now: float) -> None:
        if (left := self.budget.requests_per_minute) and use.requests.total() >= left:
            for second, count in sorted(use.requests.items(), reverse=True):
                if (left := left - count) <= 0:
                    wait = min(math.ceil(second + WINDOW_SECONDS - now), WINDOW_SECONDS)
                    raise self.rate_limited("requests_per_minute", wait)

    def check_holds(self, use: Use, now: float) -> None:
        for name, limit, used, _ in self._calendar(use, now):
            if used + use.held >= limit:
                raise Crowded(self.setting(name), self.crowded(name), retry_after=1)

    def allowances(self, use: Use, now: float) -> Iterator[Allowance]:
        if limit := self.budget.requests_per_minute:
            end = max(use.requests) + WINDOW_SECONDS if use.requests else now
            yield Allowance("requests", limit, limit - use.requests.total(), end)
        if limit := self.budget.tokens_per_minute:
            used, end = use.last_minute(now)
            yield Allowance("tokens", limit, limit - used, end)
        for _, limit, used, end in self._calendar(use, now):
            yield Allowance("tokens", limit, limit - used, end)


def accounts_of(team: str, policy: TenantSettings, user: str) -> list[Account]:
    """Those that work counts against, if they have a budget."""
    accounts = [Account(TEAM, policy, team)]
    if user:
        accounts.append(Account(quota.scope_of(user), policy.budget_of(user), team, user))
    return [account for account in accounts if account.budget.has_limits]
