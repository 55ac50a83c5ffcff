"""What only the embedded store has: a file, shared by processes."""

import asyncio
import os
import random
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from proxy.store.backend import Put, Renew, StoreError, Transaction, now_ms
from proxy.store.sqlite_backend import open_database
from tests.support import raw_store
from tests.support.client import after, user
from tests.support.processes import until


@pytest.fixture
def store_kind():
    """Narrows `store_url` and all that is built on it to SQLite, in this file."""
    return "sqlite"


@pytest.mark.parametrize("exists", [False, True])
def test_the_file_and_its_side_files_are_the_owners_alone(tmp_path, exists):
    path, mask = tmp_path / "new" / "store.db", os.umask(0)
    try:
        if exists:
            open_database(path).close()
            path.chmod(0o644)  # As a restored backup might be.
        database = open_database(path)
        database.execute("INSERT INTO leases VALUES ('a', 0)")
    finally:
        os.umask(mask)
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in (path.parent, *path.parent.iterdir())}
    database.close()
    assert modes == {"new": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


def test_a_file_from_a_newer_release_is_refused(tmp_path, store_url):
    with raw_store.database(store_url) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(sqlite3.DatabaseError, match="newer release"):
        open_database(tmp_path / "store.db")


async def test_a_locked_file_holds_up_neither_the_event_loop_nor_reads(start_asgi_gateway, engine, store_url):
    gateway = await start_asgi_gateway()
    first = await gateway.create(input="a")
    with raw_store.database(store_url) as db:
        db.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(gateway.create(input="b"))
        await until(lambda: len(engine.requests) == 2)
        await gateway.create(input="c", store=False, **after(first))
        assert (await gateway.retrieve(first), waiting.done()) == (first, False)
    assert (await waiting)["status"] == "completed"


async def test_a_write_that_was_given_up_on_while_the_file_was_locked_is_never_made(backend, store_url):
    def put(key):
        return backend.apply("t", Transaction([Put(key), Renew(key, now_ms() + 60_000)]))

    await put("first")
    with raw_store.database(store_url) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError) as refused:
            await put("refused")
        abandoned = asyncio.create_task(put("abandoned"))
        await backend.read([("t", "first")])
        await until(backend._writer._jobs.empty)
        abandoned.cancel()
    await put("last")
    assert (refused.value.in_doubt, set(raw_store.contents(store_url))) == (False, {("t", "first"), ("t", "last")})


async def test_one_write_that_does_not_fit_fails_no_other(backend):
    def put(key, size):
        return backend.apply("t", Transaction([Put(key, "s", "", "", bytes(size)), Renew(key, now_ms() + 60_000)]))

    await backend._writer.run(lambda db: db.execute("PRAGMA max_page_count = 100").fetchall())
    sizes = [10, 10, 10_000_000, 10]
    outcomes = await asyncio.gather(*(put(str(n), size) for n, size in enumerate(sizes)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [bool, bool, StoreError, bool]


async def test_the_room_of_expired_rows_goes_back_to_the_disk(backend, tmp_path):
    def on_disk():
        return sum(each.stat().st_size for each in tmp_path.glob("store.db*"))

    rows = ([Put(str(n), "s", "", "", bytes(4000)), Renew(str(n), now_ms() + 1)] for n in range(3000))
    await backend.apply("t", Transaction([change for row in rows for change in row]))
    assert on_disk() > 12_000_000
    await until(lambda: on_disk() < 500_000)


async def test_workers_share_the_file_and_what_they_acknowledged_survives_a_kill(start_gateway, engine):
    gateway = start_gateway("--workers", 3)

    async def converse(name):
        link = {}
        for step in range(8):
            link = after(await gateway.create(input=f"{name}{step}", **link))
        return link

    links = await asyncio.gather(*map(converse, "abcdefghij"))
    gateway.server.kill()
    gateway = start_gateway()
    for name, link in zip("abcdefghij", links, strict=True):
        await gateway.create(input=f"{name}8", **link)
        assert [text for _, text in engine.said[::2]] == [f"{name}{step}" for step in range(9)]


async def test_what_is_deleted_is_gone_from_the_file_even_under_traffic(start_gateway, store_url):
    gateway, other = start_gateway(), start_gateway()

    async def traffic():
        while True:
            await other.stream_to_end(input=random.randbytes(500).hex(), background=True)

    async def erases(path, text):
        assert text in raw_store.file_bytes(store_url)
        await gateway.ok("DELETE", path)
        assert text not in raw_store.file_bytes(store_url)

    busy = [asyncio.create_task(traffic()) for _ in range(3)]
    try:
        for number in range(8):
            asked = {
                "input": f"secret{number}",
                "instructions": f"secret{number} " * 99,
                "background": bool(number % 2),
            }
            await erases(f"/v1/responses/{(await gateway.stream_to_end(**asked))['id']}", b"secret%d" % number)
        made = await gateway.ok("POST", "/v1/conversations", json={"items": [user("first-item"), user("last-item")]})
        path = f"/v1/conversations/{made['id']}"
        await erases(f"{path}/items/{(await gateway.ok('GET', f'{path}/items'))['first_id']}", b"last-item")
        await erases(path, b"first-item")
    finally:
        for task in busy:
            task.cancel()
        await asyncio.wait(busy)


def test_a_new_file_is_opened_though_another_connection_is_setting_it_up(tmp_path, monkeypatch):
    connect, rivals = sqlite3.connect, []

    def lock_once(statement):
        if "journal_mode" in statement and not rivals:
            rivals.append(connect(tmp_path / "store.db", check_same_thread=False))
            rivals[0].execute("BEGIN IMMEDIATE")
            threading.Timer(0.1, rivals[0].close).start()

    def traced(*arguments, **options):
        (connection := connect(*arguments, **options)).set_trace_callback(lock_once)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    with closing(open_database(tmp_path / "store.db")) as database:
        assert (database.execute("PRAGMA journal_mode").fetchone(), len(rivals)) == (("wal",), 1)
