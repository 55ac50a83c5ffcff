"""OpenAI's `x-ratelimit-*` headers."""

import math
import time
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

HEADER_NAMES = [
    f"x-ratelimit-{fact}-{unit}" for unit in ("requests", "tokens") for fact in ("limit", "remaining", "reset")
]


class Allowance(Struct, gc=False):
    """How one limit stands."""

    unit: Literal["requests", "tokens"]
    limit: int
    remaining: int
    """Below zero once it has been overshot."""
    resets_at: float
    """When all of it is free again, by `time.time`."""


def rate_limit_headers(allowances: Iterable[Allowance]) -> dict[str, str]:
    """For each unit, those of the allowance that has least left. Of several spent ones, that is the last to reset."""
    headers, now = {}, time.time()
    for each in sorted(allowances, key=lambda each: (-max(each.remaining, 0), each.resets_at)):
        headers[f"x-ratelimit-limit-{each.unit}"] = str(each.limit)
        headers[f"x-ratelimit-remaining-{each.unit}"] = str(max(each.remaining, 0))
        headers[f"x-ratelimit-reset-{each.unit}"] = duration(each.resets_at - now)
    return headers


def duration(seconds: float) -> str:
    """Whole seconds as Go writes them: `0s`, `6m0s`, `26h3m4s`."""
    minutes, seconds = divmod(max(math.ceil(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes}m{seconds}s" if hours else f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
