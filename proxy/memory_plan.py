"""How much memory a worker may use, and how that is divided."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MIB = 1024 * 1024
DEFAULT_MEMORY = 960 * _MIB
LEAST_MEMORY = 192 * _MIB
_PROGRAM = 128 * _MIB
"""The interpreter, the libraries and their buffers."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryPlan(NamedTuple):
    """The bytes for each use of a worker's memory, besides the program itself."""

    cache: int
    connections: int
    """Those on which no request is being served."""
    requests: int


def plan_memory(total: int, cache_size: int | None) -> MemoryPlan:
    usable = total - _PROGRAM
    cached = cache_size or usable // 4
    if cached > usable * 3 // 4:
        raise ValueError("--cache-size leaves too little memory for requests; lower it, or raise --max-memory")
    connections = usable // 16
    return MemoryPlan(cached, connections, usable - cached - connections)


@cache
def default_memory(workers: int) -> int:
    """`DEFAULT_MEMORY`, or a worker's part of nine tenths of the container's limit if that is less."""
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file says "max" where there is no limit.
            return max(min(int(Path(path).read_text()) * 9 // 10 // workers, DEFAULT_MEMORY), LEAST_MEMORY)
    return DEFAULT_MEMORY
