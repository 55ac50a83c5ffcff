"""Runs the commands that only read."""

from typing import Any

from redis.asyncio import Redis, RedisCluster

from proxy.store.redis_client import close_idle_connections
from proxy.store.redis_pipeline import LARGEST_BATCH, TRANSIENT, Batcher, Command, execute


class RedisReader(Batcher[Command]):
    """Sends reads in batches, with one retry rule for every kind of Redis client."""

    def __init__(self, client: Redis | RedisCluster) -> None:
        # In a Cluster a batch would wait for its slowest node, and fail with it.
        super().__init__(self._read, largest=1 if isinstance(client, RedisCluster) else LARGEST_BATCH)
        self._client = client

    async def _read(self, commands: list[Command]) -> list[Any]:
        answers = await self._attempt(commands)
        # The first failure may be no more than a connection that went stale while it was idle.
        if failed := [index for index, answer in enumerate(answers) if isinstance(answer, TRANSIENT)]:
            for index, answer in zip(failed, await self._attempt([commands[index] for index in failed]), strict=True):
                answers[index] = answer
        return answers

    async def _attempt(self, commands: list[Command]) -> list[Any]:
        try:
            return await execute(self._client, commands)
        except TRANSIENT as error:
            await close_idle_connections(self._client)
            return [error] * len(commands)
