"""The backend for deployments. A partition's keys share a hash tag, so one script reaches them in a Cluster too."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from msgspec.structs import replace
from redis import exceptions
from redis.asyncio import Redis, RedisCluster

from proxy.observe import metrics
from proxy.store.backend import Ancestry, Append, Increment, Put, Row, StoreError, StoreUsage, Transaction
from proxy.store.redis_client import connect, disconnect, follow_primary
from proxy.store.redis_pipeline import COMMAND_TIMEOUT, FAILURES, AutoPipeline
from proxy.wire.codec import encode

_RETRY_SECONDS = 2.0
"""How long a write is sent again during a restart or a failover. All are idempotent but the count for a quota."""
_FIELDS = ("s", "d", "p", "u", "n")
_WITH_DATA = (Put, Increment, Append)
_LEASES = "rg:{leases}"
_PUBSUB_CHANNEL = "rg:notices"


class _Script:
    def __init__(self, name: str) -> None:
        self.source = (files(__package__) / "lua" / f"{name}.lua").read_bytes()
        self.digest = sha1(self.source, usedforsecurity=False).hexdigest()


_APPLY, _WALK, _LEASE = _Script("apply"), _Script("walk"), _Script("lease")


class RedisBackend:
    """A `Backend` on one Redis server, on Sentinel or on a Cluster. A row is a hash, and a log is a stream."""

    def __init__(self, url: str) -> None:
        self.client: Redis | RedisCluster = connect(url)
        self._pipeline = AutoPipeline(self.client)
        self._follower: asyncio.Task[None] | None = None

    async def _call(self, operation: str, answer: Awaitable[Any]) -> Any:
        self._follower = self._follower or asyncio.create_task(follow_primary(self.client))
        started = time.perf_counter()
        try:
            return await answer
        except FAILURES as error:
            metrics.store_errors.inc()
            full = isinstance(error, exceptions.OutOfMemoryError) or "maxmemory" in str(error)
            raise StoreError(error, full=full) from error
        finally:
            metrics.store_latency(operation).observe(time.perf_counter() - started)

    async def _evaluate(self, script: _Script, key: str, *arguments: str | bytes | int, retry_for: float = 0) -> Any:
        # With two keys that do not exist, a Cluster that is moving the slot says "try again". With one, it would run
        # the script on a node that has only some of the partition.
        operands = (b"2", key, key + "-", *arguments)
        try:
            return await self._pipeline.send(("EVALSHA", script.digest, *operands), retry_for)
        except exceptions.NoScriptError:
            return await self._pipeline.send(("EVAL", script.source, *operands), retry_for)

    async def read(self, keys: Sequence[tuple[str, str]]) -> list[Row | None]:
        answers = [self._pipeline.send(("HMGET", _prefix(partition) + key, *_FIELDS)) for partition, key in keys]
        return [None if row[0] is None else _row(*row) for row in await self._call("read", asyncio.gather(*answers))]

    async def sizes(self, keys: Sequence[tuple[str, str]]) -> list[int]:
        answers = [self._pipeline.send(("HSTRLEN", _prefix(partition) + key, "d")) for partition, key in keys]
        return list(await self._call("read", asyncio.gather(*answers)))

    async def walk(
        self,
        partition: str,
        start: str,
        stops: Sequence[str],
        *,
        max_bytes: int = 0,
        max_row: int = 0,
        checkpoint: str = "",
    ) -> Ancestry:
        walking = self._evaluate(_WALK, _prefix(partition), start, " ".join(stops), max_bytes, checkpoint, max_row)
        found = await self._call("walk", walking)
        rows = [(found[index].decode(), _row(*found[index + 1 : index + 5])) for index in range(3, len(found), 5)]
        return Ancestry(found[0].decode(), rows, found[1].decode(), found[2].decode())

    async def apply(self, partition: str, transaction: Transaction) -> bool:
        writes: list[Any] = list(transaction.writes)
        blobs = []
        for index, write in enumerate(writes):
            if isinstance(write, _WITH_DATA):  # Binary data cannot go into JSON, so it goes as an argument of its own.
                blobs.append(write.data)
                writes[index] = replace(write, data=len(blobs) + 1)
        script_input = encode([transaction.guards, writes, transaction.even_when_full])
        applied = self._evaluate(_APPLY, _prefix(partition), script_input, *blobs, retry_for=_RETRY_SECONDS)
        return bool(await self._call("apply", applied))

    async def read_log(self, partition: str, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        command = ("XRANGE", _prefix(partition) + key, f"{after + 1}-0", "+", "COUNT", limit)
        entries = await self._call("read_log", self._pipeline.send(command))
        return [(int(entry_id[:-2]), fields[b"d"]) for entry_id, fields in entries]

    async def subscribe(self) -> AsyncIterator[str | None]:
        try:
            if isinstance(self.client, RedisCluster):
                await self.client.initialize()
            async with self.client.pubsub() as subscription:
                await subscription.subscribe(_PUBSUB_CHANNEL)
                while True:
                    if message := await subscription.get_message(timeout=1):
                        yield message["data"].decode() if message["type"] == "message" else None
        except FAILURES as error:
            raise StoreError(error) from error

    async def _lease(self, seconds: float, limit: int, names: Sequence[str]) -> list[str]:
        taken = await self._call("lease", self._evaluate(_LEASE, _LEASES, int(seconds * 1000), limit, *names))
        return [name.decode() for name in taken]

    async def lease(self, names: Sequence[str], seconds: float) -> None:
        await self._lease(seconds, 0, names)

    async def take_lapsed(self, seconds: float, limit: int) -> list[str]:
        return await self._lease(seconds, limit, ())

    async def end_lease(self, name: str) -> None:
        await self._call("lease", self._pipeline.send(("ZREM", _LEASES, name)))

    async def info(self, *sections: str) -> list[dict[str, Any]]:
        """INFO from each primary."""

        async def ask() -> list[Any]:
            if not isinstance(client := self.client, RedisCluster):
                return [await self._pipeline.send(("INFO", *sections))]
            async with asyncio.timeout(COMMAND_TIMEOUT):
                await client.initialize()
                return [await client.execute_command("INFO", *sections, target_nodes=n) for n in client.get_primaries()]

        reports: list[dict[str, Any]] = await self._call("info", ask())
        return reports

    async def usage(self) -> StoreUsage:
        """The usage of the fullest server, since writes fail as soon as one is full."""
        spaces = [StoreUsage(report["used_memory"], report.get("maxmemory", 0)) for report in await self.info("memory")]
        return max(spaces, key=lambda usage: usage.used / (usage.capacity or 2**63))

    async def aclose(self) -> None:
        self._pipeline.close()
        if self._follower:
            self._follower.cancel()
        await disconnect(self.client)


def _prefix(partition: str) -> str:
    return f"rg:{{{partition}}}:"


def _row(
    state: bytes, data: bytes | None, parent: bytes | None, uses: bytes | None, number: bytes | None = None
) -> Row:
    return Row(state.decode(), data or b"", (parent or b"").decode(), (uses or b"").decode(), int(number or 0))
