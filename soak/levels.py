"""A replica's memory, tasks and sockets, from its /metrics and from Linux."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from soak.cluster import CACHE_BYTES, MAX_MEMORY, METRICS_KEY, MIB, Store
from soak.ledger import require
from soak.part import Part

_ALLOCATOR_SLACK = 12 * MIB
_STORE_POOL = 3 * 33
"""A replica keeps its connections: to each Redis server up to 32 and one for notices, and fewer to PostgreSQL."""
_SETTLE_SECONDS = 60
_METRICS = ("process_resident_memory_bytes", "rg_tasks", "rg_background_turns")


class Level(NamedTuple):
    memory: float
    tasks: float
    background_turns: float
    pooled: float
    sockets: float
    """Apart from those that are pooled."""

    def __str__(self) -> str:
        return (
            f"{self.memory / MIB:.0f} MiB, {self.tasks:.0f} tasks, {self.sockets} sockets + {self.pooled} to the store"
        )

    def is_back_to(self, rest: "Level") -> bool:
        is_idle = self.tasks <= rest.tasks and not self.background_turns
        return is_idle and self.sockets <= rest.sockets and self.pooled <= _STORE_POOL


async def level_of(replica: Part, store: Store) -> Level:
    headers = {"authorization": f"Bearer {METRICS_KEY}"}
    async with aiohttp.request("GET", f"{replica.url}/metrics", headers=headers) as reply:
        text = await reply.text()
    memory, tasks, turns = (sum(map(float, re.findall(rf"(?m)^{name}\b.* (\S+)$", text))) for name in _METRICS)
    return Level(memory, tasks, turns, *_sockets(replica.server.process.pid, store.ports))


def _sockets(pid: int, ports: list[int]) -> tuple[int, int]:
    """How many of a process's sockets lead to one of `ports`, and how many do not."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.update(re.findall(r"^socket:\[(\d+)", os.readlink(descriptor)))
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines())
    to_ports = held & {row[9] for row in rows if row[2].endswith(tuple(f":{port:04X}" for port in ports))}
    return len(to_ports), len(held - to_ports)


async def at_rest(replica: Part, store: Store) -> Level:
    """The highest of a few readings, since probes and renewals come and go."""
    readings = []
    for _ in range(6):
        await asyncio.sleep(0.5)
        readings.append(await level_of(replica, store))
    rest = Level(*map(max, zip(*readings, strict=True)))
    require(rest.memory and rest.tasks, "/metrics gives memory and tasks", replica.name, rest)
    return rest


async def settled(replica: Part, store: Store, rest: Level) -> Level:
    """Waits for idle connections to close and for the last work to end."""
    for _ in range(2 * _SETTLE_SECONDS):
        if (level := await level_of(replica, store)).is_back_to(rest):
            break
        await asyncio.sleep(0.5)
    return level


def check_peak(replica: Part) -> None:
    peak = replica.peak_memory()
    require(peak <= MAX_MEMORY, "a replica stays within --max-memory", replica.name, f"{peak / MIB:.0f} MiB")


def check_memory(replica: Part, level: Level, warm: Level) -> None:
    """An allocator keeps what a peak needed, so memory is held to its level under load and not to a fresh start."""
    holds = level.memory <= warm.memory + CACHE_BYTES + _ALLOCATOR_SLACK
    require(holds, "memory returns to its level", replica.name, str(warm), str(level))
