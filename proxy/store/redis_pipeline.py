"""Sends the reads that arise in one pass of the event loop as one pipeline.

Under load that is one write and one read for many turns, here and in Redis. With no load it adds no wait.
"""

import asyncio
from contextlib import suppress
from typing import Any

from msgspec import Struct
from redis import exceptions
from redis.asyncio import Redis, RedisCluster

from proxy.deadline import Deadline

type Command = tuple[Any, ...]

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

COMMAND_TIMEOUT = 5.0
_CONNECTIONS = 32
LARGEST_BATCH = 256
TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
)


class _Pending(Struct):
    command: Command
    answer: "asyncio.Future[Any]"


class AutoPipeline:
    """Gathers reads into pipelines, and holds their one deadline and retry rule for every kind of Redis client."""

    def __init__(self, client: Redis | RedisCluster) -> None:
        self._client = client
        # In a Cluster a batch would wait for its slowest node, and fail with it.
        self._largest = 1 if isinstance(client, RedisCluster) else LARGEST_BATCH
        self._filling: list[_Pending] | None = None
        self._senders: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_CONNECTIONS)  # The client's own pool raises when it runs out.

    def send(self, command: Command) -> "asyncio.Future[Any]":
        """Returns the command's answer."""
        loop = asyncio.get_running_loop()
        if self._filling is None or len(self._filling) == self._largest:
            self._filling = []
            self._senders.add(sender := loop.create_task(self._send(self._filling)))
            sender.add_done_callback(self._senders.discard)
        self._filling.append(pending := _Pending(command, loop.create_future()))
        return pending.answer

    async def _send(self, batch: list[_Pending]) -> None:
        if self._filling is batch:
            self._filling = None
        try:
            with Deadline(COMMAND_TIMEOUT):
                async with self._slots:
                    # The first failure may be no more than a connection that went stale while it was idle.
                    if batch := await self._attempt(batch, last=False):
                        await self._attempt(batch, last=True)
        except Exception as error:
            for pending in batch:
                _resolve(pending, error)

    async def _execute(self, batch: list[_Pending]) -> list[Any]:
        """The answer to each command, or the error with which Redis refused it."""
        if len(batch) == 1:
            try:
                return [await self._client.execute_command(*batch[0].command)]
            except exceptions.ResponseError as refusal:
                return [refusal]
        pipeline = self._client.pipeline(transaction=False)
        for pending in batch:
            pipeline.execute_command(*pending.command)
        outcomes: list[Any] = await pipeline.execute(raise_on_error=False)
        return outcomes

    async def _attempt(self, batch: list[_Pending], *, last: bool) -> list[_Pending]:
        """Sends the batch once, and returns the commands to send again."""
        try:
            outcomes = await self._execute(batch)
        except TRANSIENT as error:
            outcomes = [error] * len(batch)
            await self._close_idle_connections()
        again = []
        for pending, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, TRANSIENT) and not last:
                again.append(pending)
            else:
                _resolve(pending, outcome)
        return again

    async def _close_idle_connections(self) -> None:
        """They go to the server that has just failed, and would hold their sockets until they were next used."""
        if isinstance(self._client, Redis):
            with suppress(*FAILURES):
                await self._client.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        for sender in self._senders:
            sender.cancel()


def _resolve(pending: _Pending, outcome: Any) -> None:
    if pending.answer.done():
        return
    if isinstance(outcome, Exception):
        pending.answer.set_exception(outcome)
    else:
        pending.answer.set_result(outcome)
