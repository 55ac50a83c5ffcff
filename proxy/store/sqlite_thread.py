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
type Rescue = Callable[[sqlite3.Connection, Exception, Callable[[], Any]], Any]
"""Is given a failure and a way to try again. Returns the outcome, or raises."""

_NOT_THE_WORKS_FAULT = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_FSYNC)


class ConnectionThread:
    """Runs functions on one SQLite connection, in a thread of its own.

    All that are waiting run in one transaction, so that many writers share one sync to disk. A failure is reported only
    after the rollback, and work whose caller has stopped waiting is never begun.
    """

    def __init__(self, connect: Callable[[], sqlite3.Connection], begin: str, rescue: Rescue | None = None) -> None:
        self._rescue = rescue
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
                outcomes = self._transact(jobs)
                with suppress(RuntimeError):  # The loop has closed.
                    jobs[0][1].get_loop().call_soon_threadsafe(_settle, jobs, outcomes)
        if self._connection:
            self._connection.close()

    def _transact(self, jobs: list[Job]) -> list[Any]:
        try:
            return self._commit(jobs)
        except Exception as error:
            failure = error
        if self._connection is None or getattr(failure, "sqlite_errorcode", None) in _NOT_THE_WORKS_FAULT:
            return [failure] * len(jobs)
        if len(jobs) > 1:  # One write that does not fit must not take the others with it.
            return [self._transact([job])[0] for job in jobs]
        try:
            return [self._rescue(self._connection, failure, lambda: self._commit(jobs)[0]) if self._rescue else failure]
        except Exception as error:
            return [error]

    def _commit(self, jobs: list[Job]) -> list[Any]:
        connection = self._connection = self._connection or self._connect()
        with connection:
            connection.execute(self._begin)  # This may wait long for the lock.
            return [None if future.cancelled() else work(connection) for work, future in jobs]


def _settle(jobs: list[Job], outcomes: list[Any]) -> None:
    for (_, future), outcome in zip(jobs, outcomes, strict=True):
        if future.cancelled():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
