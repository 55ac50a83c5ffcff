"""Sends the commands that arise in one pass of the event loop as one pipeline.

Under load that is one write and one read for many turns, here and in Redis. With no load it adds no wait.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster

from proxy.deadline import Deadline

type Command = tuple[Any, ...]

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
)

COMMAND_TIMEOUT = 5.0
LARGEST_BATCH = 256
_CONNECTIONS = 32


async def execute(client: Redis | RedisCluster, commands: Sequence[Command]) -> list[Any]:
    """The answer to each command, or the error with which Redis refused it. A `Redis` runs all on one connection."""
    if len(commands) == 1:
        try:
            return [await client.execute_command(*commands[0])]
        except exceptions.ResponseError as refusal:
            return [refusal]
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    answers: list[Any] = await pipeline.execute(raise_on_error=False)
    return answers


class Batcher[Item]:
    """Gathers items into batches for `send`, which returns a result or an exception for each item."""

    def __init__(self, send: Callable[[list[Item]], Awaitable[list[Any]]], largest: int = LARGEST_BATCH) -> None:
        self._send = send
        self._largest = largest
        self._filling: dict[asyncio.Future[Any], Item] | None = None
        self._senders: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_CONNECTIONS)  # The client's own pool raises when it runs out.

    def submit(self, item: Item) -> "asyncio.Future[Any]":
        """Returns the item's result. An item whose caller gives up before its batch leaves is not sent."""
        loop = asyncio.get_running_loop()
        if self._filling is None or len(self._filling) == self._largest:
            self._filling = {}
            self._senders.add(sender := loop.create_task(self._send_batch(self._filling)))
            sender.add_done_callback(self._senders.discard)
        self._filling[result := loop.create_future()] = item
        return result

    async def _send_batch(self, batch: "dict[asyncio.Future[Any], Item]") -> None:
        try:
            with Deadline(COMMAND_TIMEOUT):
                async with self._slots:
                    self._stop_filling(batch)
                    batch = {result: item for result, item in batch.items() if not result.done()}
                    outcomes = await self._send([*batch.values()]) if batch else []
        except Exception as error:
            self._stop_filling(batch)
            outcomes = [error] * len(batch)
        for result, outcome in zip(batch, outcomes, strict=True):
            if result.done():
                continue
            if isinstance(outcome, Exception):
                result.set_exception(outcome)
            else:
                result.set_result(outcome)

    def _stop_filling(self, batch: object) -> None:
        if self._filling is batch:
            self._filling = None

    async def aclose(self) -> None:
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)
