"""Tokens per minute, counted in the store so that all replicas draw on one allowance.

A charge is added to the row of its second, and to that of its period of ten seconds. So a minute's sum takes a few
rows, and single seconds are read only to learn when a tenant is within its allowance again.
"""

import math
import time
from collections.abc import Iterable
from os import urandom
from typing import NamedTuple

from proxy.store.backend import Backend, Guard, Increment, Put, Renew, Step, Transaction, Write, now_ms
from proxy.wire.caller import name_digest, tenant_digest

WINDOW_SECONDS = 60
_PERIOD = 10
_ROW_MILLISECONDS = 120_000
_LAST_HOLD = "hold"


class Hold(NamedTuple):
    """Tokens that are set aside for work that has started. They lapse after a minute, unless it ends sooner."""

    period: int
    tokens: int


class Holds(NamedTuple):
    """The sum of a tenant's holds, and the mark of the last one that was made."""

    tokens: int
    last: str | None


def _partition(tenant_name: str) -> str:
    return tenant_digest("quota", tenant_name)


def _adding(key: str, tokens: int) -> list[Write]:
    return [Increment(key, tokens), Renew(key, now_ms() + _ROW_MILLISECONDS)]


def _periods(now: float) -> range:
    """Those that touch the last minute, newest first. A replica whose clock is ahead writes to the next one."""
    return range(int(now // _PERIOD) + 1, int((now - WINDOW_SECONDS) // _PERIOD) - 1, -1)


async def _numbers(backend: Backend, tenant_name: str, prefix: str, indexes: range) -> list[int]:
    partition = _partition(tenant_name)
    return [row.number if row else 0 for row in await backend.read([(partition, f"{prefix}{i}") for i in indexes])]


async def spend(backend: Backend, tenant_name: str, tokens: int, hold: Hold | None = None) -> None:
    """Adds tokens to the tenant's count, in place of the hold that was made for them."""
    second, receipt = int(time.time()), f"r{urandom(8).hex()}"
    writes = [*_adding(receipt, 1), *_adding(f"s{second}", tokens), *_adding(f"p{second // _PERIOD}", tokens)]
    if hold:
        writes.append(Increment(f"h{hold.period}", -hold.tokens))
    # The receipt shuts out a copy of this write, which a backend sends when the reply to the first is lost.
    await backend.apply(_partition(tenant_name), Transaction(writes, [Guard(receipt, None)], even_when_full=True))


async def seconds_to_wait(backend: Backend, tenant_name: str, allowance: int) -> int:
    """How long until the last minute's tokens are fewer than `allowance`, which is 0 if they are now."""
    periods = _periods(time.time())
    for period, tokens in zip(periods, await _numbers(backend, tenant_name, "p", periods), strict=True):
        if tokens >= allowance:
            seconds = range((period + 1) * _PERIOD - 1, period * _PERIOD - 1, -1)
            for second, charged in zip(seconds, await _numbers(backend, tenant_name, "s", seconds), strict=True):
                if (allowance := allowance - charged) <= 0:
                    return min(max(math.ceil(second + WINDOW_SECONDS - time.time()), 0), WINDOW_SECONDS)
            break
        allowance -= tokens
    return 0


async def read_holds(backend: Backend, tenant_name: str) -> Holds:
    partition = _partition(tenant_name)
    keys = [_LAST_HOLD, *(f"h{period}" for period in _periods(time.time()))]
    last, *rows = await backend.read([(partition, key) for key in keys])
    return Holds(sum(row.number for row in rows if row), last.state if last else None)


async def add_hold(backend: Backend, tenant_name: str, tokens: int, seen: Holds) -> Hold | None:
    """Sets tokens aside. Returns None if another worker has done so since `seen` was read."""
    hold = Hold(int(time.time() // _PERIOD), tokens)
    writes = [
        Put(_LAST_HOLD, urandom(8).hex()),
        Renew(_LAST_HOLD, now_ms() + _ROW_MILLISECONDS),
        *_adding(f"h{hold.period}", tokens),
    ]
    transaction = Transaction(writes, [Guard(_LAST_HOLD, seen.last)], even_when_full=True)
    return hold if await backend.apply(_partition(tenant_name), transaction) else None


def day_of(now: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def late_charges(charges: Iterable[tuple[str, str, str, int]], name: str) -> list[Step]:
    """Adds each (tenant, user, day, tokens) to the sums for its day and month. Steps of one `name` are made once."""
    writes: dict[str, list[Write]] = {}
    for tenant_name, user, day, tokens in charges:
        own = writes.setdefault(tenant_name, _adding(f"r{name}", 1))
        for scope in ("", f".{name_digest(user)}") if user else ("",):
            for key in (f"d{day}{scope}", f"m{day[:7]}{scope}"):
                own += Increment(key, tokens), Renew(key, now_ms() + 32 * 86_400_000)
    return [Step(_partition(tenant), own, [Guard(f"r{name}", None)], optional=True) for tenant, own in writes.items()]
