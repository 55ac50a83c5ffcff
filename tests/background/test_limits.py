"""The queue's bounds, short retentions, and a store that goes away for a while."""

import asyncio
import contextlib

import pytest

from tests.support import raw_store
from tests.support.api_calls import cancel_response
from tests.support.client import KEY, TENANT_FLAGS, text_of
from tests.support.engine import Answer, script_paused_answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import final_response
from tests.support.streams import stream_path, wait_until_logged

ONE_TENANT = ("--api-key", f"team:{KEY}")


async def test_turns_wait_in_order_beyond_the_bound_and_a_full_queue_is_a_429(start_gateway, engine, store_url):
    gateway = start_gateway("--max-background", 1, "--max-queued", 3, *ONE_TENANT, store=store_url)
    resume = script_paused_answer(engine)
    responses = [await gateway.create(input=text, background=True) for text in "abcd"]
    refusal = await gateway.ask(input="e", background=True)
    assert (refusal.status_code, "retry-after" in refusal.headers) == (429, True)
    await wait_until_logged(gateway, responses[0], "in_progress")
    statuses = [(await gateway.retrieve(response))["status"] for response in responses]
    assert statuses == ["in_progress", "queued", "queued", "queued"]

    waiting = gateway.events(stream_path(responses[1]))
    kinds = [(await anext(waiting))["type"] for _ in range(2)]
    assert kinds == ["response.created", "response.queued"]
    assert (await cancel_response(gateway, responses[1]))["status"] == "cancelled"
    assert [event async for event in waiting][-1]["type"] == "response.incomplete"

    async def finds_room():
        return (await gateway.ask(input="f", background=True)).status_code == 200

    await until(finds_room)
    resume.set()
    await until(lambda: len(engine.requests) == 4)
    assert [request["messages"][0]["content"] for request in engine.requests] == list("acdf")


async def test_a_turn_outlasts_a_short_retention_and_then_its_log_expires_first(start_gateway, engine, store_url):
    gateway = start_gateway("--retention", 7, "--event-retention", 3, store=store_url)
    engine.will(Answer(["slow ", 8, "answer"]))
    response = await gateway.create(input="a", background=True)
    await asyncio.sleep(4)
    assert text_of(final_response(await gateway.all_events(stream_path(response)))) == "slow answer"

    async def refusal():
        return (await gateway.get(stream_path(response))).is_error and await gateway.get(stream_path(response))

    assert (await until(refusal)).json()["error"]["code"] == "events_expired"

    async def is_gone():
        return (await gateway.get(f"/v1/responses/{response['id']}")).status_code == 404

    await until(is_gone)


async def test_a_queued_turn_writes_nothing_and_its_readers_are_kept_alive(serve_gateway, engine, store_url):
    gateway = await serve_gateway(engine, store=store_url, max_background=1, heartbeat=0.05)
    resume = script_paused_answer(engine)
    _, queued = [await gateway.create(input=text, background=True) for text in "ab"]

    def rows():
        return {at: row for at, row in raw_store.contents(store_url).items() if raw_store.turn_of(queued) in at[1]}

    before = rows()
    async with gateway.stream("GET", stream_path(queued)) as reply:
        pieces, seen = reply.aiter_bytes(), b""
        while seen.count(b": keep-alive\n\n") < 8:
            seen += await anext(pieces)
        assert rows() == before
        resume.set()
        seen += b"".join([piece async for piece in pieces])
    assert seen.replace(b": keep-alive\n\n", b"") == (await gateway.get(stream_path(queued))).content
    assert text_of(final_response(await gateway.all_events(stream_path(queued)))) == "ok"


async def test_a_queued_turn_outlasts_a_short_retention(serve_gateway, engine, store_url):
    gateway = await serve_gateway(engine, store=store_url, max_background=1, retention=2, api_key=[f"team:{KEY}"])
    resume = script_paused_answer(engine)
    _, queued = [await gateway.create(input=text, background=True) for text in "ab"]
    async with contextlib.aclosing(gateway.events(stream_path(queued))) as events:
        for _ in range(5):  # The last of these is the third renewal, by when the first rows would have expired.
            await anext(events)
    assert {key[0] for _, key in raw_store.contents(store_url) if raw_store.turn_of(queued) in key} == set("rlj")
    resume.set()
    assert text_of(final_response(await gateway.all_events(stream_path(queued)))) == "ok"


@pytest.fixture
def durable_store_url(request, store_kind, sqlite_url):
    """This test's own store, of each kind in turn, which keeps its data through a restart."""
    return request.getfixturevalue("durable_redis").url if store_kind == "redis" else sqlite_url


@contextlib.contextmanager
def outage(request, store_url):
    if store_url.startswith("sqlite"):
        with raw_store.database(store_url) as db:
            db.execute("BEGIN IMMEDIATE")
            yield
    else:
        (redis := request.getfixturevalue("durable_redis")).kill()
        yield
        redis.start()


async def test_turns_ride_out_a_short_outage_of_the_store(request, start_gateway, engine, durable_store_url):
    gateway = start_gateway(*TENANT_FLAGS, store=durable_store_url)
    responses, resume_events = [], []
    for rest in (["ends meanwhile"], ["goes ", 6, "on"]):
        resume_events.append(script_paused_answer(engine, "It ", then=rest))
        responses.append(await gateway.create(input="a", background=True))
        await wait_until_logged(gateway, responses[-1])
    with outage(request, durable_store_url):
        for resume in resume_events:
            resume.set()
        await asyncio.sleep(5)  # Longer than any one write waits.
    await until(gateway.server.is_ready)
    for response, text in zip(responses, ("It ends meanwhile", "It goes on"), strict=True):
        done = await wait_until_finished(gateway, response)
        assert (done["status"], text_of(done)) == ("completed", text)
        assert final_response(await gateway.all_events(stream_path(response))) == done
