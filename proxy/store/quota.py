"""Tokens per minute, counted in the store so that all replicas draw on one allowance."""

import math
import time

from proxy.store.backend import (
    Backend,
    Increment,
    Renew,
    Transaction,
)
from proxy.wire.caller import tenant_digest


def _partition(tenant_name: str) -> str:
    return tenant_digest("quota", tenant_name)


async def spend(backend: Backend, tenant_name: str, tokens: int) -> None:
    """Adds tokens to the tenant's count for this minute."""
    minute = int(time.time() // 60)
    writes = [Increment(str(minute), tokens), Renew(str(minute), (minute + 3) * 60_000)]
    await backend.apply(_partition(tenant_name), Transaction(writes))


async def seconds_to_wait(backend: Backend, tenant_name: str, per_minute: int) -> int:
    """How long until the tenant is within its allowance again, which is 0 if it is now.

    The minute before counts for as much of it as lies within the last 60 seconds.
    """
    minute, passed = divmod(time.time(), 60)
    rows = await backend.read([(_partition(tenant_name), str(int(minute) - back)) for back in (0, 1)])
    this, last = (row.number if row else 0 for row in rows)
    if this + last * (1 - passed / 60) < per_minute:
        return 0
    # When that sum falls to the allowance: in the next minute if this one alone is over it, else in this one.
    clear_at = 120 - 60 * per_minute / this if this >= per_minute else 60 - 60 * (per_minute - this) / last
    return max(math.ceil(clear_at - passed), 1)
