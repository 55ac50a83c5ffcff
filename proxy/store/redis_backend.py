"""The backend for deployments. A partition's keys share a hash tag, so one script reaches them in a Cluster too."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from hashlib import sha1
from typing import Any

from redis import exceptions
from redis.asyncio import RedisCluster

from proxy.observe import metrics
from proxy.store.backend import (
    ANY,
    FIRST_HOLDER,
    NEVER,
    NOBODY,
    Ancestry,
    Guard,
    Head,
    Key,
    Kind,
    Row,
    StoreError,
    StoreUsage,
    Transaction,
    holder_name,
    holder_number,
    now_ms,
    without_data,
)
from proxy.store.redis_client import Deployment
from proxy.store.redis_pipeline import COMMAND_TIMEOUT, FAILURES, Command
from proxy.store.redis_reader import RedisReader
from proxy.store.redis_scripts import APPLY, HAS_ENTRY, READ_LEASES, SET_LEASE, WALK, Argument, Script
from proxy.store.redis_writer import RedisWriter, WriteFailed
from proxy.wire.codec import encode

_FIELDS = ("s", "d", "p", "u", "n")
_FAILOVER_PAUSE = 0.1
_SCAN_COUNT = 500
_KINDS: dict[bytes, Kind] = {b"hash": "row", b"stream": "log", b"zset": "index"}
_LEASES = "rg:{leases}"
_PUBSUB_CHANNEL = "rg:notices"


class RedisBackend:
    """A `Backend` on one Redis server, on Sentinel or on a Cluster. Rows are hashes, and logs are streams."""

    def __init__(self, url: str) -> None:
        self._deployment = Deployment(url)
        self.client = self._deployment.client
        self._reader = RedisReader(self.client)
        self._writer = RedisWriter(self._deployment)
        self._watchers: list[asyncio.Task[None]] = []

    async def _call(self, operation: str, answer: Awaitable[Any]) -> Any:
        if not self._watchers:
            watches = self._deployment.follow_primary(), self._writer.keep_looking()
            self._watchers = [*map(asyncio.create_task, watches)]
        started = time.perf_counter()
        try:
            return await answer
        except WriteFailed as failure:
            raise _store_error(failure.cause, in_doubt=failure.in_doubt) from failure.cause
        except FAILURES as error:
            raise _store_error(error) from error
        finally:
            metrics.store_latency(operation).observe(time.perf_counter() - started)

    async def _evaluate(self, script: Script, key: str, *arguments: Argument) -> Any:
        """Runs a script that only reads."""
        try:
            return await self._reader.submit(script.command(key, *arguments))
        except exceptions.NoScriptError:
            return await self._reader.submit(script.command(key, *arguments, cached=False))

    async def read(self, keys: Sequence[tuple[str, str]]) -> list[Row | None]:
        rows = await self._read_all(("HMGET", _prefix(partition) + key, *_FIELDS) for partition, key in keys)
        return [None if row[0] is None else _row(*row) for row in rows]

    async def sizes(self, keys: Sequence[tuple[str, str]]) -> list[int]:
        return await self._read_all(("HSTRLEN", _prefix(partition) + key, "d") for partition, key in keys)

    async def _read_all(self, commands: Iterable[Command]) -> list[Any]:
        return list(await self._call("read", asyncio.gather(*map(self._reader.submit, commands))))

    async def heads(self, keys: Sequence[tuple[str, str]]) -> list[Head | None]:
        names = [_prefix(partition) + key for partition, key in keys]
        answers = await self._read_all(
            command for name in names for command in (("HMGET", name, "s", "u", "e"), ("HSTRLEN", name, "d"))
        )
        return [
            None if state is None else Head(state.decode(), (uses or b"").decode(), size, int(expires or NEVER))
            for (state, uses, expires), size in zip(answers[::2], answers[1::2], strict=True)
        ]

    async def read_indexes(
        self, keys: Sequence[tuple[str, str]], limit: int, *, above: str = "", below: str = "~", reverse: bool = False
    ) -> list[list[str]]:
        name, *bounds = ("ZREVRANGEBYLEX", below, above) if reverse else ("ZRANGEBYLEX", above, below)
        arguments = (*(f"({bound}" for bound in bounds), "LIMIT", 0, limit)
        answers = await self._read_all((name, _prefix(partition) + key, *arguments) for partition, key in keys)
        return [[member.decode() for member in members] for members in answers]

    async def scan(self) -> AsyncIterator[list[Key]]:
        names = self.client.scan_iter(match=_prefix("*") + "*", count=_SCAN_COUNT)

        async def some_names() -> list[bytes]:
            return [name for _ in range(_SCAN_COUNT) if (name := await anext(names, None))]

        while some := await self._call("scan", some_names()):
            kinds = await self._read_all(("TYPE", name) for name in some)
            yield [
                Key(partition, key, _KINDS[kind])
                for name, kind in zip(some, kinds, strict=True)
                for partition, _, key in [name.decode().removeprefix("rg:{").partition("}:")]
                if kind in _KINDS
            ]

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
        walking = self._evaluate(WALK, _prefix(partition), start, " ".join(stops), max_bytes, checkpoint, max_row)
        found = await self._call("walk", walking)
        rows = [(found[index].decode(), _row(*found[index + 1 : index + 5])) for index in range(3, len(found), 5)]
        return Ancestry(found[0].decode(), rows, found[1].decode(), found[2].decode())

    async def apply(self, partition: str, transaction: Transaction) -> bool:
        first, even_when_full = transaction.first, transaction.even_when_full
        if first and isinstance(self.client, RedisCluster):
            for step in first:
                made = await self.apply(step.partition, Transaction(step.writes, step.guards, even_when_full))
                if not (made or step.optional):
                    return False
            first = ()
        blobs = [b""]  # The first argument is the transaction itself.
        steps = [(_prefix(s.partition), s.guards, without_data(s.writes, blobs), s.optional) for s in first]
        script_input = encode([transaction.guards, without_data(transaction.writes, blobs), even_when_full, steps])
        return bool(await self._call("apply", self._writer.run(APPLY, _prefix(partition), script_input, *blobs[1:])))

    async def is_settled(self, partition: str, key: str, state: str) -> bool:
        # Even a transaction without writes is answered only once the replicas have all that came before it.
        check = Transaction(guards=[Guard(key, state)], even_when_full=True)
        return not self._writer.waits(_prefix(partition)) or await self.apply(partition, check)

    async def read_log(self, partition: str, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        prefix = _prefix(partition)
        command = ("XRANGE", prefix + key, f"{after + 1}-0", "+", "COUNT", limit)
        while (entries := await self._call("read_log", self._reader.submit(command))) and self._writer.waits(prefix):
            # A reader cannot be told to forget an event, so it gets none that a failover could still lose.
            last, fields = entries[-1]
            digest = sha1(fields[b"d"], usedforsecurity=False).hexdigest()
            if await self._call("read_log", self._writer.run(HAS_ENTRY, prefix, key, last, digest)):
                break
            await asyncio.sleep(_FAILOVER_PAUSE)
        return [(int(entry_id[:-2]), fields[b"d"]) for entry_id, fields in entries]

    async def log_expiry(self, partition: str, key: str) -> int | None:
        (left,) = await self._read_all([("PTTL", _prefix(partition) + key)])
        return now_ms() + left if left > 0 else None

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

    async def set_lease(self, name: str, holder: str, *, seconds: float = 0, held_by: str | None = ANY) -> bool:
        expected = "absent" if held_by is None else ANY if held_by == ANY else _score(held_by) or "lapsed"
        setting = self._writer.run(SET_LEASE, _LEASES, name, _score(holder), int(seconds * 1000), expected)
        return bool(await self._call("lease", setting))

    async def end_lease(self, name: str) -> None:
        await self._call("lease", self._writer.run(SET_LEASE, _LEASES, name, "", "", ANY))

    async def count_leases(self) -> dict[str, int]:
        lapsed, *held = await self._call("lease", self._evaluate(READ_LEASES, _LEASES, FIRST_HOLDER))
        counts = {holder_name(int(float(score))): count for score, count in zip(held[::2], held[1::2], strict=True)}
        return counts | {NOBODY: lapsed} if lapsed else counts

    async def list_leases(self, holder: str, limit: int) -> list[str]:
        names = await self._call("lease", self._evaluate(READ_LEASES, _LEASES, _score(holder), limit))
        return [name.decode() for name in names]

    async def read_leases(self) -> dict[str, int]:
        leases = await self._call("lease", self.client.zrange(_LEASES, 0, -1, withscores=True))
        return {name.decode(): int(score) for name, score in leases}

    async def info(self, *sections: str) -> list[dict[str, Any]]:
        """INFO from each primary."""

        async def ask() -> list[Any]:
            if not isinstance(client := self.client, RedisCluster):
                return [await self._reader.submit(("INFO", *sections))]
            async with asyncio.timeout(COMMAND_TIMEOUT):
                await client.initialize()
                return [await client.execute_command("INFO", *sections, target_nodes=n) for n in client.get_primaries()]

        reports: list[dict[str, Any]] = await self._call("info", ask())
        return reports

    async def usage(self) -> StoreUsage:
        """The usage of the fullest server, since writes fail as soon as one is full."""
        spaces = [StoreUsage(report["used_memory"], report.get("maxmemory", 0)) for report in await self.info("memory")]
        used, capacity, _ = max(spaces, key=lambda usage: usage.used / (usage.capacity or 2**63))
        return StoreUsage(used, capacity, 0 < capacity <= used)

    async def aclose(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(self._reader.aclose(), self._writer.aclose(), *self._watchers, return_exceptions=True)
        await self._deployment.aclose()


def _store_error(cause: Exception, *, in_doubt: bool = False) -> StoreError:
    metrics.store_errors.inc()
    full = isinstance(cause, exceptions.OutOfMemoryError) or "maxmemory" in str(cause)
    return StoreError(cause, full=full, in_doubt=in_doubt)


def _score(holder: str) -> int | str:
    return "" if holder == NOBODY else holder_number(holder)


def _prefix(partition: str) -> str:
    return f"rg:{{{partition}}}:"


def _row(
    state: bytes, data: bytes | None, parent: bytes | None, uses: bytes | None, number: bytes | None = None
) -> Row:
    return Row(state.decode(), data or b"", (parent or b"").decode(), (uses or b"").decode(), int(number or 0))
