"""A background turn belongs to no connection and no replica."""

import asyncio
import resource

import aiohttp
import pytest
from redis import Redis

from tests.support import raw_store
from tests.support.api_calls import cancel
from tests.support.client import KEY, OTHER_KEY, WEATHER, after, text_of
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, held, thought
from tests.support.polling import finished
from tests.support.processes import until
from tests.support.shapes import final_response
from tests.support.streams import logged, read_until, stream_of

ORDER = ["queued", "in_progress", "completed"]


async def test_it_is_queued_at_once_and_its_status_only_moves_forward(one, two, engine):
    gate = held(engine, "slow ")
    response = await one.create(input="a", instructions="Long. " * 200, background=True)
    assert (response["status"], response["background"], response["output"]) == ("queued", True, [])
    seen = []
    while seen[-1:] != ["completed"]:
        seen += [(polled := await client.retrieve(response))["status"] for client in (one, two)]
        if "in_progress" in seen:
            gate.set()
    assert seen == sorted(seen, key=ORDER.index)
    assert (text_of(polled), polled["usage"]["total_tokens"]) == ("slow done", 15)
    assert (polled["instructions"], polled["created_at"]) == (response["instructions"], response["created_at"])


async def test_it_can_be_chained_on_only_once_it_has_finished(one, two, engine):
    gate = held(engine)
    response = await one.create(input="a", background=True)
    error = await two.refused(input="b", **after(response))
    assert (error["param"], "still running" in error["message"]) == ("previous_response_id", True)
    gate.set()
    await finished(two, response)
    await two.create(input="b", **after(response))
    assert engine.said == [("user", "a"), ("assistant", "done"), ("user", "b")]


async def test_every_starting_point_gives_exactly_the_rest_of_the_first_stream(one, two, engine):
    gate = held(engine, thought("Hm."), "one\n\nevent: two\u2028", then=["three", 0.1, call("weather")])
    stream = one.events(input="a", tools=[WEATHER], background=True)
    first = await read_until(stream, "output_text.delta")
    response = first[0]["response"]
    live = [asyncio.create_task(two.all_events(stream_of(response, start))) for start in range(len(first) + 3)]
    gate.set()
    first += [event async for event in stream]
    assert final_response(first) == await two.retrieve(response)
    assert await two.all_events(stream_of(response)) == first
    for start, follower in enumerate(live):
        assert await follower == first[start + 1 :]
    for start in range(len(first) + 2):
        assert await two.all_events(stream_of(response, start)) == first[start + 1 :]


async def test_the_sdk_resumes_through_another_replica_after_its_connection_is_gone(one, two, engine):
    gate = held(engine, "one ", then=["two ", "three"])
    stream = one.events(input="a", background=True)
    seen = await read_until(stream, "output_text.delta")
    await stream.aclose()
    place = {"response_id": seen[0]["response"]["id"], "starting_after": seen[-1]["sequence_number"]}
    async with two.sdk() as sdk, sdk.responses.stream(**place) as resumed:
        gate.set()
        assert "".join([event.delta async for event in resumed if event.type.endswith(".delta")]) == "two three"
        assert (await resumed.get_final_response()).output_text == "one two three"
    assert not engine.abandoned


async def test_a_long_answer_is_logged_in_batches(one, two, engine, store):
    engine.will(Answer([f"{number} " for number in range(5000)]))
    response = await finished(one, await one.create(input="a", background=True))
    events = await two.all_events(stream_of(response))
    assert "".join(event.get("delta", "") for event in events) == text_of(response)
    (entries,) = (
        pieces for (_, key), pieces in raw_store.contents(store).items() if key == f"l{raw_store.turn_of(response)}"
    )
    assert len(entries) < len(events) / 10


@pytest.mark.parametrize("answer", [Refusal(400), Answer(["half", PADDING, RESET])], ids=["refusal", "reset"])
async def test_an_engine_failure_is_a_failed_response(one, two, engine, answer):
    engine.will(answer)
    response = await one.create(input="a", background=True)
    failed = final_response(await two.all_events(stream_of(response)))
    assert (failed["status"], failed) == ("failed", await two.retrieve(response))


async def test_many_cancels_at_once_agree_stop_the_engine_and_keep_what_was_said(one, two, engine):
    held(engine, thought("Hm."), "so far")
    stream = one.events(input="a", background=True)
    seen = await read_until(stream, "output_text.delta")
    cancelled, *others = await asyncio.gather(*(cancel(client, seen[0]["response"]) for client in [two, one] * 5))
    await until(lambda: engine.abandoned)
    seen += [event async for event in stream]
    assert (cancelled["status"], text_of(cancelled), seen[-1]["type"]) == ("cancelled", "so far", "response.incomplete")
    assert [*others, final_response(seen), await cancel(one, cancelled)] == [cancelled] * 11
    await two.create(input="b", **after(cancelled))
    assert engine.said == [("user", "a"), ("assistant", "so far"), ("user", "b")]


async def test_a_cancel_from_another_replica_stops_a_silent_engine(one, two, engine):
    held(engine)
    response = await one.create(input="a", background=True)
    await until(lambda: engine.requests)
    await cancel(two, response)
    await until(lambda: engine.abandoned, 10)  # Sooner than the heartbeat, whose write would also find out.


async def test_a_cancel_that_races_the_end_leaves_one_outcome(one, two, engine):
    engine.default = Answer(["a", 0.06, "b"])

    async def race(delay):
        response = await one.create(input="a", background=True)
        await asyncio.sleep(delay)
        outcome = await cancel(two, response)
        assert final_response(await one.all_events(stream_of(response))) == outcome == await one.retrieve(response)

    await asyncio.gather(*(race(step / 100) for step in range(25)))


async def test_a_finished_response_stays_as_it_is_and_a_foreground_one_is_refused(one):
    done = await finished(one, await one.create(input="a", background=True))
    assert await cancel(one, done) == done
    plain = await one.create(input="a")
    assert (await one.post(f"/v1/responses/{plain['id']}/cancel")).status_code == 400
    assert (await one.get(stream_of(plain))).json()["error"]["param"] == "stream"
    assert (await one.get(stream_of(done, "x"))).json()["error"]["param"] == "starting_after"
    assert (await one.refused(input="a", background=True, store=False))["param"] == "store"
    assert (await one.refused(input="a", background=True, tool_choice="required"))["param"] == "tool_choice"


async def test_deleting_a_running_turn_stops_it_ends_its_followers_and_erases_its_log(one, two, engine, store):
    held(engine, "erasable answer")
    stream = one.events(input="erasable question", instructions="erasable rule " * 99, background=True)
    response = (await read_until(stream, "output_text.delta"))[0]["response"]
    assert raw_store.copies(store, "erasable")
    await two.ok("DELETE", f"/v1/responses/{response['id']}")
    assert [event async for event in stream][-1]["response"]["status"] == "cancelled"
    await until(lambda: engine.abandoned)
    assert (await one.get(stream_of(response))).status_code == 404
    assert not raw_store.copies(store, "erasable")


async def test_another_tenant_can_neither_see_follow_nor_stop_it(one, engine):
    gate = held(engine)
    response = await one.create(input="a", background=True)
    path = f"/v1/responses/{response['id']}"
    async with one.with_key(OTHER_KEY) as other:
        for attempt in (
            other.get(path),
            other.get(stream_of(response)),
            other.post(f"{path}/cancel"),
            other.delete(path),
        ):
            assert (await attempt).status_code == 404
    gate.set()
    assert (await finished(one, response))["status"] == "completed"


async def test_a_thousand_followers_share_a_few_connections(one, two, engine, store):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    gate = held(engine, "a")
    response = await one.create(input="a", background=True)
    await logged(one, response)
    headers = {"authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(two.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        followers = await asyncio.gather(*(session.get(stream_of(response)) for _ in range(1000)))
        if store.startswith("redis"):
            with Redis.from_url(store) as redis:
                assert len(redis.client_list()) < 150
                assert len(redis.client_list("pubsub")) <= 2
        gate.set()
        streams = set(await asyncio.gather(*(follower.read() for follower in followers)))
    assert streams == {(await one.get(stream_of(response))).content}
