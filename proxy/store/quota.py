"""What each team and each of its users has used of a budget, counted in the store so that all replicas draw on one.

A team's rows are one partition. A *scope* ends each key, and tells the team's own rows from those of a user.

Tokens are added to the row of their second, and to that of their period of ten seconds. So a minute's sum takes a few
rows, and single seconds are read only to learn when there is room again. A day and a month have one row each.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from os import urandom
from typing import NamedTuple

from msgspec import Struct, field

from proxy.settings import Budget
from proxy.store.backend import Backend, Guard, Increment, Put, Renew, Step, StoreError, Transaction, Write, now_ms
from proxy.wire.caller import name_digest, tenant_digest

TEAM = ""
"""The scope of a team's own rows."""
WINDOW_SECONDS = 60
_PERIOD = 10
_ROW_MILLISECONDS = 120_000
_PATIENCE_SECONDS = 30
"""How long a charge is sent again to a store that is away. Its receipt lives longer."""


class Hold(NamedTuple):
    """Tokens that are set aside for work that has started. They lapse within two minutes, unless it ends sooner."""

    minute: int
    tokens: int
    scopes: Sequence[str]


class Use(Struct):
    """What one scope had used when it was read. Only what its budget limits is read."""

    requests: Counter[int] = field(default_factory=Counter)
    """By the second, for the last minute."""
    held: int = 0
    periods: dict[int, int] = {}
    """The tokens of those that touch the last minute, newest first."""
    day: int = 0
    month: int = 0
    gate: str | None = None
    """The state of the row that orders the scope's admissions: a random mark, and then `requests`."""

    def last_minute(self, now: float) -> tuple[int, float]:
        """Its tokens, taking each period's as evenly spread, and the time by which they have all lapsed."""
        ends = {(period + 1) * _PERIOD + WINDOW_SECONDS: tokens for period, tokens in self.periods.items() if tokens}
        tokens = sum(tokens * min((end - now) / _PERIOD, 1) for end, tokens in ends.items())
        return math.ceil(tokens), min(max(ends, default=now), now + WINDOW_SECONDS)


def scope_of(user: str) -> str:
    return f".{name_digest(user)}"


def clock() -> float:
    """The time by which everything here is counted."""
    return time.time()


def day_of(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).date().isoformat()


def day_end(day: str) -> datetime:
    return datetime.fromisoformat(day).replace(tzinfo=UTC) + timedelta(days=1)


def month_end(day: str) -> datetime:
    years, month = divmod((today := date.fromisoformat(day)).month, 12)
    return datetime(today.year + years, month + 1, 1, tzinfo=UTC)


async def read_use(backend: Backend, tenant_name: str, budgets: Mapping[str, Budget], now: float) -> dict[str, Use]:
    """The use of each scope that has a budget here."""
    day, minute, keys = day_of(now), int(now // 60), []
    minutes = range(minute - 1, minute + 2)  # A replica whose clock is ahead writes to the next one.
    for scope, budget in budgets.items():
        # In this order, work that ends during the read counts twice and not never.
        names = ["g", *(f"h{each}" for each in minutes if budget.limits_tokens)]
        names += [f"p{period}" for period in _periods(now)] if budget.tokens_per_minute else []
        names += [f"d{day}"] if budget.tokens_per_day else []
        names += [f"m{day[:7]}"] if budget.tokens_per_month else []
        keys += [(name, scope) for name in names]
    partition, uses = _partition(tenant_name), {scope: Use() for scope in budgets}
    for (name, scope), row in zip(keys, await backend.read([(partition, n + s) for n, s in keys]), strict=True):
        if not row:
            continue
        use = uses[scope]
        match name[0]:
            case "g":
                use.gate, use.requests = row.state, _recent_requests(row.state, now)
            case "h":
                use.held += row.number
            case "p":
                use.periods[int(name[1:])] = row.number
            case "d":
                use.day = row.number
            case _:
                use.month = row.number
    return uses


async def seconds_to_wait(backend: Backend, tenant_name: str, scope: str, use: Use, allowance: int) -> int:
    """How long until the last minute's tokens are fewer than `allowance`, which is 0 if they are now."""
    for period, tokens in use.periods.items():
        if tokens >= allowance:
            seconds, partition = range((period + 1) * _PERIOD - 1, period * _PERIOD - 1, -1), _partition(tenant_name)
            rows = await backend.read([(partition, f"s{second}{scope}") for second in seconds])
            for second, row in zip(seconds, rows, strict=True):
                if row and (allowance := allowance - row.number) <= 0:
                    return min(max(math.ceil(second + WINDOW_SECONDS - clock()), 0), WINDOW_SECONDS)
            break
        allowance -= tokens
    return 0


async def admit(backend: Backend, tenant_name: str, uses: Mapping[str, Use], holds: Iterable[Hold]) -> bool:
    """Stores the `requests` of these scopes, and the holds. Returns False if another worker has admitted work since."""
    writes: list[Write] = []
    for scope, use in uses.items():
        state = " ".join([urandom(6).hex(), *(f"{second}:{count}" for second, count in use.requests.items())])
        writes += Put(f"g{scope}", state), Renew(f"g{scope}", now_ms() + _ROW_MILLISECONDS)
    held: Counter[str] = Counter()
    for hold in holds:
        held.update({f"h{hold.minute}{scope}": hold.tokens for scope in hold.scopes})
    writes += [write for key, tokens in held.items() for write in _adding(key, tokens)]
    guards = [Guard(f"g{scope}", use.gate) for scope, use in uses.items()]
    return await backend.apply(_partition(tenant_name), Transaction(writes, guards, even_when_full=True))


async def spend(
    backend: Backend,
    tenant_name: str,
    tokens: int,
    hold: Hold | None = None,
    *,
    by_minute: Iterable[str] = (TEAM,),
    by_day: Iterable[str] = (),
) -> None:
    """Adds tokens to the minute of some scopes, and to the day and month of some, in place of the hold for them."""
    second, receipt = int(clock()), f"r{urandom(8).hex()}"
    writes = _adding(receipt, 1)
    for scope in by_minute:
        writes += _adding(f"s{second}{scope}", tokens) + _adding(f"p{second // _PERIOD}{scope}", tokens)
    for scope in by_day:
        writes += _adding_to_day(day_of(second), scope, tokens)
    if hold:
        writes += [Increment(f"h{hold.minute}{scope}", -hold.tokens) for scope in hold.scopes]
    # The receipt shuts out a copy of this write, which is sent when the reply to the first is lost.
    transaction = Transaction(writes, [Guard(receipt, None)], even_when_full=True)
    while True:
        try:
            await backend.apply(_partition(tenant_name), transaction)
            return
        except StoreError:
            if clock() >= second + _PATIENCE_SECONDS:
                raise
        await asyncio.sleep(1)


def late_charges(charges: Iterable[tuple[str, str, str, int]], name: str) -> list[Step]:
    """Adds each (tenant, user, day, tokens) to the sums for its day and month. Steps of one `name` are made once."""
    sums: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for tenant_name, user, day, tokens in charges:
        sums[tenant_name].update({(day, scope): tokens for scope in (TEAM, scope_of(user) if user else TEAM)})
    steps, receipt = [], f"r{name}"
    for tenant_name, own in sums.items():
        writes = [write for (day, scope), tokens in own.items() for write in _adding_to_day(day, scope, tokens)]
        steps.append(Step(_partition(tenant_name), _adding(receipt, 1) + writes, [Guard(receipt, None)], optional=True))
    return steps


def _partition(tenant_name: str) -> str:
    return tenant_digest("quota", tenant_name)


def _adding(key: str, amount: int, end: datetime | None = None) -> list[Write]:
    """The row lasts for a little while past `end`, or past now."""
    start = max(int(end.timestamp()) * 1000, now_ms()) if end else now_ms()
    return [Increment(key, amount), Renew(key, start + _ROW_MILLISECONDS)]


def _adding_to_day(day: str, scope: str, tokens: int) -> list[Write]:
    return _adding(f"d{day}{scope}", tokens, day_end(day)) + _adding(f"m{day[:7]}{scope}", tokens, month_end(day))


def _periods(now: float) -> range:
    """Those that touch the last minute, newest first. A replica whose clock is ahead writes to the next one."""
    return range(int(now // _PERIOD) + 1, int((now - WINDOW_SECONDS) // _PERIOD) - 1, -1)


def _recent_requests(gate: str, now: float) -> Counter[int]:
    entries = (map(int, entry.split(":")) for entry in gate.split()[1:])
    return Counter({second: count for second, count in entries if second + WINDOW_SECONDS > now})
