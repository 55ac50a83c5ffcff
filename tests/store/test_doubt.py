"""A write that fails in doubt is either found to have been made, or taken back."""

import asyncio
import signal

import pytest

from proxy.store import doubt
from proxy.turn import turn
from tests.support import raw_store
from tests.support.client import WEATHER, user
from tests.support.conversations import Conversation
from tests.support.engine import Answer, call
from tests.support.processes import until
from tests.support.store_spies import WriteFault


async def texts(talk):
    items = (await talk.client.ok("GET", f"{talk.path}/items?order=asc"))["data"]
    return [item["content"][0]["text"] if "content" in item else item["type"] for item in items]


async def wait_for_texts(talk, expected):
    async def it_has():
        return await texts(talk) == expected

    await until(it_has)


@pytest.mark.parametrize("lands", [False, True])
async def test_a_store_that_comes_back_in_time_costs_no_turn_and_doubles_none(start_asgi_gateway, lands):
    talk = await Conversation.start(gateway := await start_asgi_gateway())
    for write in (lambda: gateway.create(input="a", conversation=talk.id), lambda: talk.add(user("b"))):
        fault, writing = WriteFault(gateway, "i", lands=lands, go_down=True), asyncio.create_task(write())
        await until(lambda fault=fault: fault.is_down)
        fault.is_down = False
        await writing
    assert await texts(talk) == ["a", "ok", "b"]


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("write", ["json", "stream", "items"])
async def test_a_write_reported_as_failed_never_joins(start_asgi_gateway, engine, store_url, monkeypatch, write, lands):
    monkeypatch.setattr(doubt, "PATIENCE_SECONDS", 0)
    gateway, other = await start_asgi_gateway(), await start_asgi_gateway()
    talk = await Conversation.start(other, user("a"))
    engine.default = Answer([call("weather")], "tool_calls")
    fault, body = WriteFault(gateway, "i", lands=lands, go_down=True), {"tools": [WEATHER], "conversation": talk.id}
    if write == "items":
        assert (await gateway.post(f"{talk.path}/items", json={"items": [user("doubtful")]})).status_code == 503
    elif write == "json":
        await gateway.refused(503, input="doubtful", **body)
    else:
        assert (await gateway.stream_to_end(input="doubtful", **body))["status"] == "failed"
    await talk.add(user("b"))
    fault.is_down = False
    await until(lambda: not raw_store.copies(store_url, "doubtful"))
    await other.create(input="c", **body)
    assert (engine.said, await texts(talk)) == ([("user", "a\n\nb\n\nc")], ["a", "b", "c", "function_call"])


async def test_a_turn_whose_client_gave_up_on_a_stalled_store_is_taken_back(serve_gateway, engine, monkeypatch):
    monkeypatch.setattr(turn, "_STALL_SECONDS", 0)
    left, real_write = asyncio.Event(), turn.Recorder.write
    talk = await Conversation.start(gateway := await serve_gateway(engine))

    async def stalled_write(*arguments):
        await real_write(*arguments)
        await left.wait()

    monkeypatch.setattr(turn.Recorder, "write", stalled_write)
    leaving = asyncio.create_task(gateway.create(input="a", conversation=talk.id))
    await wait_for_texts(talk, ["a", "ok"])
    leaving.cancel()
    await asyncio.gather(leaving, return_exceptions=True)
    await gateway.get("/health")  # By now the gateway has seen the other connection close.
    left.set()
    await wait_for_texts(talk, [])


@pytest.mark.parametrize("sdk_timeout", [60, 3])
async def test_a_stall_of_redis_never_doubles_a_turn(start_gateway, engine, volatile_redis, resume_event, sdk_timeout):
    async with start_gateway(store=volatile_redis.url) as gateway, gateway.sdk() as sdk:
        talk = await Conversation.start(gateway)
        engine.default = Answer([resume_event, call("weather")], "tool_calls")
        create = sdk.with_options(max_retries=4, timeout=sdk_timeout).responses.create
        asking = asyncio.create_task(create(model="m", input="a", tools=[WEATHER], conversation=talk.id))
        await until(lambda: engine.requests)
        volatile_redis.process.send_signal(signal.SIGSTOP)
        resume_event.set()
        await asyncio.sleep(7)  # The fault itself: longer than a command may take.
        volatile_redis.process.send_signal(signal.SIGCONT)
        response = await asking
        await wait_for_texts(talk, ["a", "function_call"])
        assert (await talk.items())[1]["id"] == response.output[0].id
