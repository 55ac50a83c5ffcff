"""Connections to PostgreSQL: opening one, setting up the schema, and a small pool for reads."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Any

import asyncpg
from asyncpg import Connection, PostgresError

from proxy.deadline import Deadline
from proxy.store.postgres_url import PostgresUrl

SCHEMA_VERSION = 1
OLDEST_SERVER = 14
TRY_SECONDS, LAST_TRY_SECONDS = 4.0, 1.0
"""A call has a last, short try when its time is up. The time may have passed only because this process was held up."""
READERS = 4

# Every query has one right plan, by an index, which must not depend on how small the tables once were.
_SESSION = f"""
    SET default_transaction_isolation = 'read committed'; SET lock_timeout = '{TRY_SECONDS}s';
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
"""


class Unsupported(Exception):
    """The server or its schema is of a version that this release cannot use."""


FAILURES = (
    PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.TargetServerAttributeNotMatched,
    OSError,
    ValueError,
    Unsupported,
)
_TRANSIENT_STATES = ("08", "25006", "40", "53300", "55P03", "57")
"""A lost connection, a former primary, a rollback, too many connections, a lock's timeout, and a shutdown."""


def is_transient(error: Exception) -> bool:
    """Whether the same call may succeed on a new connection."""
    if isinstance(error, PostgresError):
        return str(error.sqlstate).startswith(_TRANSIENT_STATES)
    return not isinstance(error, ValueError | Unsupported)


def cause_of(error: Exception) -> str:
    """What can be logged of an error. A server's details, and the driver's words on an argument, quote stored data."""
    if isinstance(error, PostgresError):
        return str(error.message or type(error).__name__)
    return str(error) or type(error).__name__


async def connect(url: PostgresUrl, *, statement_seconds: float = TRY_SECONDS) -> Connection:
    """Opens a connection to a database that has the schema, which is created if need be."""
    try:
        connection = await asyncpg.connect(**url.arguments())
    except BaseException:
        url.rotate_hosts()
        raise
    try:
        if (major := connection.get_server_version().major) < OLDEST_SERVER:
            raise Unsupported(f"this is PostgreSQL {major}, and the gateway needs {OLDEST_SERVER} or later")
        await connection.execute(f"{_SESSION} SET statement_timeout = '{statement_seconds}s'")
        if await _schema_version(connection) > SCHEMA_VERSION:
            raise Unsupported("a newer release of the gateway wrote this database")
    except BaseException:
        connection.terminate()
        raise
    return connection


async def _schema_version(connection: Connection) -> int:
    if await connection.fetchval("SELECT to_regclass('rg_schema')") is None:
        # These say that another replica was quicker.
        with suppress(asyncpg.DuplicateTableError, asyncpg.DuplicateObjectError, asyncpg.UniqueViolationError):
            await connection.execute((files(__package__) / "postgres_schema.sql").read_text())
    return int(await connection.fetchval("SELECT max(version) FROM rg_schema") or 0)


class Pool:
    """Runs queries that are safe to repeat, on a few connections that are opened when they are needed."""

    def __init__(self, url: PostgresUrl) -> None:
        self._url = url
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(READERS)
        self._running: set[asyncio.Task[Any]] = set()

    async def fetch(self, query: str, *arguments: object) -> list[Any]:
        # A caller that gives up leaves its query to end, since cancelling that would cost the connection.
        self._running.add(task := asyncio.create_task(self._fetch(query, arguments)))
        task.add_done_callback(self._running.discard)
        if isinstance(outcome := await asyncio.shield(task), Exception):
            raise outcome
        return outcome

    async def _fetch(self, query: str, arguments: tuple[object, ...]) -> list[Any] | Exception:
        for seconds in (TRY_SECONDS, LAST_TRY_SECONDS):
            try:
                with Deadline(seconds):
                    async with self._slots, self._connection() as connection:
                        return list(await connection.fetch(query, *arguments))
            except FAILURES as error:
                failure = error
            if not is_transient(failure):
                break
            self._drop_idle()  # They lead to the same server.
        return failure

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        connection = self._idle.pop() if self._idle else await connect(self._url)
        try:
            yield connection
        except BaseException:
            connection.terminate()
            raise
        self._idle.append(connection)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._drop_idle()
