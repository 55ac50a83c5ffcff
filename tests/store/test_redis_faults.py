"""Redis going away, filling up and failing over."""

import asyncio
import contextlib
import signal
from unittest.mock import AsyncMock

import pytest
from redis import Redis, exceptions

from proxy.store.backend import Put, Transaction
from proxy.store.store import open_backend
from tests.support.api_calls import post_chat
from tests.support.chain_traffic import ChainTraffic, count_turns
from tests.support.client import after, text_of
from tests.support.engine import Answer
from tests.support.polling import create_when_accepted, wait_for_status, wait_until_finished
from tests.support.processes import RedisServer, until
from tests.support.redis_deployments import PASSWORD, SENTINEL_PASSWORD, ClusterGroup, SentinelGroup
from tests.support.streams import start_stream


@pytest.mark.parametrize("how", ["killed", "frozen"])
async def test_an_outage_is_loud_spares_unstored_turns_and_heals(
    serve_gateway, engine, durable_redis, resume_event, how
):
    limited = {"team": {"keys": ["test-key"], "tokens_per_minute": 10**6}}
    gateway = await serve_gateway(engine, store=durable_redis.url, tenant=limited)
    first = await gateway.create(input="a")
    await gateway.create(input="warms the cache", **after(first))
    engine.will(Answer(["doomed", resume_event]))
    rest = await start_stream(gateway, input="b", **after(first))
    durable_redis.kill() if how == "killed" else durable_redis.process.send_signal(signal.SIGSTOP)
    resume_event.set()
    doomed, unstored, passed, *refused = await asyncio.gather(
        rest(),
        gateway.create(input="c", store=False),
        post_chat(gateway),
        gateway.ask(input="d", **after(first)),
        gateway.ask(input="e", background=True),
        gateway.get(f"/v1/responses/{first['id']}"),
        gateway.get("/ready"),
    )
    assert (doomed["status"], text_of(unstored), passed.status_code) == ("failed", "ok", 200)
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in refused} == {(503, "store_unavailable")}
    durable_redis.start() if how == "killed" else durable_redis.process.send_signal(signal.SIGCONT)
    await wait_for_status(gateway, "/ready", 200)
    await create_when_accepted(gateway, input="f", **after(first))
    assert engine.said == [("user", "a"), ("assistant", "ok"), ("user", "f")]


async def test_a_full_redis_fails_the_turn_and_still_reads_and_deletes(serve_gateway, engine, durable_redis):
    gateway = await serve_gateway(engine, store=durable_redis.url)
    kept, unwanted = await gateway.create(input="a"), await gateway.create(input="b")
    with Redis(port=durable_redis.port) as admin:
        admin.config_set("maxmemory", 1)
        for body in ({}, after(kept), {"background": True}):
            assert (await gateway.refused(503, input="c", **body))["code"] == "store_full"
        assert await gateway.ok("GET", "/ready") == {"status": "store_full"}
        assert "full" in (await gateway.stream_to_end(input="c"))["error"]["message"]
        await gateway.create(input="c", store=False, **after(kept))
        assert await gateway.retrieve(kept) == kept
        await gateway.ok("DELETE", f"/v1/responses/{unwanted['id']}")
        admin.config_set("maxmemory", 0)
    await gateway.create(input="d", **after(kept))


async def followed_from_another_replica(replica_a, replica_b, engine, resume_event):
    """Several, so that in a Cluster some lie on other nodes than the one that brings notices."""
    resume_event.clear()
    engine.will(*[Answer(["one", resume_event, " two"])] * 6)
    responses = [await replica_a.create(input="a", background=True) for _ in range(6)]
    followers = [await start_stream(replica_b, f"/v1/responses/{response['id']}?stream=true") for response in responses]
    await replica_b.ok("POST", f"/v1/responses/{responses[0]['id']}/cancel")
    resume_event.set()
    return [text_of(await rest()) for rest in followers] == ["one", *["one two"] * 5]


@pytest.mark.parametrize(
    ("layout", "fault"),
    [(SentinelGroup, signal.SIGKILL), (SentinelGroup, signal.SIGSTOP), (ClusterGroup, signal.SIGKILL)],
    ids=["sentinel-killed", "sentinel-frozen", "cluster-killed"],
)
async def test_a_failover_under_traffic_shortens_no_history(
    layout, fault, start_gateway, engine, tmp_path, certificate, resume_event
):
    engine.default = count_turns
    with layout(tmp_path, certificate) as group:
        one, two = replicas = [start_gateway(store=group.url) for _ in range(2)]
        assert await followed_from_another_replica(one, two, engine, resume_event)
        async with ChainTraffic(lambda number: replicas[number % 2], chains=12) as traffic:
            assert not traffic.failures
            group.primary.process.send_signal(fault)
            await until(group.has_failed_over, 90)  # In a Cluster, it may be that no chain lies on that node.
            await traffic.advances()
        assert set(traffic.failures) <= {(503, "store_unavailable"), ("failed", "server_error")}
        assert await followed_from_another_replica(one, two, engine, resume_event)
        assert not any(word in replica.server.log for replica in replicas for word in ("Traceback", PASSWORD[:2]))


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_planned_failover_under_traffic_loses_no_turn(replicas, start_gateway, engine, tmp_path, certificate):
    """The old primary takes writes for some ten seconds more, and then discards them."""
    engine.default = count_turns
    with SentinelGroup(tmp_path, certificate, replicas) as group:
        gateways = [start_gateway(store=group.url) for _ in range(2)]
        async with ChainTraffic(lambda number: gateways[number % 2], chains=12) as traffic:
            group.ask(group.sentinels[0], "SENTINEL", "FAILOVER", "main", password=SENTINEL_PASSWORD)
            await until(group.has_failed_over)
            await traffic.advances()
        # A machine under load may take longer over the switch than a write waits.
        assert set(traffic.failures) <= {(503, "store_unavailable"), ("failed", "server_error")}
        (promoted,) = (replica for replica in group.replicas if group.role(replica) == "master")
        with group.client(promoted, db=2) as redis:
            assert len(redis.keys("rg:{*}:r*")) >= sum(traffic.lengths)


async def test_a_worker_that_starts_during_a_planned_failover_writes_to_the_new_primary(tmp_path, certificate):
    with SentinelGroup(tmp_path, certificate) as group:
        group.ask(group.sentinels[2], "SENTINEL", "FAILOVER", "main", password=SENTINEL_PASSWORD)
        await until(group.has_failed_over)
        async with contextlib.aclosing(open_backend(group.url)) as backend:
            await backend.apply("tree", Transaction([Put("row")]))
        with group.client(group.replica, db=2) as redis:
            assert redis.keys() == [b"rg:{tree}:row"]


async def test_writes_move_when_a_new_connection_is_the_first_to_hear_of_a_failover(
    durable_redis, tmp_path, monkeypatch
):
    primary = durable_redis
    monkeypatch.setattr("proxy.store.redis_client.Deployment.is_still_primary", AsyncMock(return_value=True))

    async def ask_sentinel(_):
        return "127.0.0.1", primary.port

    async with contextlib.aclosing(open_backend(f"redis+sentinel://127.0.0.1:{durable_redis.port}/main")) as backend:
        pool = backend.client.connection_pool
        pool.sentinel_manager.discover_master = ask_sentinel
        await backend.apply("tree", Transaction([Put("before")]))
        with RedisServer(tmp_path) as primary, Redis(port=primary.port) as promoted:
            await pool.get_master_address()  # As each connection does when it opens.
            await backend.apply("tree", Transaction([Put("after")]))
            assert promoted.keys() == [b"rg:{tree}:after"]


async def test_a_slot_that_is_moving_is_a_503_and_never_a_lost_chain(serve_gateway, engine, tmp_path, certificate):
    with ClusterGroup(tmp_path, certificate) as group:
        gateway = await serve_gateway(engine, store=group.url)
        link = after(await gateway.create(input="a"))
        with group.moving_every_key():
            assert (await gateway.ask(input="b", **link)).status_code in (200, 503)
        await create_when_accepted(gateway, input="c", **link)
        assert engine.said == [("user", "a"), ("assistant", "ok"), ("user", "c")]
        await gateway.stop()


async def test_a_cluster_spreads_turns_and_serves_conversations(serve_gateway, engine, tmp_path, certificate):
    with ClusterGroup(tmp_path, certificate) as group:
        gateway = await serve_gateway(engine, store=group.url)
        made = [await gateway.create(input=str(number), instructions="Long. " * 200) for number in range(30)]
        assert all(group.ask(node, "DBSIZE") for node in group.primaries)
        references = [{"type": "item_reference", "id": response["output"][0]["id"]} for response in made]
        conversation = (await gateway.ok("POST", "/v1/conversations", json={}))["id"]
        asked = [*references, {"role": "user", "content": "all of them"}]
        await wait_until_finished(
            gateway, await gateway.create(input=asked, conversation=conversation, background=True)
        )
        for response in made:
            await gateway.ok("DELETE", f"/v1/responses/{response['id']}")
        await gateway.create(input="again", conversation=conversation)
        assert [text for _, text in engine.said] == ["\n\n".join(["ok"] * 30), "all of them", "ok", "again"]
        await gateway.stop()


async def test_callers_that_look_for_the_primary_at_once_lose_no_sentinel():
    async def silent():
        await asyncio.sleep(0)
        raise exceptions.ConnectionError

    async def answering():
        state = {"flags": "master", "is_sdown": False, "is_odown": False, "config-epoch": 0}
        return {"service": state | {"ip": "127.0.0.1", "port": 1}}

    url = "redis+sentinel://127.0.0.1:1,127.0.0.1:2,127.0.0.1:3/service"
    async with contextlib.aclosing(open_backend(url)) as backend:
        manager = backend.client.connection_pool.sentinel_manager
        sentinels = list(manager.sentinels)
        for sentinel, masters in zip(sentinels, (silent, answering, answering), strict=True):
            sentinel.sentinel_masters = masters
        await asyncio.gather(*(manager.discover_master("service") for _ in range(3)))
        assert set(manager.sentinels) == set(sentinels)
