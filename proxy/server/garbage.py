"""Runs the cycle collector when memory has grown by more than the budget explains.

Python starts the collector by counts of objects, and a worker sets those high. One reference cycle, such as an
exception's traceback makes, can hold a whole prompt, so a few of them would pass `max_memory` long before it ran.
"""

import asyncio
import gc
import mmap
from collections.abc import Callable
from pathlib import Path

from proxy.settings import MIB

_UNEXPLAINED = 32 * MIB
_CHECK_SECONDS = 0.1
_STATM = Path("/proc/self/statm")


def _resident() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


def collect_when_needed(counted: Callable[[], int]) -> None:
    """Starts the checks, on Linux. `counted` gives the bytes that are reserved or cached."""
    if not _STATM.exists():
        return
    loop, at_start = asyncio.get_running_loop(), _resident()

    def unexplained() -> int:
        return max(_resident() - counted(), at_start)

    def check(usual: int) -> None:
        if (found := unexplained()) > usual + _UNEXPLAINED:
            gc.collect()
            usual = found = unexplained()  # What is left is the allocator's, which uses it again.
        loop.call_later(_CHECK_SECONDS, check, min(usual, found))

    check(at_start)
