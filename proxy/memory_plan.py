"""How much memory a worker may use, and how that is divided."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MIB = 1024 * 1024
DEFAULT_MEMORY = 1000 * _MIB
LEAST_MEMORY = 232 * _MIB
_PROGRAM = 168 * _MIB
"""The interpreter with every library loaded, and what the allocator wastes."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryPlan(NamedTuple):
    """The bytes for each use of a worker's memory, besides the program itself."""

    cache: int
    connections: int
    """Those on which no request is being served."""
    requests: int


def plan_memory(max_memory: int | None, cache_size: int | None, workers: int) -> MemoryPlan:
    """Divides a worker's memory. With no `max_memory`, a larger cache than usual raises the bound to hold it."""
    usable = (max_memory or _default_memory(workers)) - _PROGRAM
    usual_cache, connections = usable // 5, usable // 20
    cached = cache_size or usual_cache
    requests = usable - connections - (cached if max_memory else min(cached, usual_cache))
    if requests < usable // 5:
        raise ValueError("--cache-size leaves too little memory for requests; lower it, or raise --max-memory")
    return MemoryPlan(cached, connections, requests)


@cache
def _default_memory(workers: int) -> int:
    """`DEFAULT_MEMORY`, or a worker's part of nine tenths of the container's limit if that is less."""
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file says "max" where there is no limit.
            return max(min(int(Path(path).read_text()) * 9 // 10 // workers, DEFAULT_MEMORY), LEAST_MEMORY)
    return DEFAULT_MEMORY
