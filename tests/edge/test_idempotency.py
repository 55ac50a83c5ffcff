"""An `Idempotency-Key` makes one turn for its tenant, and a repeat gets its response."""

import asyncio
import json
from uuid import uuid4

import pytest

from proxy.store import presence
from tests.history.gateways import parts_of
from tests.support import raw_store
from tests.support.client import OTHER_KEY, TENANT_FLAGS, WEATHER, items_of, text_of, user
from tests.support.conversations import Conversation
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, script_paused_answer, thought
from tests.support.mcp_server import mcp_calls
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import final_response
from tests.support.store_spies import WriteFault, record_store_calls
from tests.support.streams import read_until


def use_new_key(*clients):
    key = f"key-{uuid4()}"
    for client in clients:
        client.headers["idempotency-key"] = key
    return key


@pytest.fixture
def key(replica_a, replica_b):
    """The key that both replicas' clients send."""
    return use_new_key(replica_a, replica_b)


@pytest.fixture
def quick_losses(monkeypatch):
    """A gateway in this process soon takes another for lost."""
    monkeypatch.setattr(presence, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(presence, "LOST_AFTER_SECONDS", 0.2)


@pytest.mark.parametrize("first_way", ["create", "stream_to_end"])
async def test_a_repeat_gets_the_response_streamed_or_not(
    replica_a, replica_b, engine, key, replica_store_url, first_way
):
    engine.will(Answer([thought("hm"), "so", call("weather", {"city": "Oslo"})], "tool_calls"))
    body = {"input": [user("a")], "tools": [WEATHER]}
    first = await getattr(replica_a, first_way)(**body)
    respaced = json.dumps(body | {"model": "m", "user": None}, indent=2, sort_keys=True)
    assert await replica_b.ok("POST", "/v1/responses", content=respaced) == first
    events = await replica_b.all_events(**body)
    assert (final_response(events), len(engine.requests)) == (first, 1)
    assert [event["delta"] for event in events if "delta" in event] == ["hm", "so", '{"city": "Oslo"}']
    header = {"idempotency-key": key}
    async with replica_b.sdk() as sdk, sdk.responses.stream(model="m", extra_headers=header, **body) as stream:
        assert (await stream.get_final_response()).id == first["id"]
    assert key not in str(raw_store.contents(replica_store_url))


async def test_a_key_is_for_one_body_and_one_tenant(replica_a, replica_b, engine, key):
    first = await replica_a.create(input="a")
    assert (await replica_b.refused(input="b", stream=True))["code"] == "idempotency_key_reused"
    async with replica_a.with_key(OTHER_KEY) as other:
        other.headers["idempotency-key"] = key
        assert (await other.create(input="a"))["id"] != first["id"]
    replica_a.headers["idempotency-key"] = "k" * 256
    assert (await replica_a.refused(input="a"))["param"] == "Idempotency-Key"


async def test_repeats_wait_for_a_running_turn_with_heartbeats(replica_a, replica_b, engine, key):
    talk, resume = await Conversation.start(replica_a), script_paused_answer(engine)
    body = {"input": "a", "conversation": talk.id}
    turns = [asyncio.create_task(client.create(**body)) for client in (replica_a, replica_b) * 3]
    await until(lambda: engine.requests)
    stream = replica_b.events(**body)
    heartbeat = await read_until(stream, "in_progress")
    resume.set()
    response = final_response(heartbeat + [event async for event in stream])
    assert await asyncio.gather(*turns) == [response] * 6
    assert (heartbeat[0]["response"]["id"], await talk.texts()) == (response["id"], ["a", "done"])


@pytest.mark.parametrize("second", [Answer(["ok"]), Refusal(400)])
async def test_a_waiting_stream_takes_over_from_a_failure(replica_a, replica_b, engine, key, resume_event, second):
    engine.will(Answer([resume_event], finish=None), second)
    first = asyncio.create_task(replica_a.refused(502, input="a"))
    await until(lambda: engine.requests)
    stream = replica_b.events(input="a")
    heartbeat = await read_until(stream, "in_progress")
    resume_event.set()
    await first
    response = final_response(heartbeat + [event async for event in stream])
    status = "completed" if isinstance(second, Answer) else "failed"
    assert (response["id"], response["status"]) == (heartbeat[0]["response"]["id"], status)


async def test_a_try_that_is_refused_fails_or_is_left_frees_the_key(replica_a, replica_b, engine, key):
    await replica_a.refused(input="a", previous_response_id="resp_unknown")
    engine.will(Answer(["half", PADDING, RESET]), Answer(["half", 50]))
    assert (await replica_a.stream_to_end(input="a"))["status"] == "failed"
    stream = replica_a.events(input="a")
    await read_until(stream, "output_text.delta")
    retry = asyncio.create_task(replica_b.create(input="a"))
    await stream.aclose()
    response = await retry
    assert (text_of(response), await replica_a.retrieve(response)) == ("ok", response)


async def test_a_try_that_ran_a_tool_never_runs_again(replica_a, replica_b, engine, mcp_server, key):
    engine.will(mcp_calls(("pay", {"to": "Ada"})), Refusal(500))
    body = {"input": "a", "tools": [mcp_server.tool()]}
    assert (await replica_a.ask(**body)).headers["x-should-retry"] == "false"
    known = await replica_b.create(**body)
    assert (known["status"], items_of(known, "mcp_call")[0]["output"]) == ("failed", "paid Ada")
    assert (await replica_b.stream_to_end(**body), mcp_server.ran) == (known, ["pay Ada"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_try_that_has_started_a_tool_outlives_its_client(replica_a, replica_b, engine, mcp_server, key, stream):
    engine.will(mcp_calls(("ship", {"to": "Ada"})))
    body = {"input": "a", "tools": [mcp_server.tool()]}
    first = asyncio.create_task(replica_a.ask(**body, stream=stream))
    await until(lambda: mcp_server.ran)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)
    await replica_a.get("/health")  # By now it has seen the client leave.
    mcp_server.shipped = True
    assert (text_of(await replica_b.create(**body)), mcp_server.ran) == ("ok", ["ship Ada"])


async def test_a_background_turn_is_made_once(replica_a, replica_b, engine, key, replica_store_url):
    resume, body = script_paused_answer(engine), {"input": "a", "background": True}
    first, second = await asyncio.gather(replica_a.create(**body), replica_b.create(**body))
    resume.set()
    done = await wait_until_finished(replica_a, first)
    assert (second["id"], await replica_b.stream_to_end(**body), len(engine.requests)) == (first["id"], done, 1)
    if replica_store_url.startswith("redis:"):
        raw_store.lose(replica_store_url, f"l{raw_store.turn_of(first)}")  # As when its events expire.
        assert await replica_b.stream_to_end(**body) == done


@pytest.mark.parametrize("store", [False, True])
async def test_a_repeat_of_what_is_not_stored_is_refused(replica_a, replica_b, engine, key, replica_store_url, store):
    first = await replica_a.create(input=f"secret {key}", store=store)
    if store:
        await replica_a.ok("DELETE", f"/v1/responses/{first['id']}")
    assert (await replica_b.refused(input=f"secret {key}", store=store))["code"] == "already_served"
    assert (len(engine.requests), raw_store.copies(replica_store_url, key)) == (1, 0)


async def test_conversations_and_their_items_are_made_once(replica_a, replica_b, key):
    talk, again = await Conversation.start(replica_a, user("a")), await Conversation.start(replica_b, user("a"))
    assert (again.fields, await again.add(user("b"))) == (talk.fields, await talk.add(user("b")))
    assert (await replica_a.post(f"{talk.path}/items", json={"items": [user("c")]})).status_code == 400
    assert await talk.texts() == ["a", "b"]


async def test_a_key_expires_with_the_retention(start_asgi_gateway):
    use_new_key(gateway := await start_asgi_gateway(retention=1))
    await gateway.create(input="a")

    async def is_free():
        return (await gateway.ask(input="b")).is_success

    await until(is_free)


async def test_a_refused_caller_claims_and_gets_nothing(serve_gateway, engine, sqlite_url):
    use_new_key(gateway := await serve_gateway(engine))
    engine.keys = ["another"]
    await gateway.refused(401, input="a")
    assert not raw_store.contents(sqlite_url)


async def test_a_request_without_a_key_makes_one_write(start_asgi_gateway):
    trips = record_store_calls(gateway := await start_asgi_gateway())
    await gateway.create(input="a")
    assert trips == [("apply", None)]


async def test_waiting_repeats_are_bounded_and_leave_with_their_clients(serve_gateway, engine):
    use_new_key(gateway := await serve_gateway(engine, max_tenant_turns=2, heartbeat=0.1))
    resume, first = script_paused_answer(engine), asyncio.create_task(gateway.create(input="a"))
    await until(lambda: engine.requests)
    held = []

    async def is_let_in():
        request = gateway.build_request("POST", "/v1/responses", json={"model": "m", "input": "a", "stream": True})
        held.append(await gateway.send(request, stream=True))
        return held[-1].status_code == 200

    assert [await is_let_in() for _ in range(3)][::2] == [True, False]
    await held[0].aclose()
    await until(is_let_in)
    resume.set()
    await first
    for reply in held:
        await reply.aclose()


@pytest.mark.parametrize("had_started_a_tool", [False, True])
async def test_a_lost_replica_frees_the_key_unless_it_had_started_a_tool(
    start_gateway, start_asgi_gateway, engine, mcp_server, store_url, quick_losses, had_started_a_tool
):
    survivor = await start_asgi_gateway(mcp_allow=[mcp_server.allowed])
    body = {"input": "a", "tools": [mcp_server.tool()]}
    engine.will(mcp_calls(("ship", {"to": "Ada"})) if had_started_a_tool else Answer([50]))
    async with start_gateway(*TENANT_FLAGS, "--mcp-allow", mcp_server.allowed, store=store_url) as doomed:
        use_new_key(doomed, survivor)
        first = asyncio.create_task(doomed.ask(**body))
        await until(lambda: mcp_server.ran if had_started_a_tool else engine.requests)
        doomed.server.kill()
        await asyncio.gather(first, return_exceptions=True)
    mcp_server.shipped = True
    if had_started_a_tool:
        assert ("unknown" in (await survivor.refused(**body))["message"], mcp_server.ran) == (True, ["ship Ada"])
    else:
        assert text_of(await survivor.create(**body)) == "ok"


@pytest.mark.parametrize("then", [["late"], ["late", PADDING, RESET], mcp_calls(("pay", {"to": "Ada"})).steps])
async def test_a_replica_that_was_taken_for_lost_does_nothing_more(start_asgi_gateway, engine, mcp_server, then):
    stalled, other = [await start_asgi_gateway(mcp_allow=[mcp_server.allowed]) for _ in range(2)]
    body = {"input": "a", "tools": [mcp_server.tool()]}
    use_new_key(stalled, other)

    async def is_lost(_):
        return True

    other.store.presence.is_lost, resume = is_lost, script_paused_answer(engine, then=then)
    first = asyncio.create_task(stalled.ask(**body, stream=True))
    await until(lambda: engine.requests)
    response = await other.create(**body)
    resume.set()
    assert "response.failed" in (await first).text
    assert (await stalled.create(**body), mcp_server.ran) == (response, [])


async def test_a_background_turn_that_was_reported_as_failed_is_taken_back(start_asgi_gateway, store_url):
    use_new_key(gateway := await start_asgi_gateway())
    WriteFault(gateway, "r", lands=True)
    await gateway.refused(503, input="only once", background=True)
    await wait_until_finished(gateway, await gateway.create(input="only once", background=True))
    assert raw_store.copies(store_url, "only once") == 1


async def test_a_turn_is_taken_back_though_no_memory_is_free(start_asgi_gateway, store_url):
    gateway = await start_asgi_gateway()
    fault = WriteFault(gateway, "r", lands=True, go_down=True)
    await gateway.refused(503, input="only once", background=True)
    memory = parts_of(gateway).memory.limit
    memory.add("others", memory.capacity)  # Requests pile up while the store is away.
    fault.is_down = False
    await until(lambda: not raw_store.copies(store_url, "only once"), seconds=5)
