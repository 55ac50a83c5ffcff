"""How many of a tenant's turns each worker is running: one row for the tenant, changed by compare-and-set.

A worker writes its whole count and never a difference, so a write that is repeated or lost is mended by the next.
"""

from collections.abc import Sequence

from proxy.store.backend import Backend, Delete, Guard, Put, Renew, Transaction, now_ms
from proxy.wire.caller import tenant_digest

type TurnCounts = dict[str, int]
"""By the name of the worker. One that runs none is left out."""

_KEY = "turns"
_ROW_MILLISECONDS = 86_400_000


def _partition(tenant_name: str) -> str:
    return tenant_digest("quota", tenant_name)


def _state(counts: TurnCounts) -> str:
    return " ".join(f"{worker}:{count}" for worker, count in sorted(counts.items()))


def _counts(state: str) -> TurnCounts:
    return {worker: int(count) for worker, count in (entry.split(":") for entry in state.split())}


async def read(backend: Backend, tenant_names: Sequence[str]) -> list[TurnCounts]:
    rows = await backend.read([(_partition(name), _KEY) for name in tenant_names])
    return [_counts(row.state) if row else {} for row in rows]


async def replace(backend: Backend, tenant_name: str, old: TurnCounts, new: TurnCounts) -> bool:
    """Stores `new` if the store still has `old`, and returns whether it did."""
    writes = [Put(_KEY, _state(new)), Renew(_KEY, now_ms() + _ROW_MILLISECONDS)] if new else [Delete(_KEY)]
    transaction = Transaction(writes, [Guard(_KEY, _state(old) or None)], even_when_full=True)
    return await backend.apply(_partition(tenant_name), transaction)
