"""The backend for a history that outgrows memory, or must survive any crash. Its SQL is in postgres_schema.sql."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress
from typing import Any

from proxy.deadline import Deadline
from proxy.observe import metrics
from proxy.settings import SettingsError
from proxy.store.backend import (
    ANY,
    FIRST_HOLDER,
    NOBODY,
    Ancestry,
    Head,
    Key,
    Kind,
    Row,
    Step,
    StoreError,
    StoreUsage,
    Transaction,
    holder_name,
    holder_number,
)
from proxy.store.postgres_url import PostgresUrl

try:
    import asyncpg
except ModuleNotFoundError:
    raise SettingsError("a PostgreSQL store needs the postgres extra: pip install '.[postgres]'") from None

from proxy.store.postgres_client import FAILURES, TRY_SECONDS, Pool, cause_of, connect
from proxy.store.postgres_writer import PostgresWriter

TABLES: dict[str, Kind] = {"rg_rows": "row", "rg_logs": "log", "rg_members": "index"}
_PLACES = "unnest($1::text[], $2::text[]) WITH ORDINALITY AS place (partition, key, nth)"
_AT_PLACE = "partition = place.partition AND key = place.key"
_CHANNEL = "rg_notices"
_PING_SECONDS = 5
_SWEEP_SECONDS = 2
_SWEEP_ROWS = 200
_SWEEP_LAG = int(TRY_SECONDS * 1000)
"""A batch that found a row alive may still renew it for this many milliseconds, so the sweep leaves it that long."""
_SCAN_ROWS = 500
_FULL_SECONDS = 30
"""PostgreSQL does not tell how much disk is left. It counts as full for this long after a refusal, or until a write."""


class PostgresBackend:
    """A `Backend` on a PostgreSQL database. It connects when it is first used."""

    def __init__(self, url: str) -> None:
        self._url = PostgresUrl(url)
        self._pool = Pool(self._url)
        self._writer = PostgresWriter(self._url)
        self._sweeper: asyncio.Task[None] | None = None
        self._full_until = 0.0

    async def _call[T](self, operation: str, answer: Awaitable[T]) -> T:
        self._sweeper = self._sweeper or asyncio.create_task(self._keep_sweeping())
        started = time.perf_counter()
        try:
            return await answer
        except StoreError as error:
            metrics.store_errors.inc()
            if error.code == "store_full":
                self._full_until = time.monotonic() + _FULL_SECONDS
            raise
        except FAILURES as error:
            metrics.store_errors.inc()
            raise StoreError(cause_of(error), full=isinstance(error, asyncpg.DiskFullError)) from None
        finally:
            metrics.store_latency(operation).observe(time.perf_counter() - started)

    async def query(self, operation: str, query: str, *arguments: object) -> list[Any]:
        """The rows of a query that is safe to repeat."""
        return await self._call(operation, self._pool.fetch(query, *arguments))

    async def _wait_for_doubts(self, *partitions: str) -> None:
        """Keeps a read from missing a write that has been reported as in doubt, and whose commit is still going on."""
        if not self._writer.in_doubt.isdisjoint(partitions):
            try:
                await self._call("apply", self._writer.apply(()))
            except StoreError as error:
                raise StoreError(error.cause) from None

    async def _at_each(self, keys: Sequence[tuple[str, str]], select: str, *arguments: object) -> list[Any]:
        """Runs `select`, which has a LIMIT, at each place. A row of the answer ends with the index of its place."""
        if not keys:
            return []
        partitions, names = zip(*keys, strict=True)
        await self._wait_for_doubts(*partitions)
        query = f"SELECT found.*, nth - 1 FROM {_PLACES}, LATERAL ({select}) found"
        return await self.query("read", query, partitions, names, *arguments)

    async def _columns(self, keys: Sequence[tuple[str, str]], columns: str) -> list[Any]:
        """Some columns of the row at each place, or None."""
        select = f"SELECT {columns} FROM rg_rows WHERE {_AT_PLACE} AND expires > rg_now() LIMIT 1"
        found: list[Any] = [None] * len(keys)
        for record in await self._at_each(keys, select):
            found[record[-1]] = record[:-1]
        return found

    async def read(self, keys: Sequence[tuple[str, str]]) -> list[Row | None]:
        return [row and Row(*row) for row in await self._columns(keys, "state, data, parent, uses, number")]

    async def sizes(self, keys: Sequence[tuple[str, str]]) -> list[int]:
        return [row[0] if row else 0 for row in await self._columns(keys, "length(data)")]

    async def heads(self, keys: Sequence[tuple[str, str]]) -> list[Head | None]:
        return [row and Head(*row) for row in await self._columns(keys, "state, uses, length(data), expires")]

    async def read_indexes(
        self, keys: Sequence[tuple[str, str]], limit: int, *, above: str = "", below: str = "~", reverse: bool = False
    ) -> list[list[str]]:
        select = f"SELECT member FROM rg_members WHERE {_AT_PLACE} AND member > $3 AND member < $4"
        select += f" ORDER BY member {'DESC' if reverse else 'ASC'} LIMIT $5"
        found: list[list[str]] = [[] for _ in keys]
        for member, nth in await self._at_each(keys, select, above, below, limit):
            found[nth].append(member)
        return [sorted(members, reverse=reverse) for members in found]

    async def scan(self) -> AsyncIterator[list[Key]]:
        for table, kind in TABLES.items():
            # A log or an index can have many rows. Each page starts past the whole of the last one.
            query = f"SELECT partition, key FROM {table} WHERE (partition, key) > ($1, $2) ORDER BY 1, 2 LIMIT $3"
            keys = [Key("", "", kind)]
            while page := await self.query("scan", query, *keys[-1][:2], _SCAN_ROWS):
                yield (keys := list(dict.fromkeys(Key(partition, key, kind) for partition, key in page)))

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
        await self._wait_for_doubts(partition)
        arguments = partition, start, list(stops), max_bytes, max_row, checkpoint
        *rows, end = await self.query("walk", "SELECT * FROM rg_walk($1, $2, $3, $4, $5, $6)", *arguments)
        return Ancestry(end["state"], [(row[0], Row(*row[1:])) for row in rows], end["parent"], end["uses"])

    async def apply(self, partition: str, transaction: Transaction) -> bool:
        steps = [*transaction.first, Step(partition, transaction.writes, transaction.guards)]
        applied = await self._call("apply", self._writer.apply(steps))
        if applied and not transaction.even_when_full:
            self._full_until = 0
        return applied

    async def is_settled(self, partition: str, key: str, state: str) -> bool:
        return True  # A commit shows only once the synchronous standbys have it.

    async def read_log(self, partition: str, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        await self._wait_for_doubts(partition)
        query = "SELECT reach, data FROM rg_logs WHERE partition = $1 AND key = $2 AND reach > $3"
        query += " AND expires > rg_now() ORDER BY reach LIMIT $4"
        return [(reach, data) for reach, data in await self.query("read_log", query, partition, key, after, limit)]

    async def log_expiry(self, partition: str, key: str) -> int | None:
        select = f"SELECT expires FROM rg_logs WHERE {_AT_PLACE} AND expires > rg_now() LIMIT 1"
        return next((expires for expires, _ in await self._at_each([(partition, key)], select)), None)

    async def subscribe(self) -> AsyncIterator[str | None]:
        topics: asyncio.Queue[str | None] = asyncio.Queue()
        connection = None
        try:
            with Deadline(TRY_SECONDS):
                connection = await connect(self._url)
                await connection.add_listener(_CHANNEL, lambda _, pid, channel, topic: topics.put_nowait(topic))
            connection.add_termination_listener(lambda _: topics.put_nowait(None))
            yield None
            while True:
                topic = None
                with suppress(TimeoutError), Deadline(_PING_SECONDS):
                    topic = await topics.get()
                if topic is not None:
                    yield topic
                else:  # This fails if the connection has been closed, or has gone dead without a sign.
                    with Deadline(TRY_SECONDS):
                        await connection.execute("SELECT")
        except FAILURES as error:
            raise StoreError(cause_of(error)) from None
        finally:
            if connection:
                connection.terminate()

    async def set_lease(self, name: str, holder: str, *, seconds: float = 0, held_by: str | None = ANY) -> bool:
        expected = "absent" if held_by is None else ANY if held_by == ANY else _number(held_by) or "lapsed"
        change = {"name": name, "holder": _number(holder), "milliseconds": int(seconds * 1000), "expected": expected}
        return await self._call("lease", self._writer.set_lease(change))

    async def end_lease(self, name: str) -> None:
        await self._call("lease", self._writer.set_lease({"name": name, "expected": ANY}))

    async def count_leases(self) -> dict[str, int]:
        query = "SELECT CASE WHEN number >= $1 THEN number END, count(*) FROM rg_leases"
        query += " WHERE number >= $1 OR number <= rg_now() GROUP BY 1"
        counts = await self.query("lease", query, FIRST_HOLDER)
        return {holder_name(number) if number else NOBODY: count for number, count in counts}

    async def list_leases(self, holder: str, limit: int) -> list[str]:
        query = "SELECT name FROM rg_leases WHERE coalesce(number = $1, number <= rg_now()) ORDER BY name LIMIT $2"
        return [name for (name,) in await self.query("lease", query, _number(holder), limit)]

    async def read_leases(self) -> dict[str, int]:
        return dict(await self.query("lease", "SELECT name, number FROM rg_leases"))

    async def usage(self) -> StoreUsage:
        """The size of the tables' files, which includes room that deletions have freed for new rows."""
        query = "SELECT sum(pg_total_relation_size(name::regclass))::bigint FROM unnest($1::text[]) name"
        ((used,),) = await self.query("info", query, list(TABLES))
        return StoreUsage(used, self._url.disk_size, time.monotonic() < self._full_until)

    async def sweep(self) -> None:
        """Removes expired rows, a few at a time. Autovacuum then frees their room."""
        more = True
        while more:
            ((more,),) = await self.query("sweep", "SELECT rg_sweep(rg_now() - $1, $2)", _SWEEP_LAG, _SWEEP_ROWS)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(StoreError):
                await self.sweep()

    async def aclose(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await asyncio.gather(self._writer.aclose(), self._pool.aclose())


def _number(holder: str) -> int | None:
    return None if holder == NOBODY else holder_number(holder)
