"""A seeded plan of kills, stalls and failovers, spread over the run by its count of turns."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from random import Random

from soak.cluster import Cluster, Store
from soak.ledger import Ledger, Violation
from soak.part import Part
from soak.timeline import PAUSE

SURVIVOR_KILLED_UNTIL = 0.25
_LONG_ROUND_EVERY = 6
_TOGETHER_SHARE = 0.15
_CALM_AFTER_PAUSE = 4
# For each kind, the seconds of a long one and the most of a short one. A run of few faults gets the first kinds.
# A store call gives up after 5 s and an engine call too. A replica counts as lost after 10 s, and a primary after 2 s.
_KINDS = {
    "replica kill": (14, 0.5),
    "Redis failover": (0, 0),
    "PostgreSQL connection loss": (0, 0),
    "PostgreSQL stall": (7, 1.5),
    "Redis primary stall": (7, 1.5),
    PAUSE: (12, 1.5),
    "Redis primary kill": (6, 4),
    "PostgreSQL kill": (6, 4),
    "engine stall": (6, 1.5),
    "replica stall": (15, 1.5),
    "engine kill": (6, 0.5),
    "Redis primary hang": (7, 1.5),
    "PostgreSQL restart": (6, 0.5),
    "Redis replica kill": (6, 0.5),
    "Redis replica stall": (7, 1.5),
}

type Parts = list[Part | Store]


@dataclass(frozen=True)
class Fault:
    kind: str
    due: float
    """As a share of the run."""
    seconds: float
    is_long: bool
    parts: Parts
    """Those that it waits for, and that suffer nothing else meanwhile."""
    strike: Callable[[float], Awaitable[None]]


def plan(cluster: Cluster, total: int, rng: Random) -> list[Fault]:
    """In rounds that each hold every kind once. The first round is one of the long ones, so a short run has them."""

    possible = [kind for kind in _KINDS if kind in cluster.store.faults or not kind.startswith(("Redis", "PostgreSQL"))]

    def kinds() -> Iterator[tuple[str, bool]]:
        for number, start in enumerate(range(0, total, len(possible))):
            chosen = possible[: total - start]
            yield from ((kind, number % _LONG_ROUND_EVERY == 0) for kind in rng.sample(chosen, len(chosen)))

    faults: list[Fault] = []
    for position, (kind, is_long) in enumerate(kinds(), 1):
        due = faults[-1].due if faults and rng.random() < _TOGETHER_SHARE else position / (total + 1)
        long, short = _KINDS[kind]
        seconds = long if is_long else short * rng.uniform(0.05, 1)
        faults.append(Fault(kind, due, seconds, is_long and long > 0, *_aim(cluster, kind, due, rng)))
    return faults


def _aim(cluster: Cluster, kind: str, due: float, rng: Random) -> tuple[Parts, Callable[[float], Awaitable[None]]]:
    async def pause(seconds: float) -> None:
        await asyncio.gather(*(replica.stall(seconds) for replica in cluster.replicas))
        await asyncio.sleep(min(seconds, _CALM_AFTER_PAUSE))

    if kind == PAUSE:  # It comes alone, so that no other fault can excuse what it breaks.
        return [*cluster.replicas, *cluster.engines, cluster.store], pause
    if kind in cluster.store.faults:
        return [cluster.store], cluster.store.faults[kind]
    spared = cluster.survivor if kind == "replica kill" and due > SURVIVOR_KILLED_UNTIL else None
    parts = cluster.replicas if kind.startswith("replica") else cluster.engines
    part = rng.choice([part for part in parts if part is not spared])
    return [part], part.kill if kind.endswith("kill") else part.stall


async def inflict(
    faults: list[Fault], ledger: Ledger, progress: Callable[[], float], announce: Callable[[Fault], None]
) -> None:
    """Faults of different parts overlap. Returns once every part runs again."""

    async def suffer(fault: Fault) -> None:
        with ledger.timeline.during(fault.kind):
            try:
                await fault.strike(fault.seconds)
            except Violation as violation:
                ledger.record(violation)
        for part in fault.parts:
            part.well = True

    async with asyncio.TaskGroup() as group:
        for fault in faults:
            while progress() < fault.due or not all(part.well for part in fault.parts):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            for part in fault.parts:
                part.well = False
            announce(fault)
            group.create_task(suffer(fault))
