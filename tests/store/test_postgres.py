"""What is particular to PostgreSQL: its URL, its schema, its batches, and what a crash or a stall does to a write."""

import asyncio
import contextlib
import random
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import asyncpg
import pytest

from proxy.settings import SettingsError
from proxy.store import postgres_backend, postgres_client, postgres_writer
from proxy.store.backend import (
    NEVER,
    AddMember,
    Append,
    Delete,
    Guard,
    Increment,
    Publish,
    Put,
    Renew,
    Step,
    StoreError,
    Transaction,
    now_ms,
)
from proxy.store.store import open_backend
from tests.support.client import after
from tests.support.postgres import PASSWORD, VOLATILE, PostgresServer, hand_over, run, sql
from tests.support.processes import free_port, until

COUNTING = Transaction([Increment("n", 1), Renew("n", NEVER)])


@pytest.fixture
def own_server():
    with PostgresServer(*VOLATILE) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    for module in (postgres_client, postgres_writer, postgres_backend):
        monkeypatch.setattr(module, "TRY_SECONDS", 1.0)
    monkeypatch.setattr(postgres_writer, "_RETRY_SECONDS", 0.2)


class Relay:
    """A TCP relay before the server, which can lose an answer or hold a request back."""

    def __init__(self, url):
        self._port, self._tasks = urlsplit(url).port, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        self.loses_next_answer = False
        self.passes = asyncio.Event()
        self.passes.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, sock=self._listener)
        return self

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(to_client), contextlib.closing(to_server), contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(self._requests(from_client, to_server), self._answers(from_server, to_client))

    async def _requests(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                await self.passes.wait()
                writer.write(data)
            writer.write_eof()

    async def _answers(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(1 << 20)) and not self.loses_next_answer:
                writer.write(data)
            self.loses_next_answer = False

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)


async def count(backend):
    (row,) = await backend.read([("t", "n")])
    return row.number if row else 0


async def failure_of(call):
    with pytest.raises(StoreError) as raised:
        await call
    return raised.value


def others_connected(url):
    return sql(url, "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()")


# The URL and the schema


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("u:hunter/two@h/d", "percent-encoded"),
        ("u:1/hunter@h/d", "percent-encoded"),
        ("u:1?hunter@h/d", "percent-encoded"),
        ("u:1#hunter@h/d", "percent-encoded"),
        ("u:hunter@h:port/d", "percent-encoded"),
        ("u:hunter@h/d?channel_binding=require", "sslmode=verify-full"),
        ("u:hunter@h/d?disk_size=large", "200GiB"),
    ],
)
def test_a_bad_url_is_refused_at_once_and_never_quoted(rest, complaint):
    with pytest.raises(SettingsError, match=complaint) as raised:
        open_backend(f"postgresql://{rest}")
    assert "hunter" not in str(raised.value)


async def test_the_usual_options_of_a_url_are_taken(opened, postgres_url):
    sql(postgres_url, "CREATE SCHEMA own")
    options = "connect_timeout=9&keepalives_idle=9&channel_binding=prefer&options=-c%20search_path%3Down&disk_size=2GiB"
    backend = opened(f"{postgres_url.replace('postgresql:', 'postgres:')}?sslmode=disable&{options}")
    await backend.apply("t", COUNTING)
    used, capacity, is_full = await backend.usage()
    assert (used > 0, capacity, is_full) == (True, 2 << 30, False)
    assert sql(postgres_url, "SELECT number FROM own.rg_rows") == [(1,)]


async def test_a_password_may_hold_an_at_sign_and_a_wrong_one_is_not_quoted(opened, postgres_url):
    sql(postgres_url, "CREATE ROLE mailer SUPERUSER LOGIN PASSWORD 'hunter@t+wo'")
    assert await count(opened(postgres_url.replace(f"gateway:{PASSWORD}", "mailer:hunter@t+wo"))) == 0
    error = await failure_of(opened(postgres_url.replace(PASSWORD, "a@hunter")).apply("t", COUNTING))
    assert "password authentication failed" in error.cause and "hunter" not in error.cause and not error.in_doubt


async def test_tls_is_verified(opened, own_server, certificate):
    hand_over(*(shutil.copy(path, own_server.data) for path in (certificate.cert, certificate.key)))
    (own_server.data / certificate.key.name).chmod(0o600)
    with (own_server.data / "postgresql.conf").open("a") as settings:
        settings.write(
            f"ssl = on\nssl_cert_file = '{certificate.cert.name}'\nssl_key_file = '{certificate.key.name}'\n"
        )
    own_server.kill()
    own_server.start()
    backend = opened(f"{own_server.url}?sslmode=verify-full&sslrootcert={certificate.ca}")
    assert [*(await backend.query("info", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))[0]] == [True]
    assert "certificate" in (await failure_of(count(opened(f"{own_server.url}?sslrootcert=system")))).cause


async def test_a_silent_host_does_not_hide_the_next(opened, postgres_url, impatient):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        backend = opened(postgres_url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},"))
        assert await backend.apply("t", COUNTING)


async def test_order_is_by_bytes_whatever_the_databases_collation(opened, shared_postgres):
    backend = opened(shared_postgres.new_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"))
    await backend.apply("t", Transaction([AddMember(member, ["i"]) for member in "aB_b1"]))
    assert await backend.read_indexes([("t", "i")], 3, above="1") == [["B", "_", "a"]]


async def test_replicas_that_start_at_once_set_up_one_schema(opened, postgres_url):
    backends = [opened(postgres_url) for _ in range(8)]
    await asyncio.gather(*(backend.apply("t", COUNTING) for backend in backends))
    assert (await count(backends[0]), sql(postgres_url, "TABLE rg_schema")) == (8, [(1,)])


async def test_a_later_schema_is_left_alone(opened, postgres_url):
    await count(opened(postgres_url))
    sql(postgres_url, "UPDATE rg_schema SET version = 2")
    for call in (count(opened(postgres_url)), opened(postgres_url).apply("t", COUNTING)):
        assert "newer release" in (await failure_of(call)).cause
    assert sql(postgres_url, "TABLE rg_rows") == []


async def test_a_server_that_is_too_old_is_named(opened, postgres_url, monkeypatch):
    monkeypatch.setattr(postgres_client, "OLDEST_SERVER", 999)
    assert "needs 999 or later" in (await failure_of(count(opened(postgres_url)))).cause


def test_without_the_driver_one_line_says_how_to_get_it():
    program = "import sys; sys.modules['asyncpg'] = None; from proxy.cli.main import main; main()"
    flags = ["--store", f"postgresql://127.0.0.1:{free_port()}/d", "--upstream", f"http://127.0.0.1:{free_port()}"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "pip install '.[postgres]'" in done.stderr


# Batches


async def test_writes_at_once_share_a_commit(opened, postgres_url):
    backend = opened(postgres_url)
    writes = [Transaction([Put("r"), Renew("r", NEVER)], first=[Step("t", COUNTING.writes)]) for _ in range(100)]
    await asyncio.gather(*(backend.apply(f"tree{n}", write) for n, write in enumerate(writes)))
    assert (await count(backend), sql(postgres_url, "SELECT count(DISTINCT xmin::text) FROM rg_rows")) == (100, [(1,)])


async def test_workers_that_cross_the_same_partitions_never_deadlock(opened, postgres_url, shared_postgres):
    backends, chance = [opened(postgres_url) for _ in range(4)], random.Random(0)

    async def keep_writing(backend):
        for _ in range(30):
            last, *others = chance.sample("tuvw", 4)
            await backend.apply(last, COUNTING + Transaction(first=[Step(each, COUNTING.writes) for each in others]))

    await asyncio.gather(*map(keep_writing, backends * 3))
    assert await count(backends[0]) == 360 and "deadlock detected" not in shared_postgres.log


async def test_a_write_that_is_refused_takes_no_other_with_it(opened, postgres_url):
    backend = opened(postgres_url)
    bad = [Transaction([Put("a", "private\0")]), Transaction([Put("a", "private\ud800")])]
    writes = (backend.apply("t", write) for write in (COUNTING, bad[0], COUNTING, bad[1], COUNTING))
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert (outcomes[::2], await count(backend)) == ([True] * 3, 3)
    assert [(error.in_doubt, "private" in error.cause) for error in outcomes[1::2]] == [(False, False)] * 2


async def test_a_write_whose_caller_has_left_is_not_sent(opened, postgres_url):
    backend = opened(postgres_url)
    leaving = asyncio.create_task(backend.apply("t", COUNTING))
    await asyncio.sleep(0)
    leaving.cancel()
    await backend.apply("t", COUNTING)
    assert await count(backend) == 1


async def test_closing_leaves_no_write_waiting(opened, postgres_url):
    async with Relay(postgres_url) as relay:
        backend = opened(relay.url)
        await backend.apply("t", COUNTING)
        relay.passes.clear()
        writes = []
        for _ in range(2):
            writes.append(asyncio.create_task(failure_of(backend.apply("t", COUNTING))))
            await asyncio.sleep(0.05)
        await backend.aclose()
        assert [(await write).in_doubt for write in writes] == [True, False]


async def test_a_large_record_goes_in_and_out_whole(opened, postgres_url):
    backend, data = opened(postgres_url), random.Random(0).randbytes(10 << 20)
    await asyncio.gather(*(backend.apply("t", Transaction([Put(key, data=data), Renew(key, NEVER)])) for key in "ab"))
    assert [row.data == data for row in await backend.read([("t", "a"), ("t", "b")])] == [True, True]


async def test_the_sweep_removes_only_what_has_expired(opened, postgres_url):
    backend, past = opened(postgres_url), now_ms() - 60_000
    writes = [
        write for n in range(450) for write in (Put(f"r{n}"), Renew(f"r{n}", past), Append(f"l{n}", 1, past, b""))
    ]
    await backend.apply("t", Transaction([*writes, Put("a"), Renew("a", now_ms() + 60_000)]) + COUNTING)
    await backend.sweep()
    assert sorted(sql(postgres_url, "SELECT key FROM rg_rows UNION SELECT key FROM rg_logs")) == [("a",), ("n",)]


@pytest.mark.parametrize("store_kind", ["postgres"])
async def test_a_full_disk_fails_the_turn_and_heals(start_asgi_gateway, store_url):
    gateway = await start_asgi_gateway()
    kept, spare = await gateway.create(input="a"), await gateway.create(input="b")
    # PostgreSQL has no limit of its own that a test could lower, so a trigger raises the error of a full disk.
    sql(store_url, "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
    large = "WHEN (length(NEW.data) > 10000)"
    sql(store_url, f"CREATE TRIGGER is_full BEFORE INSERT ON rg_rows FOR EACH ROW {large} EXECUTE FUNCTION refuse()")
    text = random.Random(0).randbytes(100_000).hex()
    assert (await gateway.refused(503, input=text, **after(kept)))["code"] == "store_full"
    assert await gateway.store.is_full() and await gateway.retrieve(kept) == kept
    await gateway.ok("DELETE", f"/v1/responses/{spare['id']}")
    sql(store_url, "DROP TRIGGER is_full ON rg_rows")
    await gateway.create(input=text, **after(kept))
    assert not await gateway.store.is_full()


@pytest.fixture
def on_small_disk(shared_postgres):
    """The URL of a database whose tables have a file system of 16 MiB. The write-ahead log is elsewhere."""
    (folder := shared_postgres.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    try:
        hand_over(folder)
        sql(shared_postgres.url, f"CREATE TABLESPACE small LOCATION '{folder}'")
        yield (url := shared_postgres.new_database("TABLESPACE small"))
        shared_postgres.drop_database(url)
        sql(shared_postgres.url, "DROP TABLESPACE small")
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


async def test_a_disk_that_is_really_full_reads_deletes_and_heals_after_a_vacuum(
    opened, on_small_disk, shared_postgres
):
    (spare := shared_postgres.folder / "disk/spare").write_bytes(bytes(64 << 10))
    backend, data, keys = opened(on_small_disk), random.Random(0).randbytes(100_000), []
    with pytest.raises(StoreError) as raised:
        for key in map(str, range(200)):
            await backend.apply("t", Transaction([Put(key, data=data), Renew(key, NEVER)]))
            keys.append(key)
    assert (raised.value.code, raised.value.in_doubt) == ("store_full", False)
    assert (await backend.read([("t", keys[-1])]))[0].data == data
    await backend.apply("t", Transaction([*map(Delete, keys)], even_when_full=True))
    spare.unlink()  # A vacuum needs a few pages itself.
    sql(on_small_disk, "VACUUM rg_rows")
    assert await backend.apply("t", Transaction([Put("a", data=data), Renew("a", NEVER)]))


# Faults


async def test_a_write_whose_answer_was_lost_is_made_once(opened, postgres_url):
    async with Relay(postgres_url) as relay:
        backend = opened(relay.url)
        await backend.apply("t", COUNTING)
        relay.loses_next_answer = True
        assert await backend.apply("t", COUNTING + Transaction([Put("a"), Renew("a", NEVER)], [Guard("a", None)]))
        assert not relay.loses_next_answer and await count(backend) == 2


async def test_a_write_that_failed_on_its_way_never_lands(opened, postgres_url, impatient):
    async with Relay(postgres_url) as relay, contextlib.aclosing(open_backend(relay.url)) as backend:
        await backend.apply("t", COUNTING)
        relay.passes.clear()
        held = asyncio.create_task(failure_of(backend.apply("t", COUNTING)))
        await asyncio.sleep(0.1)
        queued = await failure_of(backend.apply("t", COUNTING))
        assert ((await held).in_doubt, queued.in_doubt) == (True, False)
        await backend.aclose()
        relay.passes.set()
        await until(lambda: not others_connected(postgres_url))
    assert await count(opened(postgres_url)) == 1


async def test_a_write_that_is_held_up_past_its_time_is_rolled_back(opened, postgres_url, impatient):
    backend = opened(postgres_url)
    await backend.apply("t", COUNTING)
    blocker = await asyncpg.connect(postgres_url)
    await blocker.execute("BEGIN; LOCK rg_rows IN SHARE MODE")
    writing = asyncio.create_task(backend.apply("t", COUNTING))
    await asyncio.sleep(0.7)  # The fault itself: past the deadline of the first try, and within its timeout.
    await blocker.close()
    assert await writing and await count(backend) == 2


async def test_a_step_of_the_servers_clock_costs_no_write(opened, postgres_url):
    backend = opened(postgres_url)
    for step in (0, 3600, -3600):
        backend._writer._clock_offset += step
        await backend.apply("t", COUNTING)
    assert await count(backend) == 3


async def test_a_stall_fails_every_call_in_time_and_heals(opened, own_server, impatient, monkeypatch):
    monkeypatch.setattr(postgres_backend, "_PING_SECONDS", 0.1)
    backend = opened(own_server.url)
    await backend.apply("t", COUNTING)
    notices = backend.subscribe()
    assert await anext(notices) is None and await count(backend) == 1
    with own_server.stalled():
        await asyncio.gather(*map(failure_of, (backend.apply("t", COUNTING), count(backend), anext(notices))))
    assert await count(backend) == 1
    async with contextlib.aclosing(backend.subscribe()) as notices:
        await anext(notices)
        await backend.apply("t", Transaction([Publish("again")]))
        assert await anext(notices) == "again"


async def test_what_was_acknowledged_survives_a_kill_and_an_outage_heals(start_gateway, engine, own_server):
    own_server.kill()
    async with start_gateway(store=own_server.url, ready=False) as gateway:
        assert (await gateway.get("/ready")).status_code == 503
        await gateway.create(input="unstored", store=False)
        own_server.start()
        first = await gateway.create(input="a")
        own_server.kill()
        assert (await gateway.refused(503, input="lost", **after(first)))["code"] == "store_unavailable"
        own_server.start()
        second = await gateway.create(input="b", **after(first))
        assert "The store does not answer" in gateway.server.log and PASSWORD not in gateway.server.log
    own_server.kill()
    own_server.start()
    async with start_gateway(store=own_server.url) as gateway:
        await gateway.create(input="c", **after(second))
    assert [text for _, text in engine.said[::2]] == list("abc")


async def test_no_answer_rests_on_what_a_synchronous_standby_lacks(opened, own_server, impatient):
    with PostgresServer(*VOLATILE, standby_of=own_server) as standby:
        sql(own_server.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        sql(own_server.url, "SELECT pg_reload_conf()")
        await until(lambda: sql(own_server.url, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
        backend = opened(own_server.url.replace("@", f"@127.0.0.1:{standby.port},"))
        await backend.apply("t", COUNTING)
        with standby.stalled():
            assert (await failure_of(backend.apply("t", COUNTING))).in_doubt
            assert await count(opened(own_server.url)) == 1
            await failure_of(count(backend))  # It cannot say yet that the write was not made.
        assert await count(backend) == 2
        own_server.kill()
        run("pg_ctl", "promote", "-D", standby.data)
        await backend.apply("t", COUNTING)
        assert await count(backend) == 3
