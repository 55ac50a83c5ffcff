"""`vllm serve --middleware proxy.ResponsesMiddleware`, where the gateway runs on vLLM's Python 3.12."""

import json

import pytest
import redis
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.real_engines.servers import CACHE_BLOCK, ENGINE_KEY
from tests.real_engines.steps import LONG_QUESTION, SHORT, cancel_a_background_turn, hang_up_on_a_stream, system
from tests.support.client import WEATHER, Client, after, assistant, function_output, text_of, user
from tests.support.shapes import TERMINAL, final_response

pytestmark = pytest.mark.parametrize("real_engine", ["vllm"], indirect=True)


@pytest.fixture
async def client(real_engine):
    """A client of vLLM's own port."""
    async with Client(real_engine.url, ENGINE_KEY) as client:
        yield client


def open_socket(engine, key):
    url = f"ws{engine.url.removeprefix('http')}/v1/responses"
    return connect(url, additional_headers={"authorization": f"Bearer {key}"}, proxy=None)


async def turn_over(socket, **body):
    await socket.send(json.dumps({"type": "response.create", **body}))
    events = [json.loads(await socket.recv())]
    while events[-1]["type"] not in (*TERMINAL, "error"):
        events.append(json.loads(await socket.recv()))
    return final_response(events)


async def test_a_response_is_stored_and_deleted(sdk, client):
    # vLLM's own Responses API stores nothing unless it is told to, and has no route that deletes.
    response = await sdk.responses.create(**SHORT, input="What is the capital of France?")
    assert "Paris" in response.output_text
    assert (await sdk.responses.retrieve(response.id)).output == response.output

    await sdk.responses.delete(response.id)
    assert (await client.get(f"/v1/responses/{response.id}")).status_code == 404


async def test_a_stream_carries_reasoning_and_text(client, real_engine):
    response = await client.stream_to_end(input="Where?", **real_engine.reasoning("Let me see.", "Paris."))

    reasoning, _ = response["output"]
    assert (reasoning["summary"][0]["text"], text_of(response)) == ("Let me see.", "Paris.")
    assert reasoning["encrypted_content"]


async def test_a_chain_reuses_the_cache(client, real_engine):
    first = await client.create(**SHORT, instructions="Count on.", input=LONG_QUESTION)
    second = await client.create(**SHORT, **after(first), instructions="Count on.", input="Go on.")

    history = [system("Count on."), user(LONG_QUESTION), assistant(text_of(first)), user("Go on.")]
    assert second["usage"]["input_tokens"] == real_engine.count_tokens(*history)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - CACHE_BLOCK


async def test_a_websocket_carries_a_call_and_its_result(real_engine):
    calling = real_engine.saying('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    async with open_socket(real_engine, ENGINE_KEY) as socket:
        first = await turn_over(socket, model="m", tools=[WEATHER], input="How is Oslo?", **calling)
        [call] = first["output"]
        result = [function_output(call["call_id"])]
        second = await turn_over(socket, model="m", input=result, **after(first), **real_engine.saying("Sunny."))

    assert (call["name"], json.loads(call["arguments"]), text_of(second)) == ("weather", {"city": "Oslo"}, "Sunny.")


async def test_a_background_turn_can_be_followed_to_its_end(client, real_engine):
    queued = await client.create(input="Hello.", background=True, **real_engine.saying("Good day."))
    response = final_response(await client.all_events(f"/v1/responses/{queued['id']}?stream=true"))

    assert (response["status"], text_of(response)) == ("completed", "Good day.")
    assert await client.retrieve(queued) == response


async def test_leaving_and_cancelling_stop_the_engine(client, real_engine):
    assert (await hang_up_on_a_stream(client, real_engine))["status"] == "cancelled"
    assert (await cancel_a_background_turn(client, real_engine))["status"] == "cancelled"


@pytest.mark.parametrize("key", ["wrong-key", None])
async def test_vllms_key_guards_turns_and_stored_responses(client, real_engine, key):
    stored = await client.create(input="Hello.", **real_engine.saying("Hi."))
    path = f"/v1/responses/{stored['id']}"

    async with client.with_key(key) as stranger:
        await stranger.refused(401, input="Hello.")
        for method, route in [("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)]:
            assert (await stranger.request(method, route)).status_code == 401
        assert (await stranger.post("/v1/conversations", json={})).status_code == 401
    assert await client.retrieve(stored) == stored


async def test_vllms_key_guards_the_websocket(real_engine):
    with pytest.raises(InvalidStatus) as refusal:
        await open_socket(real_engine, "wrong-key")

    assert refusal.value.response.status_code in (401, 403)


async def test_a_large_turn_is_compressed_and_read_back(client, standalone_gateway, redis_server):
    text = "".join(f"Line {number} of a long and repetitive document.\n" for number in range(20_000))
    with redis.Redis.from_url(redis_server.url) as store:
        before = store.info("stats")["total_net_input_bytes"]
        response = await client.create(input=text, generate=False)
        assert 0 < store.info("stats")["total_net_input_bytes"] - before < len(text) / 4

    # The standalone gateway has no copy in memory, and reads on its own Python what was written on 3.12.
    async with Client(standalone_gateway.url, ENGINE_KEY) as other:
        for reader in (client, other):
            [item] = (await reader.ok("GET", f"/v1/responses/{response['id']}/input_items"))["data"]
            assert item["content"][0]["text"] == text
