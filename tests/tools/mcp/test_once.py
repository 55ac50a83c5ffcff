"""An approval runs its tool once, however and wherever it is repeated."""

import asyncio
from hashlib import sha256

import pytest

from proxy.store import presence
from proxy.wire.codec import encode
from tests.support import raw_store
from tests.support.api_calls import cancel_response
from tests.support.client import OTHER_KEY, TENANT_FLAGS, after, items_of, text_of, user
from tests.support.conversations import Conversation
from tests.support.engine import RESET, Answer, Refusal, script_paused_answer
from tests.support.mcp_server import approval_of, mcp_calls
from tests.support.polling import wait_for_status, wait_until_finished
from tests.support.processes import until
from tests.support.store_spies import WriteFault
from tests.support.streams import read_until
from tests.support.websocket import last_frame, open_websocket, send_turn

RESULT = "shipped to adA"


@pytest.fixture
def ask(engine, mcp_server):
    """Has the model ask to ship. Returns that response, and the body of the request that approves it."""

    async def ask(client, way="chain", *more_calls, to="Ada", **body):
        tools = [mcp_server.tool(require_approval="always")]
        if way == "conversation":
            body["conversation"] = (await Conversation.start(client)).id
        engine.will(mcp_calls(("ship", {"to": to}), *more_calls))
        first = await client.create(input="a", tools=tools, **body)
        answers = [approval_of(request) for request in items_of(first, "mcp_approval_request")]
        if way == "replay":
            answers = [user("a"), *first["output"], *answers]
        return first, {"input": answers, "tools": tools} | body | (after(first) if way == "chain" else {})

    return ask


@pytest.fixture
def start_with_tools(start_asgi_gateway, mcp_server):
    return lambda **settings: start_asgi_gateway(mcp_allow=[mcp_server.allowed], **settings)


def results(response):
    return [call["output"] or call["error"]["message"] for call in items_of(response, "mcp_call")]


def conversation_of(client, body):
    return Conversation(client, {"id": body["conversation"]})


async def types_in(client, body):
    return [item["type"] for item in await conversation_of(client, body).items()][3:]


@pytest.mark.parametrize("way", ["chain", "replay", "conversation"])
async def test_repeats_at_once_and_later_all_get_the_one_result(replica_a, replica_b, mcp_server, ask, way):
    _, body = await ask(replica_a, way)
    first = asyncio.create_task(replica_a.create(**body))
    await until(lambda: mcp_server.ran)
    waiting = replica_b.events(**body)
    await anext(waiting)
    background = await replica_a.create(**body, background=True)
    mcp_server.shipped = True
    replies = [await first, [event async for event in waiting][-1]["response"], await replica_b.stream_to_end(**body)]
    replies.append(await wait_until_finished(replica_b, background))
    assert [(results(reply), text_of(reply)) for reply in replies] == [([RESULT], "ok")] * 4
    assert mcp_server.ran == ["ship Ada"]
    if way == "conversation":
        assert await types_in(replica_a, body) == ["mcp_approval_response", "mcp_call", "message"]


async def test_the_result_is_recorded_before_the_model_is_asked(replica_a, replica_b, engine, mcp_server, ask):
    _, body = await ask(replica_a)
    mcp_server.shipped, resume = True, script_paused_answer(engine)
    slow = asyncio.create_task(replica_a.create(**body))
    await until(lambda: len(engine.requests) == 2)
    assert results(await replica_b.create(**body)) == [RESULT]
    resume.set()
    assert (results(await slow), mcp_server.ran) == ([RESULT], ["ship Ada"])


@pytest.mark.parametrize("way", ["chain", "conversation"])
async def test_a_client_that_leaves_does_not_abort_the_call(replica_a, replica_b, engine, mcp_server, ask, way):
    _, body = await ask(replica_a, way)
    leaving = asyncio.create_task(replica_a.create(**body))
    await until(lambda: mcp_server.ran)
    leaving.cancel()
    retry = replica_b.events(**body)
    await anext(retry)
    mcp_server.shipped = True
    response = [event async for event in retry][-1]["response"]
    assert (results(response), text_of(response), mcp_server.ran) == ([RESULT], "ok", ["ship Ada"])
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", RESULT)]
    if way == "conversation":
        assert await types_in(replica_a, body) == ["mcp_approval_response", "mcp_call", "message"]


@pytest.mark.parametrize("way", ["chain", "conversation"])
async def test_the_sdk_retries_an_approval_whose_engine_failed(replica_a, engine, mcp_server, ask, way):
    _, body = await ask(replica_a, way)
    mcp_server.shipped = True
    engine.will(Answer(["half"], finish=None), Refusal(500))
    async with replica_a.sdk() as sdk:
        response = (await sdk.with_options(max_retries=2).responses.create(model="m", **body)).to_dict()
    assert (results(response), mcp_server.ran) == ([RESULT], ["ship Ada"])
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", RESULT)]


@pytest.mark.parametrize("way", ["chain", "conversation"])
async def test_a_cancel_does_not_abort_the_call(replica_a, replica_b, engine, mcp_server, ask, way):
    _, body = await ask(replica_a, way)
    background = await replica_a.create(**body, background=True)
    await until(lambda: mcp_server.ran)
    assert (await cancel_response(replica_b, background))["status"] == "cancelled"
    mcp_server.shipped = True
    assert (results(await replica_b.create(**body)), mcp_server.ran) == ([RESULT], ["ship Ada"])
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", RESULT)]


async def test_a_cancel_ends_a_turn_whose_replica_has_added_the_call_first(start_with_tools, engine, mcp_server, ask):
    owner, other = await start_with_tools(), await start_with_tools()
    _, body = await ask(owner, "conversation")
    mcp_server.shipped = True
    script_paused_answer(engine)
    background = await owner.create(**body, background=True)
    await until(lambda: len(engine.requests) == 2)
    logged_events = other.store.jobs.logged_events

    async def calls():
        items = (await owner.ok("GET", f"/v1/conversations/{body['conversation']}/items"))["data"]
        return [item["output"] for item in items if item["type"] == "mcp_call"]

    async def read_slowly(claim):
        await until(calls)
        return await logged_events(claim)

    other.store.jobs.logged_events = read_slowly
    async with asyncio.timeout(10):
        assert (await cancel_response(other, background))["status"] == "cancelled"
    assert await calls() == [RESULT]


async def test_a_denial_does_not_hide_that_the_call_ran(replica_a, replica_b, engine, mcp_server, ask):
    first, body = await ask(replica_a)
    approving = asyncio.create_task(replica_a.create(**body))
    await until(lambda: mcp_server.ran)
    denying = replica_b.events(input=[body["input"][0] | {"approve": False}], **after(first))
    await anext(denying)
    mcp_server.shipped = True
    await approving
    assert results([event async for event in denying][-1]["response"]) == [RESULT]
    await replica_b.create(input=[body["input"][0] | {"approve": False}], **after(first))
    assert (engine.said[-1], mcp_server.ran) == (("tool", RESULT), ["ship Ada"])


async def test_another_tenant_never_gets_the_result(replica_a, mcp_server, ask):
    _, body = await ask(replica_a, "replay")
    mcp_server.shipped = True
    await replica_a.create(**body)
    async with replica_a.with_key(OTHER_KEY) as other:
        await other.create(**body)
    assert mcp_server.ran == ["ship Ada"] * 2


async def test_an_unstored_result_is_not_kept(replica_a, replica_b, engine, mcp_server, ask, replica_store_url):
    _, body = await ask(replica_a, "replay", to="Unstored", store=False)
    mcp_server.shipped = True
    assert results(await replica_a.create(**body)) == ["shipped to derotsnU"]
    assert "the tool ran" in results(await replica_b.create(**body))[0]
    assert ("the tool ran" in engine.said[-1][1], len(mcp_server.ran)) == (True, 1)
    assert not raw_store.copies(replica_store_url, "derotsnU") + raw_store.copies(replica_store_url, "Unstored")


@pytest.mark.parametrize("deleted", ["response", "asking response", "item", "conversation", "running response"])
async def test_a_deletion_erases_the_result_and_runs_nothing_again(replica_a, engine, mcp_server, ask, deleted):
    first, body = await ask(replica_a, "conversation" if deleted in ("item", "conversation") else "chain")
    mcp_server.shipped, resume = True, script_paused_answer(engine, "so far")
    stream = replica_a.events(**body)
    running = (await read_until(stream, "output_text.delta"))[0]["response"]
    if deleted == "running response":
        assert (await replica_a.delete(f"/v1/responses/{running['id']}")).status_code == 404
    resume.set()
    second = [event async for event in stream][-1]["response"]
    if deleted == "item":
        await conversation_of(replica_a, body).remove(items_of(second, "mcp_call")[0])
    elif deleted == "conversation":
        await replica_a.ok("DELETE", conversation_of(replica_a, body).path)
    elif deleted != "running response":
        await replica_a.ok("DELETE", f"/v1/responses/{(second if deleted == 'response' else first)['id']}")
    repeat = await replica_a.create(input=[user("a"), *first["output"], *body["input"]], tools=body["tools"])
    assert ("was not kept" in results(repeat)[0], mcp_server.ran) == (True, ["ship Ada"])


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("way", ["chain", "conversation"])
async def test_a_claim_that_fails_runs_nothing_and_spends_nothing(start_with_tools, mcp_server, ask, way, lands):
    gateway, mcp_server.shipped = await start_with_tools(), True
    _, body = await ask(gateway, way, ("add", {"a": 1, "b": 2}))
    WriteFault(gateway, "a", lands=lands, in_doubt=lands)
    reply = await gateway.ask(**body)
    assert (reply.status_code, "x-should-retry" in reply.headers, mcp_server.ran) == (503, False, [])
    assert results(await gateway.create(**body)) == [RESULT, "3"]


async def test_an_approval_that_may_have_outlived_its_record_is_refused(start_with_tools, mcp_server, ask, store_url):
    gateway, mcp_server.shipped = await start_with_tools(retention=2), True
    _, body = await ask(gateway, "replay", store=False)
    await gateway.ask(**body)

    async def is_refused():
        return (await gateway.ask(**body)).status_code == 400

    await until(is_refused)
    assert (await gateway.refused(**body))["code"] == "approval_expired"
    assert len(mcp_server.ran) <= 1


async def test_an_approval_from_before_ids_had_a_time_runs_once(replica_a, mcp_server, ask):
    first, body = await ask(replica_a, "replay")
    request, mcp_server.shipped = first["output"][-1], True
    facts = [request["id"][:-8], "desk", body["tools"][0]["server_url"], request["name"], request["arguments"]]
    old = request | {"id": facts[0] + sha256(encode(facts)).hexdigest()[:8]}
    body["input"][-2:] = [old, approval_of(old)]
    assert [results(await replica_a.create(**body)) for _ in range(2)] == [[RESULT]] * 2
    assert mcp_server.ran == ["ship Ada"]


async def test_only_a_lost_replica_leaves_the_outcome_unknown(
    start_gateway, start_with_tools, engine, mcp_server, ask, store_url, monkeypatch
):
    monkeypatch.setattr(presence, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(presence, "LOST_AFTER_SECONDS", 0.2)
    survivor = await start_with_tools()
    async with start_gateway(*TENANT_FLAGS, "--mcp-allow", mcp_server.allowed, store=store_url) as doomed:
        _, body = await ask(doomed, "conversation")
        call = asyncio.create_task(doomed.ask(**body))
        await until(lambda: mcp_server.ran)
        doomed.server.kill()
        await asyncio.gather(call, return_exceptions=True)
    assert "outcome is unknown" in results(await survivor.create(**body))[0]
    assert ("outcome is unknown" in engine.said[-1][1], mcp_server.ran) == (True, ["ship Ada"])


async def test_a_drain_waits_for_a_call_whose_client_has_left(start_gateway, serve_gateway, engine, mcp_server, ask):
    staying = await serve_gateway(engine, mcp_allow=[mcp_server.allowed])
    async with start_gateway("--mcp-allow", mcp_server.allowed, "--drain-delay", 0) as stopping:
        _, body = await ask(stopping)
        stream = stopping.events(**body)
        await read_until(stream, "mcp_call.in_progress")
        await until(lambda: mcp_server.ran)
        await stream.aclose()
        stopping.server.process.terminate()
        await wait_for_status(stopping, "/ready", 503)
    mcp_server.shipped = True
    assert (results(await staying.create(**body)), mcp_server.ran) == ([RESULT], ["ship Ada"])


async def test_a_repeat_over_a_websocket_gets_the_result(replica_a, replica_b, mcp_server, ask):
    _, body = await ask(replica_a)
    async with open_websocket(replica_a) as socket:
        await send_turn(socket, **body)
        await until(lambda: mcp_server.ran)
    async with open_websocket(replica_b) as socket:
        await send_turn(socket, **body)
        await socket.recv()
        mcp_server.shipped = True
        assert (results((await last_frame(socket))["response"]), mcp_server.ran) == ([RESULT], ["ship Ada"])


# What ran is on record, with or without an approval


PAY = mcp_calls(("pay", {"to": "Ada"}))
BREAKS_OFF = Answer(["half"], finish=None)


@pytest.mark.parametrize("end", ["json", "stream", "background", "cancel", "leave"])
async def test_a_conversation_keeps_what_ran_and_a_retry_doubles_nothing(replica_a, replica_b, engine, mcp_server, end):
    talk = await Conversation.start(replica_a, user("hello"))
    body = {"input": "a", "tools": [mcp_server.tool()], "conversation": talk.id}
    engine.will(PAY, Answer(["half", 50]) if end in ("cancel", "leave") else BREAKS_OFF)
    if end == "json":
        await replica_a.refused(502, **body)
    elif end in ("stream", "background"):
        assert (await replica_a.stream_to_end(**body, background=end == "background"))["status"] == "failed"
    else:
        stream = replica_a.events(**body, background=end == "cancel")
        response = (await read_until(stream, "output_text.delta"))[0]["response"]
        await stream.aclose()
        if end == "cancel":
            await cancel_response(replica_b, response)
        await wait_until_finished(replica_b, response, through_errors=True)
    recorded = ["message", "message", "mcp_list_tools", "mcp_call"]
    assert [item["type"] for item in await talk.items()] == recorded

    engine.will(mcp_calls(("add", {"a": 1, "b": 2})), BREAKS_OFF)
    await replica_b.refused(502, **body)
    retry = await replica_b.stream_to_end(**body)
    assert (results(retry), mcp_server.ran) == (["paid Ada", "3"], ["pay Ada", "add"])
    said = [("user", "hello\n\na"), ("assistant", ""), ("tool", "paid Ada"), ("assistant", ""), ("tool", "3")]
    assert engine.said == said
    assert [item["type"] for item in await talk.items()] == [*recorded, "mcp_call", "message"]
    await replica_a.create(input="b", **after(retry))
    assert engine.said == [*said, ("assistant", "ok"), ("user", "b")]
    await replica_a.create(**body)  # The same words, once they have been answered, are a new turn.
    assert engine.said == [*said, ("assistant", "ok"), ("user", "a")]


@pytest.mark.parametrize("way", ["chain", "conversation"])
async def test_the_next_turn_sees_what_a_failed_one_ran(replica_a, replica_b, engine, mcp_server, way):
    body = {"tools": [mcp_server.tool()]}
    if way == "conversation":
        body["conversation"] = (await Conversation.start(replica_a)).id
    engine.will(PAY, Refusal(500))
    failed = await replica_a.stream_to_end(input="a", **body)
    assert (failed["status"], results(await replica_b.retrieve(failed))) == ("failed", ["paid Ada"])
    await replica_b.create(input="b", **body | (after(failed) if way == "chain" else {}))
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", "paid Ada"), ("user", "b")]


@pytest.mark.parametrize("background", [False, True])
async def test_a_failure_is_stored_though_its_conversation_is_gone(replica_a, engine, mcp_server, background):
    talk = await Conversation.start(replica_a)
    engine.will(PAY)
    resume = script_paused_answer(engine, "half", then=[RESET])
    stream = replica_a.events(input="a", tools=[mcp_server.tool()], conversation=talk.id, background=background)
    response = (await read_until(stream, "output_text.delta"))[0]["response"]
    await replica_a.ok("DELETE", talk.path)
    resume.set()
    assert [event async for event in stream][-1]["type"] == "response.failed"
    assert results(await replica_a.retrieve(response)) == ["paid Ada"]


@pytest.mark.parametrize("answered", [False, True])
async def test_what_ran_joins_once_the_store_is_back(start_with_tools, engine, mcp_server, answered, monkeypatch):
    monkeypatch.setattr("proxy.store.doubt.PATIENCE_SECONDS", 0)
    gateway = await start_with_tools()
    talk = await Conversation.start(gateway)
    engine.will(PAY, Answer(["ok"]) if answered else BREAKS_OFF)
    fault = WriteFault(gateway, "i", lands=answered, go_down=True)
    await gateway.refused(503 if answered else 502, input="a", tools=[mcp_server.tool()], conversation=talk.id)
    fault.is_down = False

    async def has_only_what_ran():
        items = (await gateway.ok("GET", f"{talk.path}/items?order=asc"))["data"]
        return [item["type"] for item in items] == ["message", "mcp_list_tools", "mcp_call"]

    await until(has_only_what_ran)


async def test_the_same_words_after_a_turn_that_ended_on_a_call_are_a_new_turn(replica_a, engine, mcp_server):
    talk = await Conversation.start(replica_a)
    body = {"input": "again", "tools": [mcp_server.tool()], "conversation": talk.id, "stop": ["."]}
    engine.will(PAY, Answer([]))  # With `stop`, an empty answer stands.
    assert (await replica_a.create(**body))["output"][-1]["type"] == "mcp_call"
    assert [item["type"] for item in (await replica_a.create(**body))["output"]] == ["message"]
    assert engine.said[-1] == ("user", "again")
