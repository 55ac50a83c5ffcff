"""This worker's queue of background turns."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import perf_counter

from proxy.observe import metrics
from proxy.observe.report import TurnReport
from proxy.settings import LiveSettings
from proxy.wire.errors import LimitExceeded


class BackgroundQueue:
    """Bounds the background turns that a worker holds, and lets `max_background` of them run at a time, in order."""

    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._places_taken = 0
        self._slots = asyncio.Semaphore(settings.current.max_background)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place for a turn, waiting or running, or raises a 429."""
        settings = self._settings.current
        if self._places_taken >= settings.max_background + settings.max_queued:
            raise LimitExceeded("max_queued", "The background queue is full.", retry_after=5)
        self._places_taken += 1
        try:
            yield
        finally:
            self._places_taken -= 1

    @asynccontextmanager
    async def slot(self, report: TurnReport) -> AsyncIterator[None]:
        """Waits until a turn may run, and notes the wait in its report."""
        waiting_since = perf_counter()
        with metrics.background_turns("queued").track_inprogress():
            await self._slots.acquire()
        try:
            with metrics.background_turns("running").track_inprogress():
                report.queued = perf_counter() - waiting_since
                yield
        finally:
            self._slots.release()
