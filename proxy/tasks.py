"""Tasks that run beside the requests."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from proxy.observe.logs import log
from proxy.store.backend import StoreError


class TaskPool:
    """Holds the tasks that nobody awaits, logs their failures, and cancels them at shutdown."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def every(self, seconds: float, tick: Callable[[], Awaitable[None]]) -> None:
        """Runs `tick` now, and then again `seconds` after each run has ended."""

        async def repeat() -> None:
            while True:
                try:
                    await tick()
                except Exception:
                    log.exception("A recurring task failed")
                await asyncio.sleep(seconds)

        self.spawn(repeat())

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # The store logs its own outage once, so each task that meets it need not.
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, StoreError):
            log.error("A task failed", exc_info=error)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
