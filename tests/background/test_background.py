"""A background turn belongs to no connection and no replica."""

import asyncio
import resource

import aiohttp
import pytest
from redis import Redis

from tests.support import raw_store
from tests.support.api_calls import cancel_response
from tests.support.client import KEY, OTHER_KEY, WEATHER, after, text_of
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, script_paused_answer, thought
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import final_response
from tests.support.streams import read_until, stream_path, wait_until_logged

ORDER = ["queued", "in_progress", "completed"]


async def test_it_is_queued_at_once_and_its_status_only_moves_forward(replica_a, replica_b, engine):
    resume = script_paused_answer(engine, "slow ")
    response = await replica_a.create(input="a", instructions="Long. " * 200, background=True)
    assert (response["status"], response["background"], response["output"]) == ("queued", True, [])
    seen = []
    while seen[-1:] != ["completed"]:
        seen += [(polled := await client.retrieve(response))["status"] for client in (replica_a, replica_b)]
        if "in_progress" in seen:
            resume.set()
    assert seen == sorted(seen, key=ORDER.index)
    assert (text_of(polled), polled["usage"]["total_tokens"]) == ("slow done", 15)
    assert (polled["instructions"], polled["created_at"]) == (response["instructions"], response["created_at"])


async def test_it_can_be_chained_on_only_once_it_has_finished(replica_a, replica_b, engine):
    resume = script_paused_answer(engine)
    response = await replica_a.create(input="a", background=True)
    error = await replica_b.refused(input="b", **after(response))
    assert (error["param"], "still running" in error["message"]) == ("previous_response_id", True)
    resume.set()
    await wait_until_finished(replica_b, response)
    await replica_b.create(input="b", **after(response))
    assert engine.said == [("user", "a"), ("assistant", "done"), ("user", "b")]


async def test_every_starting_point_gives_exactly_the_rest_of_the_first_stream(replica_a, replica_b, engine):
    resume = script_paused_answer(
        engine, thought("Hm."), "one\n\nevent: two\u2028", then=["three", 0.1, call("weather")]
    )
    stream = replica_a.events(input="a", tools=[WEATHER], background=True)
    first = await read_until(stream, "output_text.delta")
    response = first[0]["response"]
    live = [asyncio.create_task(replica_b.all_events(stream_path(response, start))) for start in range(len(first) + 3)]
    resume.set()
    first += [event async for event in stream]
    assert final_response(first) == await replica_b.retrieve(response)
    assert await replica_b.all_events(stream_path(response)) == first
    for start, follower in enumerate(live):
        assert await follower == first[start + 1 :]
    for start in range(len(first) + 2):
        assert await replica_b.all_events(stream_path(response, start)) == first[start + 1 :]


async def test_a_reader_that_is_past_the_end_of_a_cancelled_turns_log_still_gets_its_ending(replica_a, engine):
    """Redis can lose events that a reader has had, as in a power cut."""
    script_paused_answer(engine)
    response = await replica_a.create(input="a", background=True)
    await replica_a.ok("POST", f"/v1/responses/{response['id']}/cancel")
    last = (await replica_a.all_events(stream_path(response)))[-1]["sequence_number"]
    assert await replica_a.all_events(stream_path(response, last)) == []
    (ending,) = await replica_a.all_events(stream_path(response, last + 3))
    assert (ending["sequence_number"], ending["response"]["status"]) == (last + 4, "cancelled")


async def test_the_sdk_resumes_through_another_replica_after_its_connection_is_gone(replica_a, replica_b, engine):
    resume = script_paused_answer(engine, "one ", then=["two ", "three"])
    stream = replica_a.events(input="a", background=True)
    seen = await read_until(stream, "output_text.delta")
    await stream.aclose()
    place = {"response_id": seen[0]["response"]["id"], "starting_after": seen[-1]["sequence_number"]}
    async with replica_b.sdk() as sdk, sdk.responses.stream(**place) as resumed:
        resume.set()
        assert "".join([event.delta async for event in resumed if event.type.endswith(".delta")]) == "two three"
        assert (await resumed.get_final_response()).output_text == "one two three"
    assert not engine.abandoned


async def test_a_long_answer_is_logged_in_batches(replica_a, replica_b, engine, replica_store_url):
    engine.will(Answer([f"{number} " for number in range(5000)]))
    response = await wait_until_finished(replica_a, await replica_a.create(input="a", background=True))
    events = await replica_b.all_events(stream_path(response))
    assert "".join(event.get("delta", "") for event in events) == text_of(response)
    (entries,) = (
        pieces
        for (_, key), pieces in raw_store.contents(replica_store_url).items()
        if key == f"l{raw_store.turn_of(response)}"
    )
    assert len(entries) < len(events) / 10


@pytest.mark.parametrize("answer", [Refusal(400), Answer(["half", PADDING, RESET])], ids=["refusal", "reset"])
async def test_an_engine_failure_is_a_failed_response(replica_a, replica_b, engine, answer):
    engine.will(answer)
    response = await replica_a.create(input="a", background=True)
    failed = final_response(await replica_b.all_events(stream_path(response)))
    assert (failed["status"], failed) == ("failed", await replica_b.retrieve(response))


async def test_many_cancels_at_once_agree_stop_the_engine_and_keep_what_was_said(replica_a, replica_b, engine):
    script_paused_answer(engine, thought("Hm."), "so far")
    stream = replica_a.events(input="a", background=True)
    seen = await read_until(stream, "output_text.delta")
    cancelled, *others = await asyncio.gather(
        *(cancel_response(client, seen[0]["response"]) for client in [replica_b, replica_a] * 5)
    )
    await until(lambda: engine.abandoned)
    seen += [event async for event in stream]
    assert (cancelled["status"], text_of(cancelled), seen[-1]["type"]) == ("cancelled", "so far", "response.incomplete")
    assert [*others, final_response(seen), await cancel_response(replica_a, cancelled)] == [cancelled] * 11
    await replica_b.create(input="b", **after(cancelled))
    assert engine.said == [("user", "a"), ("assistant", "so far"), ("user", "b")]


async def test_a_cancel_from_another_replica_stops_a_silent_engine(replica_a, replica_b, engine):
    script_paused_answer(engine)
    response = await replica_a.create(input="a", background=True)
    await until(lambda: engine.requests)
    await cancel_response(replica_b, response)
    await until(lambda: engine.abandoned, 10)  # Sooner than the heartbeat, whose write would also find out.


async def test_a_cancel_that_races_the_end_leaves_one_outcome(replica_a, replica_b, engine):
    engine.default = Answer(["a", 0.06, "b"])

    async def race(delay):
        response = await replica_a.create(input="a", background=True)
        await asyncio.sleep(delay)
        outcome = await cancel_response(replica_b, response)
        assert (
            final_response(await replica_a.all_events(stream_path(response)))
            == outcome
            == await replica_a.retrieve(response)
        )

    await asyncio.gather(*(race(step / 100) for step in range(25)))


async def test_a_finished_response_stays_as_it_is_and_a_foreground_one_is_refused(replica_a):
    done = await wait_until_finished(replica_a, await replica_a.create(input="a", background=True))
    assert await cancel_response(replica_a, done) == done
    plain = await replica_a.create(input="a")
    assert (await replica_a.post(f"/v1/responses/{plain['id']}/cancel")).status_code == 400
    assert (await replica_a.get(stream_path(plain))).json()["error"]["param"] == "stream"
    assert (await replica_a.get(stream_path(done, "x"))).json()["error"]["param"] == "starting_after"
    assert (await replica_a.refused(input="a", background=True, store=False))["param"] == "store"
    assert (await replica_a.refused(input="a", background=True, tool_choice="required"))["param"] == "tool_choice"


async def test_deleting_a_running_turn_stops_it_ends_its_followers_and_erases_its_log(
    replica_a, replica_b, engine, replica_store_url
):
    script_paused_answer(engine, "erasable answer")
    stream = replica_a.events(input="erasable question", instructions="erasable rule " * 99, background=True)
    response = (await read_until(stream, "output_text.delta"))[0]["response"]
    assert raw_store.copies(replica_store_url, "erasable")
    await replica_b.ok("DELETE", f"/v1/responses/{response['id']}")
    assert [event async for event in stream][-1]["response"]["status"] == "cancelled"
    await until(lambda: engine.abandoned)
    assert (await replica_a.get(stream_path(response))).status_code == 404
    assert not raw_store.copies(replica_store_url, "erasable")


async def test_another_tenant_can_neither_see_follow_nor_stop_it(replica_a, engine):
    resume = script_paused_answer(engine)
    response = await replica_a.create(input="a", background=True)
    path = f"/v1/responses/{response['id']}"
    async with replica_a.with_key(OTHER_KEY) as other:
        for attempt in (
            other.get(path),
            other.get(stream_path(response)),
            other.post(f"{path}/cancel"),
            other.delete(path),
        ):
            assert (await attempt).status_code == 404
    resume.set()
    assert (await wait_until_finished(replica_a, response))["status"] == "completed"


async def test_a_thousand_followers_share_a_few_connections(replica_a, replica_b, engine, replica_store_url):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    resume = script_paused_answer(engine, "a")
    response = await replica_a.create(input="a", background=True)
    await wait_until_logged(replica_a, response)
    headers = {"authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(
        replica_b.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        followers = await asyncio.gather(*(session.get(stream_path(response)) for _ in range(1000)))
        if replica_store_url.startswith("redis"):
            with Redis.from_url(replica_store_url) as redis:
                assert len(redis.client_list()) < 150
                assert len(redis.client_list("pubsub")) <= 2
        resume.set()
        streams = set(await asyncio.gather(*(follower.read() for follower in followers)))
    whole = (await replica_a.get(stream_path(response))).content
    assert {stream.replace(b": keep-alive\n\n", b"") for stream in streams} == {whole}
