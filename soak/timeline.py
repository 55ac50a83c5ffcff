"""When each fault lasted, for the promises that only some faults excuse."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

PAUSE = "pause of both replicas"
REPLICA_LOST = {"replica kill", "replica stall", PAUSE}
AFTERMATH = 10
"""Seconds for which a fault that is over may still fail a request, as while an engine stays ejected."""


class Timeline:
    def __init__(self) -> None:
        self._ends: dict[object, tuple[str, float]] = {}

    @contextmanager
    def during(self, kind: str) -> Iterator[None]:
        self._ends[fault := object()] = kind, math.inf
        try:
            yield
        finally:
            self._ends[fault] = kind, time.monotonic()

    def since(self, moment: float) -> set[str]:
        """The kinds of fault that there have been between then and now."""
        return {kind for kind, end in self._ends.values() if end >= moment}
