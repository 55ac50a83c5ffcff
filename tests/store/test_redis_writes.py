"""A write is acknowledged only once the replicas have it, and one that has failed never lands later."""

import asyncio
import contextlib
import signal
import socket

import pytest
from redis import Redis

from proxy.store import redis_pipeline, redis_replicas, redis_writer
from proxy.store.backend import Append, Guard, Increment, Put, StoreError, Transaction
from proxy.store.redis_replicas import GRACE_SECONDS, SILENT_SECONDS, UNCONFIRMED_SECONDS, Replicas
from proxy.store.store import open_backend
from tests.support.engine import Answer
from tests.support.polling import wait_for_status, wait_until_finished
from tests.support.processes import RedisServer, until, wait_for
from tests.support.redis_deployments import ClusterGroup


@pytest.fixture
def primary(tmp_path):
    options = ("--appendonly", "no", "--enable-debug-command", "local", "--repl-diskless-sync-delay", 0)
    with RedisServer(tmp_path, *options) as server, Redis(port=server.port) as server.admin:
        yield server


@pytest.fixture
async def backend(primary):
    async with contextlib.aclosing(open_backend(primary.url)) as opened:
        await put(opened, "first")
        yield opened


@pytest.fixture
def replica(primary, tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no", "--replicaof", "127.0.0.1", primary.port) as server:
        primary.admin.set("ping", 1)
        wait_for(lambda: primary.admin.wait(1, 100))
        yield server


@pytest.fixture
def impatient(monkeypatch):
    for module in (redis_pipeline, redis_writer):
        monkeypatch.setattr(module, "COMMAND_TIMEOUT", 1.5)
    monkeypatch.setattr(redis_writer, "_WAIT_MILLISECONDS", 100)


def put(backend, key, *guards):
    return backend.apply("t", Transaction([Put(key)], guards))


async def failure_of(write):
    with pytest.raises(StoreError) as raised:
        await write
    return raised.value


def calls(server, command):
    return server.admin.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    yield
    server.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def paused(server):
    server.admin.client_pause(60_000, all=False)
    yield
    server.admin.client_unpause()


@contextlib.contextmanager
def sleeping(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"PING\r\n")
        connection.recv(99)
        connection.sendall(b"DEBUG SLEEP 3\r\n")
        yield
        connection.recv(99)


@pytest.mark.parametrize("stall", [frozen, paused, sleeping])
async def test_a_write_that_failed_in_a_stall_never_lands(stall, backend, primary, impatient):
    with stall(primary):
        assert (await failure_of(put(backend, "late"))).in_doubt
    await put(backend, "after")
    assert sorted(primary.admin.keys()) == [b"rg:{t}:after", b"rg:{t}:first"]


@pytest.mark.parametrize("step", [-15, 15])
async def test_a_step_of_the_clock_fails_no_write_and_doubles_none(step, backend):
    (primary,) = backend._writer._primaries.values()
    primary._clock_offset += step
    assert await backend.apply("t", Transaction([Increment("n", 1)]))
    assert (await backend.read([("t", "n")]))[0].number == 1


async def test_a_write_that_was_refused_or_never_sent_is_not_in_doubt(backend, primary):
    primary.admin.config_set("maxmemory", 1)
    assert not (await failure_of(put(backend, "a"))).in_doubt
    primary.kill()
    await failure_of(backend.read([("t", "a")]))
    assert not (await failure_of(put(backend, "a"))).in_doubt


async def test_a_write_to_a_cluster_node_that_is_down_is_not_in_doubt(tmp_path, certificate):
    with ClusterGroup(tmp_path, certificate) as group:
        async with contextlib.aclosing(open_backend(group.url)) as backend:
            await backend.apply("a", Transaction([Put("a")]))
            group.primaries[-1].kill()
            await failure_of(backend.read([("a", "a")]))
            assert not (await failure_of(backend.apply("a", Transaction([Put("b")])))).in_doubt


async def test_a_write_whose_connection_broke_after_it_left_is_in_doubt(backend, primary, impatient):
    primary.admin.client_pause(60_000, all=False)
    write = asyncio.create_task(put(backend, "a"))
    await until(lambda: primary.admin.info("clients")["blocked_clients"])
    primary.kill()
    assert (await failure_of(write)).in_doubt


async def test_nothing_waits_for_replicas_where_there_are_none(backend, primary):
    await put(backend, "a")
    assert not calls(primary, "wait")
    await backend.apply("t", Transaction([Append("log", 1, 2**42, b"a")]))
    scripts = calls(primary, "evalsha")
    assert await backend.read_log("t", "log", 0, 9)
    assert await backend.is_settled("t", "a", "")
    assert calls(primary, "evalsha") == scripts


async def test_writes_go_on_where_info_is_refused(backend, primary):
    primary.admin.execute_command("ACL", "SETUSER", "default", "-info")
    assert await put(backend, "a")
    assert all(await asyncio.gather(put(backend, "b"), put(backend, "c")))


async def test_a_batch_shares_one_wait(replica, backend, primary):
    before = calls(primary, "wait")
    await asyncio.gather(*(put(backend, str(number)) for number in range(50)))
    assert calls(primary, "wait") == before + 1
    with Redis(port=replica.port) as redis:
        assert len(redis.keys("rg:*")) == 51


async def test_no_answer_rests_on_what_a_replica_lacks(backend, replica, impatient):
    with frozen(replica):
        assert (await failure_of(backend.apply("t", Transaction([Increment("n", 1)])))).in_doubt
        assert not (await failure_of(put(backend, "a", Guard("n", None)))).in_doubt
        assert (await backend.read([("t", "n")]))[0].number == 1
    assert not await put(backend, "a", Guard("n", None))


async def test_a_state_is_settled_only_once_the_replicas_have_it(replica, backend, impatient):
    with frozen(replica):
        await failure_of(backend.apply("t", Transaction([Put("a", "done")])))
        await failure_of(backend.is_settled("t", "a", "done"))
    assert await backend.is_settled("t", "a", "done")
    assert not await backend.is_settled("t", "a", "lost in a failover")


async def test_a_poll_reports_an_ending_only_once_the_replicas_have_it(
    replica, primary, impatient, start_asgi_gateway, engine, resume_event
):
    engine.will(Answer(["plain"]), Answer([resume_event, "done"]))
    gateway = await start_asgi_gateway(store=primary.url)
    plain, response = await gateway.create(input="a"), await gateway.create(input="b", background=True)
    with frozen(replica):
        resume_event.set()
        await wait_for_status(gateway, f"/v1/responses/{response['id']}", 503)
        assert await gateway.ok("GET", f"/v1/responses/{plain['id']}") == plain
    assert (await wait_until_finished(gateway, response, through_errors=True))["status"] == "completed"


async def test_a_turn_does_not_follow_items_that_a_failover_loses(replica, primary, start_asgi_gateway, engine):
    gateway = await start_asgi_gateway(store=primary.url)
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [{"role": "user", "content": "kept"}]})
    pattern = "rg:{*.*}:*"  # The partitions of tenants.
    replicated = {key: primary.admin.dump(key) for key in primary.admin.keys(pattern)}
    path = f"/v1/conversations/{conversation['id']}/items"
    await gateway.ok("POST", path, json={"items": [{"role": "user", "content": "lost"}]})
    backend = gateway.store.backend

    async def read_and_then_fail_over(keys):
        del backend.read
        rows = await backend.read(keys)
        primary.admin.delete(*primary.admin.keys(pattern))
        for key, value in replicated.items():
            primary.admin.restore(key, 0, value)
        return rows

    backend.read = read_and_then_fail_over
    await gateway.create(input="next", conversation=conversation["id"])
    listed = await gateway.ok("GET", f"{path}?order=asc")
    assert [item["content"][0]["text"] for item in listed["data"][:-1]] == ["kept", "next"]


async def test_a_log_is_read_only_as_far_as_the_replicas_have_it(replica, backend, impatient):
    with frozen(replica):
        await failure_of(backend.apply("t", Transaction([Append("log", 1, 2**42, b"a")])))
        await failure_of(backend.read_log("t", "log", 0, 9))
    assert await backend.read_log("t", "log", 0, 9) == [(1, b"a")]


async def test_an_entry_that_is_lost_before_the_replicas_have_it_is_not_read(replica, backend, primary):
    """The new primary of a failover can hold another entry in the same place."""
    primary.admin.xadd("rg:{t}:log", {"d": "lost"}, "1-0")
    submit = backend._reader.submit

    async def read_and_then_lose(command):
        answer = await submit(command)
        primary.admin.delete("rg:{t}:log")
        primary.admin.xadd("rg:{t}:log", {"d": "kept"}, "1-0")
        return answer

    backend._reader.submit = read_and_then_lose
    assert await backend.read_log("t", "log", 0, 9) == [(1, b"kept")]


@pytest.mark.parametrize("writes", [1, 2])
async def test_a_write_finds_a_replica_that_no_look_has_seen(writes, primary, impatient, monkeypatch, request):
    monkeypatch.setattr(redis_writer, "_LOOK_SECONDS", 600)
    async with contextlib.aclosing(open_backend(primary.url)) as backend:
        await put(backend, "first")
        with frozen(request.getfixturevalue("replica")):
            failures = await asyncio.gather(*(failure_of(put(backend, str(number))) for number in range(writes)))
    assert all(failure.in_doubt for failure in failures)


async def test_writes_go_on_without_a_replica_that_has_died(replica, backend, monkeypatch):
    monkeypatch.setattr(redis_replicas, "GRACE_SECONDS", 0.5)
    replica.kill()
    assert await put(backend, "a", Guard("a", None))


async def test_a_cluster_waits_only_for_the_replicas_of_the_node_that_was_written(tmp_path, certificate, impatient):
    with ClusterGroup(tmp_path, certificate) as group:
        async with contextlib.aclosing(open_backend(group.url)) as backend:
            await until(lambda: group.ask(group.primary, "INFO", "replication")["slave0"]["state"] == "online")
            # These partitions lie on the first node, which has the replica, and on the last.
            assert all([await backend.apply(partition, Transaction([Put("a")])) for partition in "ba"])
            with frozen(group.replica):
                assert await backend.apply("a", Transaction([Put("b")]))
                assert (await failure_of(backend.apply("b", Transaction([Put("b")])))).in_doubt


def info(*lags, history="a"):
    lines = [f"slave{n}:ip=::1,port={n},state=online,offset=9,lag={lag}" for n, lag in enumerate(lags)]
    return "\r\n".join(["# Replication", *lines, f"master_replid:{history}"]).encode()


@pytest.mark.parametrize("afterwards", [info(0), info(0, SILENT_SECONDS)], ids=["gone", "silent"])
def test_a_replica_that_has_left_is_awaited_until_it_cannot_have_been_promoted(afterwards):
    replicas = Replicas(has_sentinel=False)
    replicas.observe(info(0, 0), 0)
    assert (replicas.all_have(1), replicas.all_have(2)) == (False, True)
    replicas.observe(afterwards, 10)
    for now, still_primary in [(10 + GRACE_SECONDS - 1, True), (10 + GRACE_SECONDS, False)]:
        replicas.give_up(now, still_primary=still_primary)
        assert not replicas.all_have(1)
    replicas.give_up(10 + GRACE_SECONDS + UNCONFIRMED_SECONDS, still_primary=False)
    assert replicas.all_have(1)


def test_nothing_is_awaited_once_a_replica_is_back_or_the_server_has_been_promoted_anew():
    replicas = Replicas(has_sentinel=False)
    for report in (info(0), info(), info(0)):
        replicas.observe(report, 0)
    assert replicas.all_have(1)
    replicas.observe(info(history="b"), 0)
    assert replicas.all_have(0)
