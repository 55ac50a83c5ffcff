"""The embedded backend, so that one command runs with nothing installed. Several workers can share the file."""

import asyncio
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from proxy.observe import metrics
from proxy.store import backend
from proxy.store.backend import (
    ANY,
    FIRST_HOLDER,
    NOBODY,
    VERSION,
    Ancestry,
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
)
from proxy.store.sqlite_room import Room, is_out_of_room
from proxy.store.sqlite_rows import AT, apply, data_size, read_head, read_row
from proxy.store.sqlite_thread import ConnectionThread

SCHEMA_VERSION = 1
# The column `tree` holds the partition.
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS rows (
        tree TEXT NOT NULL, key TEXT NOT NULL, expires INTEGER NOT NULL DEFAULT 0, state TEXT NOT NULL DEFAULT '',
        parent TEXT NOT NULL DEFAULT '', uses TEXT NOT NULL DEFAULT '', number INTEGER NOT NULL DEFAULT 0,
        data BLOB NOT NULL, PRIMARY KEY (tree, key)
    );
    CREATE INDEX IF NOT EXISTS rows_by_expiry ON rows (expires);
    CREATE TABLE IF NOT EXISTS logs (
        tree TEXT NOT NULL, key TEXT NOT NULL, reach INTEGER NOT NULL, expires INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (tree, key, reach)
    );
    CREATE INDEX IF NOT EXISTS logs_by_expiry ON logs (expires);
    CREATE TABLE IF NOT EXISTS notices (id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT, expires INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS leases (name TEXT PRIMARY KEY, expires INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS members (
        tree TEXT NOT NULL, key TEXT NOT NULL, member TEXT NOT NULL, PRIMARY KEY (tree, key, member)
    ) WITHOUT ROWID;
    PRAGMA user_version = {SCHEMA_VERSION};
    COMMIT;
"""
TABLES: dict[str, Kind] = {"rows": "row", "logs": "log", "members": "index"}
_LOCK_SECONDS = 4
_PUBSUB_POLL = 0.04
_SWEEP_SECONDS = 5
_SWEEP_ROWS = 2000
_SCAN_ROWS = 500


def database_path(url: str) -> Path:
    return Path(url.removeprefix("sqlite:///")).expanduser().absolute()


def open_database(path: Path) -> Connection:
    """Opens the file, and creates it if need be. On a full disk, its side files take their room from the reserve."""
    try:
        return _open(path)
    except sqlite3.Error as error:
        if not is_out_of_room(error):
            raise
    with Room(path).reserve_lent():
        return _open(path)


def _open(path: Path) -> Connection:
    # SQLite gives its side files the mode of the main one, so creating that as 0600 keeps all three private.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Never opened here if it exists: closing any descriptor would drop this process's locks on the file.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if path.is_file() and path.stat().st_mode & 0o077:  # Such as a restored backup.
        path.chmod(0o600)
    connection = sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None)
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise sqlite3.DatabaseError("a newer release of the gateway wrote this file")
        # Earlier releases ignore the table `members`, so adding it leaves the version as it is.
        if version < SCHEMA_VERSION or not connection.execute("PRAGMA table_info(members)").fetchall():
            _set_up(connection)
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;")
    except BaseException:
        connection.close()
        raise
    return connection


def _set_up(connection: Connection) -> None:
    """Creates the tables. It retries, since of two connections that switch to WAL at once, one is refused."""
    give_up_at = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            connection.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; {_SCHEMA}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
        time.sleep(0.005)


class SqliteBackend:
    """A `Backend` on a SQLite file, with one thread that writes and one that reads."""

    def __init__(self, url: str) -> None:
        self.path = database_path(url)
        self._room = Room(self.path)
        self._writer = ConnectionThread(lambda: open_database(self.path), "BEGIN IMMEDIATE", self._room.rescue)
        self._reader = ConnectionThread(lambda: open_database(self.path), "BEGIN")
        self._sweeper: asyncio.Task[None] | None = None
        self._checkpointing = asyncio.Lock()
        self._checkpoints = 0

    async def _call[T](self, operation: str, thread: ConnectionThread, work: Callable[[Connection], T]) -> T:
        self._sweeper = self._sweeper or asyncio.create_task(self._keep_sweeping())
        started = time.perf_counter()
        try:
            return await thread.run(work)
        except (sqlite3.Error, OSError) as error:
            metrics.store_errors.inc()
            # Only a failed sync leaves a whole transaction in the log, where recovery would find it.
            in_doubt = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_FSYNC
            raise StoreError(error, full=is_out_of_room(error), in_doubt=in_doubt) from error
        finally:
            metrics.store_latency(operation).observe(time.perf_counter() - started)

    async def read(self, keys: Sequence[tuple[str, str]]) -> list[Row | None]:
        return await self._call(
            "read", self._reader, lambda db: [read_row(db, partition, key) for partition, key in keys]
        )

    async def sizes(self, keys: Sequence[tuple[str, str]]) -> list[int]:
        return await self._call("read", self._reader, lambda db: [data_size(db, *at) or 0 for at in keys])

    async def heads(self, keys: Sequence[tuple[str, str]]) -> list[Head | None]:
        return await self._call("read", self._reader, lambda db: [read_head(db, *at) for at in keys])

    async def read_indexes(
        self, keys: Sequence[tuple[str, str]], limit: int, *, above: str = "", below: str = "~", reverse: bool = False
    ) -> list[list[str]]:
        order = "DESC" if reverse else "ASC"
        query = f"SELECT member FROM members {AT} AND member > ? AND member < ? ORDER BY member {order} LIMIT ?"

        def work(db: Connection) -> list[list[str]]:
            return [[member for (member,) in db.execute(query, (*at, above, below, limit))] for at in keys]

        return await self._call("read", self._reader, work)

    async def scan(self) -> AsyncIterator[list[Key]]:
        def page(table: str, after: tuple[str, str], db: Connection) -> list[tuple[str, str]]:
            query = f"SELECT DISTINCT tree, key FROM {table} WHERE (tree, key) > (?, ?) ORDER BY tree, key LIMIT ?"
            return db.execute(query, (*after, _SCAN_ROWS)).fetchall()

        for table, kind in TABLES.items():
            keys = [("", "")]
            while keys := await self._call("scan", self._reader, partial(page, table, keys[-1])):
                yield [Key(partition, key, kind) for partition, key in keys]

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
        def work(db: Connection) -> Ancestry:
            version, key, size = read_row(db, partition, VERSION) or Row(), start, 0
            rows: list[tuple[str, Row]] = []
            while key and (length := data_size(db, partition, key)) is not None:
                if key in stops:
                    return Ancestry(version.state, rows, key)
                if 0 < max_row < length or (row := read_row(db, partition, key)) is None:
                    return Ancestry(version.state, rows, "", key)
                rows.append((key, row))
                key, size = row.parent, size + len(row.data)
                if 0 < max_bytes <= size or (checkpoint and row.state == checkpoint):
                    return Ancestry(version.state, rows, "", key)
            return Ancestry(version.state, rows, "")

        return await self._call("walk", self._reader, work)

    async def _change(self, operation: str, work: Callable[[Connection], bool], *, even_when_full: bool) -> bool:
        """Runs `work`, which returns whether it wrote anything, if there is room for that."""
        return await self._call(operation, self._writer, partial(self._room.admit, work, even_when_full=even_when_full))

    async def apply(self, partition: str, transaction: Transaction) -> bool:
        work = partial(apply, partition=partition, transaction=transaction)
        applied = await self._change("apply", work, even_when_full=transaction.even_when_full)
        changes_version = any(isinstance(write, backend.Put) and write.key == VERSION for write in transaction.writes)
        if applied and (transaction.erases or changes_version):
            if self._room.has_unerased_pages:
                with suppress(StoreError):  # The deletion holds, and the next sweep tries again.
                    await self.sweep()
            await self._checkpoint()
        return applied

    async def _checkpoint(self) -> None:
        """Empties the write-ahead log, in which erased data would otherwise linger."""

        def checkpoint() -> None:
            with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(self.path, timeout=0.5)) as db:
                Room(self.path).empty_log(db)

        begun_before = self._checkpoints
        async with self._checkpointing:
            if self._checkpoints == begun_before:  # One that began while we waited has done it for us.
                self._checkpoints += 1
                await asyncio.to_thread(checkpoint)

    async def is_settled(self, partition: str, key: str, state: str) -> bool:
        return True

    async def read_log(self, partition: str, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        query = f"SELECT reach, data FROM logs {AT} AND reach > ? AND expires > ? ORDER BY reach LIMIT ?"
        values = (partition, key, after, now_ms(), limit)
        return await self._call("read_log", self._reader, lambda db: db.execute(query, values).fetchall())

    async def log_expiry(self, partition: str, key: str) -> int | None:
        query, values = f"SELECT expires FROM logs {AT} AND expires > ? LIMIT 1", (partition, key, now_ms())
        found = await self._call("read_log", self._reader, lambda db: db.execute(query, values).fetchone())
        return found[0] if found else None

    async def subscribe(self) -> AsyncIterator[str | None]:
        def newer(than: int, db: Connection) -> list[tuple[int, str]]:
            return db.execute("SELECT id, topic FROM notices WHERE id > ? ORDER BY id", (than,)).fetchall()

        latest = "SELECT coalesce(max(id), 0) FROM notices"
        (seen,) = await self._call("notices", self._reader, lambda db: db.execute(latest).fetchone())
        yield None
        while True:
            await asyncio.sleep(_PUBSUB_POLL)
            for number, topic in await self._call("notices", self._reader, partial(newer, seen)):
                seen = number
                yield topic

    async def set_lease(self, name: str, holder: str, *, seconds: float = 0, held_by: str | None = ANY) -> bool:
        def work(db: Connection) -> bool:
            if held_by != ANY:
                found = db.execute("SELECT expires FROM leases WHERE name = ?", (name,)).fetchone()
                if not (found is None if held_by is None else found and found[0] in _lease_numbers(held_by)):
                    return False
            number = now_ms() + int(seconds * 1000) if holder == NOBODY else holder_number(holder)
            db.execute("REPLACE INTO leases VALUES (?, ?)", (name, number))
            return True

        return await self._change("lease", work, even_when_full=True)

    async def end_lease(self, name: str) -> None:
        query = "DELETE FROM leases WHERE name = ?"
        await self._change("lease", lambda db: db.execute(query, (name,)).rowcount > 0, even_when_full=True)

    async def count_leases(self) -> dict[str, int]:
        query = "SELECT expires * (expires >= ?1), count(*) FROM leases WHERE expires >= ?1 OR expires <= ?2 GROUP BY 1"
        values = (FIRST_HOLDER, now_ms())
        counts = await self._call("lease", self._reader, lambda db: db.execute(query, values).fetchall())
        return {holder_name(number) if number else NOBODY: count for number, count in counts}

    async def list_leases(self, holder: str, limit: int) -> list[str]:
        query, numbers = "SELECT name FROM leases WHERE expires BETWEEN ? AND ? LIMIT ?", _lease_numbers(holder)
        values = (numbers[0], numbers[-1], limit)
        return await self._call("lease", self._reader, lambda db: [name for (name,) in db.execute(query, values)])

    async def read_leases(self) -> dict[str, int]:
        return await self._call("lease", self._reader, lambda db: dict(db.execute("SELECT name, expires FROM leases")))

    async def usage(self) -> StoreUsage:
        return await self._call("info", self._reader, self._room.usage)

    async def sweep(self) -> None:
        """Gives the room of expired rows back to the disk, a little at a time so that writers are not kept waiting."""
        most, more = _SWEEP_ROWS, True
        while more:
            try:
                more = await self._call("sweep", self._writer, partial(_sweep, room=self._room, most=most))
            except StoreError as error:
                if error.code != "store_full" or most == 1:
                    raise
                most = max(most // 4, 1)  # The log has to hold every page that a step changes.
            if more:
                await self._checkpoint()

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(StoreError):
                await self.sweep()

    async def aclose(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await self._reader.aclose()
        await self._writer.aclose()


def _lease_numbers(holder: str) -> range:
    """The stored numbers of a worker's leases, or of those that have lapsed."""
    return range(now_ms() + 1) if holder == NOBODY else range(holder_number(holder), holder_number(holder) + 1)


def _sweep(db: Connection, room: Room, most: int) -> bool:
    removed = 0
    for table in ("rows", "logs", "notices"):
        expired = f"SELECT rowid FROM {table} WHERE expires <= ? LIMIT {most}"
        count = db.execute(f"DELETE FROM {table} WHERE rowid IN ({expired})", (now_ms(),)).rowcount
        removed += count if table != "notices" or count == most else 0
    (free,) = db.execute("PRAGMA freelist_count").fetchone()
    # Python steps this pragma only once for each call, and each step frees one page.
    for _ in range(min(free, most)):
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    if not free:
        room.has_unerased_pages = False
    if removed or free > most or room.has_unerased_pages:
        # A file that was made without auto_vacuum keeps its free pages, however often it is asked.
        return bool(removed or db.execute("PRAGMA freelist_count").fetchone()[0] < free)
    room.fit_reserve(db)
    return False
