"""SIGTERM, in real processes."""

import asyncio
import signal
from contextlib import suppress

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.api_calls import post_chat
from tests.support.chain_traffic import ChainTraffic, count_turns
from tests.support.client import TENANT_FLAGS, text_of
from tests.support.engine import Answer
from tests.support.metrics import METRICS_FLAGS, scrape
from tests.support.polling import wait_for_status, wait_until_finished
from tests.support.processes import logged_turns, until
from tests.support.streams import start_stream
from tests.support.websocket import last_frame, open_websocket, send_turn


async def exited(client):
    await until(lambda: client.server.process.poll() is not None)
    assert "Traceback" not in client.server.log
    return client.server.process.returncode


async def refusing(client):
    async def it_is():
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):  # An idle worker may be exiting.
            return (await client.ask(input="late", generate=False, store=False)).status_code == 503

    await until(it_is)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("in_time", [True, False], ids=["finished", "ended"])
async def test_sigterm_finishes_work_or_ends_it_with_a_terminal_event(
    start_gateway, serve_gateway, engine, resume_event, workers, in_time
):
    gateway = start_gateway("--workers", workers, "--drain-delay", 0, "--drain-timeout", 60 if in_time else 1)
    engine.default = Answer(["one", resume_event, " two"])
    async with open_websocket(gateway) as socket:
        await send_turn(socket, input="a")
        background = await gateway.create(input="a", background=True)
        rest = await start_stream(gateway, input="a")
        whole = asyncio.create_task(gateway.ask(input="a"))
        passed = asyncio.create_task(post_chat(gateway, stream=True))
        await until(lambda: len(engine.requests) == 5)
        gateway.server.process.send_signal(signal.SIGTERM)
        if in_time:
            await wait_for_status(gateway, "/ready", 503)
            await refusing(gateway)
            resume_event.set()
        responses = [(await last_frame(socket))["response"], await rest()]
    assert (await whole).status_code == (200 if in_time else 503)
    assert ("[DONE]" if in_time else "shutting_down") in (await passed).text
    assert await exited(gateway) in (0, -signal.SIGTERM)
    successor = await serve_gateway(engine)
    for response in (*responses, await wait_until_finished(successor, background)):
        assert (response["status"], text_of(response)) == (("completed", "one two") if in_time else ("failed", "one"))
        assert await successor.retrieve(response) == response


async def test_a_draining_replica_sends_its_clients_elsewhere(start_gateway, engine, resume_event):
    """A balancer of TCP connections can move a client only when it connects again."""
    gateway = start_gateway("--drain-delay", 0)
    engine.will(Answer(["one", resume_event]))
    rest = await start_stream(gateway, input="keeps it draining")
    async with open_websocket(gateway) as idle, httpx.AsyncClient(base_url=gateway.url, trust_env=False) as pooled:
        gateway.server.process.send_signal(signal.SIGTERM)
        await refusing(gateway)
        reply = await pooled.post("/v1/responses", json={"model": "m", "input": "a"})
        assert (reply.status_code, reply.headers["retry-after"], reply.headers.get("connection")) == (503, "1", "close")
        await send_turn(idle, input="a")
        assert (await last_frame(idle))["status"] == 503
        with pytest.raises(ConnectionClosed, match="1012"):
            await asyncio.wait_for(idle.recv(), 15)
    resume_event.set()
    assert (await rest())["status"] == "completed"


async def test_background_turns_that_finish_on_another_replica_are_not_counted_as_failures(
    start_gateway, engine, resume_event
):
    leaving = start_gateway(*TENANT_FLAGS, "--max-background", 3, "--drain-delay", 0, "--drain-timeout", 0)
    staying = start_gateway(*TENANT_FLAGS, *METRICS_FLAGS, "--max-turns", 3)  # A team gets two, so the third waits.
    engine.default = Answer([resume_event, "ok"])
    turns = [await leaving.create(input="a", background=True) for _ in range(3)]
    await until(lambda: len(engine.requests) == 2)
    leaving.server.process.send_signal(signal.SIGTERM)
    await exited(leaving)
    await until(lambda: len(engine.requests) == 4)
    resume_event.set()
    assert [(await wait_until_finished(staying, turn))["status"] for turn in turns] == ["completed"] * 3
    await until(lambda: [line["status"] for line in logged_turns(staying.server)].count("completed") == 3)
    assert [(line["status"], line["level"]) for line in logged_turns(leaving.server)] == [("handed_over", "info")] * 3
    assert {line["status"] for line in logged_turns(staying.server)} == {"completed"}
    assert 'status="failed"' not in await scrape(staying)


async def test_a_rolling_restart_fails_no_request(start_gateway, engine, durable_redis):
    engine.default = count_turns
    replicas = [start_gateway("--drain-delay", 5, store=durable_redis.url) for _ in range(2)]
    in_rotation = list(replicas)
    async with ChainTraffic(lambda number: in_rotation[number % len(in_rotation)]) as traffic:
        for replica in replicas:
            replica.server.process.send_signal(signal.SIGTERM)
            await wait_for_status(replica, "/ready", 503)  # As a balancer does, traffic leaves only when it sees this.
            in_rotation.remove(replica)
            await exited(replica)
            await asyncio.to_thread(replica.server.start)
            await wait_for_status(replica, "/ready", 200)
            in_rotation.append(replica)
            await traffic.advances()
    assert not traffic.failures
