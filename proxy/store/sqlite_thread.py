"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

type Work = Callable[[sqlite3.Connection], Any]
type Job = tuple[Work, "asyncio.Future[Any]"]


class ConnectionThread:
    """Runs functions on one SQLite connection, in a thread of its own.

    All that are waiting run in one transaction, so that many writers share one sync to disk.
    """

    def __init__(self, connect: Callable[[], sqlite3.Connection], begin: str) -> None:
        self._connect = connect
        self._begin = begin
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._connection: sqlite3.Connection | None = None
        self._thread = threading.Thread(target=self._serve, name="sqlite", daemon=True)
        self._thread.start()

    async def run[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, future))
        return await future

    async def aclose(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def _serve(self) -> None:
        closing = False
        while not closing:
            waiting = [self._jobs.get(), *(self._jobs.get() for _ in range(self._jobs.qsize()))]
            closing = None in waiting
            if jobs := [job for job in waiting if job and not job[1].cancelled()]:
                outcomes = self._transact([work for work, _ in jobs])
                with suppress(RuntimeError):  # The loop has closed.
                    jobs[0][1].get_loop().call_soon_threadsafe(_settle, jobs, outcomes)
        if self._connection:
            self._connection.close()

    def _transact(self, works: list[Work]) -> list[Any]:
        try:
            connection = self._connection = self._connection or self._connect()
            with connection:
                connection.execute(self._begin)
                return [work(connection) for work in works]
        except Exception as error:
            if len(works) == 1 or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                return [error] * len(works)
        # One write that does not fit must not take the others with it.
        return [self._transact([work])[0] for work in works]


def _settle(jobs: list[Job], outcomes: list[Any]) -> None:
    for (_, future), outcome in zip(jobs, outcomes, strict=True):
        if future.cancelled():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
