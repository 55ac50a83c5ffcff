"""Runs the scripts that write, so that one that succeeds is on every replica, and one that fails never lands later.

The writes that arise together for one primary go out as one pipeline. It ends with WAIT, if there are replicas, and
INFO replication, which tells what server answered and what replicas it has. Each write carries a deadline in the
server's own time, after which the script does nothing.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from redis import exceptions
from redis.asyncio import Redis

from proxy.deadline import Deadline
from proxy.store.redis_client import Deployment, close_idle_connections, was_never_sent
from proxy.store.redis_pipeline import COMMAND_TIMEOUT, FAILURES, TRANSIENT, Batcher, Command, execute
from proxy.store.redis_replicas import INFO_REPLICATION, Replicas
from proxy.store.redis_scripts import APPLY, Argument, Script

_RETRY_SECONDS = 2.0
"""How long a write waits for a Redis that cannot be reached. Every write is safe to send again."""
_RETRY_PAUSE = 0.1
_CLOCK_MARGIN = 0.5
"""A write's deadline is this long before it is given up on, which allows for the two clocks drifting apart."""
_WAIT_MILLISECONDS = 1500
_LOOK_SECONDS = 0.5
_OUT_OF_TIME = -1
_NO_WRITES = b"[[],[],false]"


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
class _Write:
    script: Script
    key: str
    arguments: Sequence[Argument]
    started: float
    cached: bool = True
    unanswered: int = 0
    """How many copies were sent and never answered."""
    applied: bool = False
    """The script's latest answer."""
    ran_on: bytes | None = None
    """The replication id of the server that gave that answer."""
    was_made: bool = False
    """Whether any server has applied it."""

    @property
    def deadline(self) -> float:
        return self.started + COMMAND_TIMEOUT - _CLOCK_MARGIN


class RedisWriter:
    """The one path by which a worker writes to Redis."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._primaries: dict[Redis, _Primary] = {}

    async def run(self, script: Script, key: str, *arguments: Argument) -> bool:
        """Returns the script's answer once every replica has its writes. Raises WriteFailed."""
        write = _Write(script, key, arguments, monotonic())
        try:
            await self._submit(write)  # Its batch has a timeout, so only a write that is tried again needs its own.
        except FAILURES as failure:
            await self._retry(write, failure)
        return write.applied

    def waits(self, key: str) -> bool:
        """Whether a write to `key` may have replicas to wait for."""
        with suppress(*FAILURES):
            return self._primary(self._deployment.primary_of(key)).may_have_replicas
        return True

    def _submit(self, write: _Write) -> "asyncio.Future[None]":
        return self._primary(self._deployment.primary_of(write.key)).batcher.submit(write)

    async def _retry(self, write: _Write, failure: Exception) -> None:
        pause = 0.0  # The first failure may be no more than a connection that went stale while it was idle.
        with suppress(TimeoutError), Deadline(write.started + COMMAND_TIMEOUT - monotonic()):
            # While a copy may still be on its way, it is too early to say that the write has failed.
            while write.unanswered or _is_worth_retrying(failure, write):
                await asyncio.sleep(pause)
                pause = _RETRY_PAUSE
                try:
                    if not isinstance(failure, _Unreplicated):
                        await self._deployment.find_primary_of(write.key)
                    return await self._submit(write)
                except FAILURES as error:
                    failure = error
        raise WriteFailed(failure, in_doubt=write.was_made or write.unanswered > 0)

    def _primary(self, client: Redis) -> "_Primary":
        if client not in self._primaries:
            self._primaries[client] = _Primary(client, self._deployment)
        return self._primaries[client]

    async def keep_looking(self) -> None:
        """Keeps each primary's clock and replicas known while nothing is written to it."""

        async def look(client: Redis) -> None:
            with suppress(*FAILURES), Deadline(COMMAND_TIMEOUT):
                await self._primary(client).look()

        while True:
            await asyncio.gather(*map(look, current := self._deployment.primaries()))
            for former in self._primaries.keys() - current:
                await close_idle_connections(former)
            await asyncio.sleep(_LOOK_SECONDS)

    async def aclose(self) -> None:
        await asyncio.gather(*(primary.batcher.aclose() for primary in self._primaries.values()))


def _is_worth_retrying(failure: Exception, write: _Write) -> bool:
    if isinstance(failure, _OutOfTime | exceptions.NoScriptError):
        return monotonic() < write.deadline
    if isinstance(failure, (_Unreplicated, exceptions.AskError, exceptions.TimeoutError, *TRANSIENT)):
        return write.ran_on is not None or monotonic() < write.started + _RETRY_SECONDS
    return False


class _Primary:
    """Sends batches of writes through one client. The server behind it may change, which its replication id shows."""

    def __init__(self, client: Redis, deployment: Deployment) -> None:
        self.batcher = Batcher(self._send)
        self._client = client
        self._deployment = deployment
        self._replicas = Replicas(has_sentinel=deployment.has_sentinel)
        self._looked_at: bytes | None = None
        """The replication id at the last look."""
        self._clock_offset: float | None = None
        """Its clock, less our monotonic one. Delays make it too small, which only brings a deadline forward."""

    @property
    def may_have_replicas(self) -> bool:
        return self._replicas.history is None or not self._replicas.all_have(0)

    async def look(self) -> float:
        """Reads the server's clock and its replicas. Returns the clock's offset."""
        clock, info = await execute(self._client, [("TIME",), INFO_REPLICATION])
        if isinstance(clock, Exception):
            raise clock
        self._clock_offset = offset = float(clock[0] + clock[1] / 1e6 - monotonic())
        before, self._looked_at = self._looked_at, self._observe(info)
        if before not in (None, self._looked_at):  # Idle connections may still lead to the server before.
            await close_idle_connections(self._client)
        await self._give_up_on_overdue_replicas()
        return offset

    async def _send(self, writes: list[_Write]) -> list[Exception | None]:
        """Returns, for each write, what kept it from being acknowledged, if anything did."""
        offset = await self.look() if self._clock_offset is None else self._clock_offset
        expected = self._replicas.history
        answers, acknowledged, info = await self._exchange(writes, offset)
        history = self._observe(info)
        for write, answer in zip(writes, answers, strict=True):
            if answer == _OUT_OF_TIME:
                self._clock_offset = None
            elif isinstance(answer, exceptions.NoScriptError):
                write.cached = False
            elif not isinstance(answer, Exception) and write.ran_on != expected:
                write.applied, write.ran_on = bool(answer), history
                write.was_made |= write.applied
        if isinstance(acknowledged, Exception):
            raise acknowledged
        await self._give_up_on_overdue_replicas()
        replicated = self._replicas.history == history and self._replicas.all_have(acknowledged)
        return [
            _failure(answer, is_replicated=replicated and write.ran_on == history)
            for write, answer in zip(writes, answers, strict=True)
        ]

    async def _exchange(self, writes: list[_Write], offset: float) -> tuple[list[Any], Any, Any]:
        """One round trip. Returns the answers to the writes, to WAIT and to INFO replication."""
        history, wanted = self._replicas.history, len(self._replicas.online)
        # The script of a lone write runs INFO itself, since a pipeline costs far more than one command.
        ending = b"wait" if wanted else b"info" if len(writes) == 1 else b""
        # The earliest time is a check on the clock: one that has stepped back would put the deadline off.
        earliest = (monotonic() + offset - _CLOCK_MARGIN / 2) * 1000
        commands: list[Command] = []
        for write in writes:
            # What this server has run already only waits for the replicas again.
            script, arguments = (APPLY, (_NO_WRITES,)) if write.ran_on == history else (write.script, write.arguments)
            frame = b"%d %d %b" % (earliest, (write.deadline + offset) * 1000, ending)
            commands.append(script.command(write.key, *arguments, frame, cached=write.cached))
        if wanted:
            commands.append(("WAIT", wanted, _WAIT_MILLISECONDS))
        if ending != b"info":
            commands.append(INFO_REPLICATION)
        answers = await self._execute(commands, [write for write in writes if write.ran_on != history])
        if ending == b"info":
            answers = answers[0] if isinstance(answers[0], list) else [answers[0], None]
        return answers[: len(writes)], answers[-2] if wanted else 0, answers[-1]

    async def _execute(self, commands: list[Command], writes: list[_Write]) -> list[Any]:
        """Runs commands that carry `writes`, which count as unanswered unless it is certain what became of them."""
        for write in writes:
            write.unanswered += 1
        certain = False
        try:
            answers = await execute(self._client, commands)
            certain = True
            return answers
        except FAILURES as error:
            certain = was_never_sent(error)
            raise
        finally:
            for write in writes if certain else ():
                write.unanswered -= 1

    def _observe(self, info: bytes | Exception | None) -> bytes | None:
        """Takes in an answer to INFO replication, if there is one. Returns the server's replication id."""
        if info is not None:
            self._replicas.observe(info if isinstance(info, bytes) else b"", monotonic())  # Some hosts refuse INFO.
        return self._replicas.history

    async def _give_up_on_overdue_replicas(self) -> None:
        if self._replicas.any_overdue(now := monotonic()):
            self._replicas.give_up(now, still_primary=await self._deployment.is_still_primary(self._replicas.history))


def _failure(answer: int | Exception, *, is_replicated: bool) -> Exception | None:
    if isinstance(answer, Exception):
        return answer
    if answer == _OUT_OF_TIME:
        return _OutOfTime("it did not run in time")
    return None if is_replicated else _Unreplicated("a replica does not have the write")
