"""Runs the scripts that write, so that one that succeeds is on every replica, and one that fails never lands later.

The writes that arise together go out as one batch, followed on the same connection by INFO replication and, if there
are replicas, WAIT. Each carries a deadline in the server's own time, after which the script does nothing.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection

from proxy.deadline import Deadline
from proxy.store.redis_client import Route, borrow, has_sentinel, is_still_primary, refresh_route, route_of, routes
from proxy.store.redis_pipeline import COMMAND_TIMEOUT, FAILURES, LARGEST_BATCH, TRANSIENT, Command
from proxy.store.redis_replicas import Replicas
from proxy.store.redis_scripts import APPLY, Argument, Script

_RETRY_SECONDS = 2.0
"""How long a write waits for a Redis that cannot be reached. All are idempotent but the count for a quota."""
_CONNECTIONS = 16
_RETRY_PAUSE = 0.1
_CLOCK_MARGIN = 0.5
"""A write's deadline is this long before it is given up on, which allows for the two clocks drifting apart."""
_WAIT_MILLISECONDS = 1500
_LOOK_SECONDS = 1
_OUT_OF_TIME = -1
_NO_WRITES = b"[[],[],false]"
_INFO = ("INFO", "replication")


class WriteFailed(Exception):
    """A write that was not acknowledged. If it is `in_doubt`, it may have been made all the same."""

    def __init__(self, cause: Exception, *, in_doubt: bool) -> None:
        self.cause = cause
        self.in_doubt = in_doubt


class _OutOfTime(exceptions.RedisError):
    """The script found the server's clock outside the write's time: it was held up, or that clock has stepped."""


class _Unreplicated(exceptions.RedisError):
    """The script ran, but not every replica has what it wrote."""


@dataclass(slots=True)
class _Server:
    replicas: Replicas
    clock_offset: float | None = None
    """Its clock, less our monotonic one. Delays make it too small, which only brings a deadline forward."""


@dataclass(slots=True)
class _Write:
    script: Script
    key: str
    arguments: Sequence[Argument]
    deadline: float
    cached: bool = True
    unanswered: int = 0
    """How many copies were sent and never answered."""
    applied: bool = False
    """The script's latest answer."""
    ran_on: bytes | None = None
    """The replication id of the server that gave that answer."""
    was_made: bool = False
    """Whether any server has applied it."""


type _Batch = list[tuple[_Write, asyncio.Future[Exception | None]]]


class _Lane:
    """The writes that wait for a connection to one server."""

    def __init__(self) -> None:
        self.filling: _Batch | None = None
        self.slots = asyncio.Semaphore(_CONNECTIONS)


class RedisWriter:
    """The one path by which a worker writes to Redis."""

    def __init__(self, client: Redis | RedisCluster) -> None:
        self._client = client
        self._servers: dict[tuple[str, int], _Server] = {}
        self._lanes: dict[str, _Lane] = {}
        self._senders: set[asyncio.Task[None]] = set()

    async def run(self, script: Script, key: str, *arguments: Argument) -> bool:
        """Returns the script's answer once every replica has its writes. Raises WriteFailed."""
        started = monotonic()
        write = _Write(script, key, arguments, started + COMMAND_TIMEOUT - _CLOCK_MARGIN)
        failure: Exception | None = None
        try:
            with Deadline(COMMAND_TIMEOUT):
                pause = 0.0  # The first failure may be no more than a connection that went stale while it was idle.
                while failure := await self._attempt(write):
                    # While a copy may still be on its way, it is too early to say that the write has failed.
                    if not (write.unanswered or _is_worth_retrying(failure, write, monotonic() - started)):
                        break
                    await asyncio.sleep(pause)
                    pause = _RETRY_PAUSE
                    if not isinstance(failure, _Unreplicated):
                        await refresh_route(self._client, key)
                else:
                    return write.applied
        except TimeoutError as error:
            failure = failure or error
        raise WriteFailed(failure, in_doubt=write.was_made or write.unanswered > 0)

    async def _attempt(self, write: _Write) -> Exception | None:
        """Sends the write with the next batch. Returns what kept it from being acknowledged, if anything did."""
        try:
            route = await route_of(self._client, write.key)
        except FAILURES as error:
            return error
        loop, name = asyncio.get_running_loop(), route.name if route else ""
        lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane())
        if lane.filling is None or len(lane.filling) == LARGEST_BATCH:
            lane.filling = []
            self._senders.add(sender := loop.create_task(self._send(route, lane, lane.filling)))
            sender.add_done_callback(self._senders.discard)
        outcome: asyncio.Future[Exception | None] = loop.create_future()
        lane.filling.append((write, outcome))
        return await outcome

    async def _send(self, route: Route, lane: _Lane, batch: _Batch) -> None:
        async with lane.slots:
            if lane.filling is batch:
                lane.filling = None
            try:
                with Deadline(COMMAND_TIMEOUT):
                    async with borrow(self._client, route) as connection:
                        await self._exchange(connection, batch)
            except Exception as error:
                for _, outcome in batch:
                    _settle(outcome, error)

    async def _exchange(self, connection: AbstractConnection, batch: _Batch) -> None:
        server = self._server_of(connection)
        if server.clock_offset is None:
            await self._look(connection)
        replicas, offset = server.replicas, server.clock_offset or 0
        if not (batch := [(write, outcome) for write, outcome in batch if not outcome.done()]):
            return
        history, wanted = replicas.history, len(replicas.online)
        # The earliest time is a check on the clock: one that has stepped back would put the deadline off.
        earliest = int((monotonic() + offset - _CLOCK_MARGIN / 2) * 1000)
        commands: list[Command] = []
        for write, _ in batch:
            frame = (earliest, int((write.deadline + offset) * 1000), int(wanted > 0))
            # What this server has run already only waits for the replicas again.
            script, arguments = (APPLY, (_NO_WRITES,)) if write.ran_on == history else (write.script, write.arguments)
            commands.append(script.command(write.key, *arguments, *frame, cached=write.cached))
        packed = connection.pack_commands([*commands, _INFO, *[("WAIT", wanted, _WAIT_MILLISECONDS)] * (wanted > 0)])
        for write, _ in batch:
            write.unanswered += 1
        await connection.send_packed_command(packed)

        answered: _Batch = []
        ran: list[_Write] = []
        for write, outcome in batch:
            answer = await _read(connection)
            write.unanswered -= 1
            if answer == _OUT_OF_TIME:
                server.clock_offset, answer = None, _OutOfTime("it did not run in time")
            if isinstance(answer, Exception):
                write.cached &= not isinstance(answer, exceptions.NoScriptError)
                _settle(outcome, answer)
                continue
            if write.ran_on != history:
                write.applied, write.ran_on = bool(answer), history
                write.was_made |= write.applied
                ran.append(write)
            answered.append((write, outcome))
        await self._observe(connection, await _read(connection))
        # It may not be the server that we took it for: it has restarted, or the connection was opened anew.
        replicas = self._server_of(connection).replicas
        for write in ran:
            write.ran_on = replicas.history
        acknowledged = await _read(connection) if wanted else 0
        if isinstance(acknowledged, Exception):
            raise acknowledged
        for write, outcome in answered:
            safe = write.ran_on == replicas.history and replicas.all_have(acknowledged)
            _settle(outcome, None if safe else _Unreplicated("a replica does not have the write"))

    def _server_of(self, connection: Any) -> _Server:
        if (address := _address(connection)) not in self._servers:
            replicas = Replicas(has_sentinel=has_sentinel(self._client), takes_over=bool(self._servers))
            self._servers[address] = _Server(replicas)
        return self._servers[address]

    async def _look(self, connection: AbstractConnection) -> None:
        """Reads a server's clock and its replicas."""
        await connection.send_packed_command(connection.pack_commands([("TIME",), _INFO]))
        clock: Any = await connection.read_response()
        offset = int(clock[0]) + int(clock[1]) / 1e6 - monotonic()
        await self._observe(connection, await _read(connection))
        self._server_of(connection).clock_offset = offset

    async def _observe(self, connection: AbstractConnection, info: bytes | Exception) -> None:
        replicas, now = self._server_of(connection).replicas, monotonic()
        replicas.observe(info if isinstance(info, bytes) else b"", now)  # Some hosted servers refuse INFO.
        if replicas.any_overdue(now):
            replicas.give_up(now, still_primary=await is_still_primary(self._client, _address(connection)))

    async def keep_looking(self) -> None:
        """Keeps each primary's clock and replicas known while nothing is written to it."""

        async def look(route: Route) -> None:
            with suppress(*FAILURES), Deadline(COMMAND_TIMEOUT):
                async with borrow(self._client, route) as connection:
                    await self._look(connection)

        while True:
            await asyncio.gather(*map(look, routes(self._client)))
            await asyncio.sleep(_LOOK_SECONDS)

    async def aclose(self) -> None:
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)


def _is_worth_retrying(failure: Exception, write: _Write, seconds: float) -> bool:
    if isinstance(failure, _OutOfTime | exceptions.NoScriptError):
        return monotonic() < write.deadline
    if isinstance(failure, (_Unreplicated, exceptions.AskError, exceptions.TimeoutError, *TRANSIENT)):
        return write.ran_on is not None or seconds < _RETRY_SECONDS
    return False


def _address(connection: Any) -> tuple[str, int]:
    return getattr(connection, "host", ""), getattr(connection, "port", 0)


async def _read(connection: AbstractConnection) -> Any:
    """The next answer, or the error with which Redis refused the command."""
    try:
        return await connection.read_response()
    except exceptions.ResponseError as refusal:
        return refusal


def _settle(outcome: "asyncio.Future[Exception | None]", failure: Exception | None) -> None:
    if not outcome.done():
        outcome.set_result(failure)
