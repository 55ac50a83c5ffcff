"""No team's background turns lock another out, and each meets its team's limits when it starts."""

import asyncio
import time
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace

import pytest

from proxy.background import queue
from proxy.store import quota
from tests.support.api_calls import cancel_response
from tests.support.client import KEY, OTHER_KEY
from tests.support.engine import Answer, script_paused_answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.store_spies import intercept_store
from tests.support.streams import stream_path
from tests.support.teams import serve_teams, teams, tokens_charged

THOUSAND = {"prompt_tokens": 10, "completion_tokens": 990}


@pytest.fixture
def serve(store_url, serve_app, engine, monkeypatch):
    monkeypatch.setattr(queue, "RETRY_SECONDS", 0.02)
    return partial(serve_teams, serve_app, engine, store_url)


async def enqueue(client, count, text="a"):
    return [await client.create(input=text, background=True) for _ in range(count)]


async def tried_again(gateway, times=5):
    """Returns once the first waiting turn of a team with `tokens_per_minute` has looked at its tokens that often."""
    looks = []

    def wrap(_, read):
        async def counted(keys):
            looks.extend(key for _, key in keys if key == "g")
            return await read(keys)

        return counted

    intercept_store(gateway, wrap, "read")
    await until(lambda: len(looks) >= times)


async def test_a_team_that_fills_the_queue_leaves_another_a_place_and_a_slot(serve, engine, resume_event):
    gateway = await serve(teams(), max_background=8, max_queued=8)
    engine.default = lambda request: Answer([resume_event] if request["messages"][0]["content"] == "a" else ["ok"])
    statuses = [(await gateway.ask(input="a", background=True)).status_code for _ in range(16)]
    assert statuses == [200] * 14 + [429] * 2
    await gateway.refused(429, input="a", background=True, previous_response_id="resp_never_looked_for")
    (quiet,) = await enqueue(other := gateway.with_key(OTHER_KEY), 1, "b")
    assert (await wait_until_finished(other, quiet))["status"] == "completed"
    assert len(engine.requests) == 7 + 1


async def test_teams_take_turns_at_a_slot(serve, engine):
    gateway = await serve(teams(), max_background=1)
    resume = script_paused_answer(engine)
    _, cancelled, *_ = await enqueue(gateway, 5)
    await enqueue(gateway.with_key(OTHER_KEY), 2, "b")
    await cancel_response(gateway, cancelled)
    resume.set()
    await until(lambda: len(engine.requests) == 6)
    assert "".join(request["messages"][0]["content"] for request in engine.requests) == "ababaa"


@pytest.mark.parametrize(("limit", "room"), [({"max_turns": 8}, 7), ({"max_tenant_turns": 3}, 3)])
async def test_a_teams_readers_leave_room_for_other_readers_and_for_turns(serve, engine, limit, room):
    gateway = await serve(teams(), **limit)
    other = gateway.with_key(OTHER_KEY)
    script_paused_answer(engine)
    (response,) = await enqueue(gateway, 1)
    async with AsyncExitStack() as stack:
        replies = [await stack.enter_async_context(gateway.stream("GET", stream_path(response))) for _ in range(9)]
        assert [reply.status_code for reply in replies] == [200] * room + [429] * (9 - room)
        await other.all_events(stream_path(await other.create(input="b", background=True)))
        await gateway.stream_to_end(input="a", background=True)


async def test_queued_turns_keep_to_tokens_per_minute_across_replicas(serve, engine, monkeypatch):
    replicas = [await serve(teams(tokens_per_minute=2000)) for _ in range(2)]
    engine.default = Answer([0.05, "ok"], usage=THOUSAND)
    await asyncio.gather(*(replica.create(input="a", background=True) for replica in replicas * 20))
    for minute in (1, 2):

        async def is_spent():
            return await tokens_charged(replicas[0]) >= 2000

        await until(is_spent)
        await asyncio.gather(*map(tried_again, replicas))
        assert len(engine.requests) == 2 * minute
        other = replicas[0].with_key(OTHER_KEY)
        await other.stream_to_end(input="b", background=True, generate=False)
        monkeypatch.setattr(quota, "time", SimpleNamespace(time=lambda late=61 * minute: time.time() + late))


async def test_queued_turns_are_not_in_flight_and_start_within_max_turns(serve, engine, resume_event):
    one, two = [await serve(teams(max_turns=2, tokens_per_minute=10**6)) for _ in range(2)]
    engine.default = Answer([resume_event])
    responses = await enqueue(one, 4) + await enqueue(two, 4)
    await asyncio.gather(tried_again(one), tried_again(two), until(lambda: len(engine.requests) >= 2))
    assert len(engine.requests) == 2
    for replica in (one, two):
        replica.change_teams(teams(max_turns=3, tokens_per_minute=10**6, priority=7))
    await asyncio.gather(tried_again(one), tried_again(two), until(lambda: len(engine.requests) >= 3))
    assert [request.get("priority") for request in engine.requests] == [None, None, 7]
    resume_event.set()
    assert {(await wait_until_finished(one, response))["status"] for response in responses} == {"completed"}


async def test_a_long_queue_leaves_its_team_room_for_other_turns(serve, engine):
    gateway = await serve(teams(max_turns=2), max_background=1, max_turns=3)
    script_paused_answer(engine)
    await enqueue(gateway, 6)
    await gateway.create(input="a")


@pytest.mark.parametrize(
    ("changed", "code"),
    [
        ({"others": {"keys": [OTHER_KEY]}}, "invalid_api_key"),
        (teams(keys=["another"]), "invalid_api_key"),
        (teams(models=["other"]), "model_not_found"),
    ],
    ids=["team", "key", "model"],
)
async def test_a_queued_turn_that_may_no_longer_run_fails_without_reaching_the_engine(serve, engine, changed, code):
    gateway = await serve(teams(tokens_per_minute=1))
    await gateway.create(input="a")
    streams = [gateway.events(stream_path(response)) for response in await enqueue(gateway, 3)]
    for stream in streams:
        await anext(stream)
    gateway.change_teams(changed)
    for stream in streams:
        last = [event async for event in stream][-1]["response"]
        assert (last["status"], last["error"]["code"]) == ("failed", code)
    assert len(engine.requests) == 1


async def test_a_queued_turn_runs_once_its_limit_is_lifted_and_another_key_is_withdrawn(serve):
    gateway = await serve(teams(tokens_per_minute=1, keys=[KEY, "old"]))
    await gateway.create(input="a")
    (response,) = await enqueue(gateway, 1)
    gateway.change_teams(teams())
    assert (await wait_until_finished(gateway, response))["status"] == "completed"


async def test_a_turn_keeps_its_requests_memory_until_it_ends(serve, engine):
    gateway = await serve(teams())
    memory = gateway.inside.memory.limit
    resume = script_paused_answer(engine)
    await gateway.create(input="a" * 300_000, background=True)
    await until(lambda: engine.requests)
    assert memory.held_by("team") >= 10**6
    resume.set()
    await until(lambda: not memory.held_by("team"))
