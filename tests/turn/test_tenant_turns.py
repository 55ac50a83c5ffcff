"""A team's `max_turns` holds across workers and replicas."""

import asyncio
from contextlib import aclosing
from functools import partial

import pytest

from proxy import Settings
from proxy.store import presence, turn_counts
from proxy.store.backend import StoreError
from proxy.turn import limits, tenant_turns
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError
from tests.support.api_calls import post_chat
from tests.support.client import OTHER_KEY, user
from tests.support.engine import Answer, sse
from tests.support.polling import create_when_accepted
from tests.support.processes import until
from tests.support.store_spies import intercept_store, record_store_calls
from tests.support.streams import start_stream
from tests.support.teams import serve_teams, teams, turns_counted


@pytest.fixture
def serve(store_url, serve_app, engine):
    return partial(serve_teams, serve_app, engine, store_url)


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(presence, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(presence, "LOST_AFTER_SECONDS", 1)
    monkeypatch.setattr(limits, "BEAT_SECONDS", 0.05)


async def counts(gateway, turns):
    async def it_does():
        return await turns_counted(gateway) == turns

    await until(it_does)


async def test_exactly_max_turns_of_a_burst_run(serve, engine, resume_event):
    replicas = [await serve(teams(max_turns=4)) for _ in range(3)]
    engine.default = Answer([resume_event, "A summary."])
    history = {"model": "m", "input": [user("a"), {"role": "assistant", "content": "b"}]}
    ways = (lambda c: c.ask(input="a"), post_chat, lambda c: c.post("/v1/responses/compact", json=history))
    asked = [asyncio.create_task(way(replica)) for replica in replicas * 2 for way in ways]
    await until(lambda: sum(task.done() for task in asked) + len(engine.requests) == len(asked))
    assert len(engine.requests) == 4
    resume_event.set()
    assert sorted(reply.status_code for reply in await asyncio.gather(*asked)) == [200] * 4 + [429] * 14
    assert await turns_counted(replicas[0]) == 0


async def up_to_last_event(client, **body):
    async with aclosing(client.events(input="a", **body)) as events:
        async for event in events:
            if event["type"] == "response.completed":
                return


async def up_to_done(client):
    body = {"model": "m", "messages": [user("linger")], "stream": True}
    async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert reply.status_code == 200
        async with aclosing(reply.aiter_lines()) as lines:
            while await anext(lines) != "data: [DONE]":
                pass
            assert await turns_counted(client) <= 1


async def test_a_client_that_keeps_max_turns_going_is_never_refused(serve, engine):
    replicas = [await serve(teams(max_turns=2)) for _ in range(2)]
    lingering = Answer([sse({"content": "ok"}, "stop") + b"data: [DONE]\n\n", 30])
    engine.default = lambda request: lingering if request["messages"][0]["content"] == "linger" else Answer(["ok"])
    ways = (lambda c: c.create(input="a"), up_to_last_event, partial(up_to_last_event, background=True), up_to_done)

    async def keep_going(first):
        for number in range(first, first + 16):
            await ways[number // 2 % 4](replicas[number % 2])

    await asyncio.gather(keep_going(0), keep_going(3))


@pytest.mark.usefixtures("quick_beats")
async def test_a_lost_workers_places_come_back_and_a_live_ones_stay(serve, engine, resume_event):
    one, two = [await serve(teams(max_turns=3)) for _ in range(2)]
    engine.will(Answer(["a", resume_event]))
    rest = await start_stream(one, input="a")
    backend, live = one.store.backend, {one.store.presence.worker: 1}
    assert await turn_counts.replace(backend, "team", live, live | {"killed": 2})
    await two.refused(429, input="a")
    await counts(two, 1)
    await two.create(input="a")
    assert await turn_counts.replace(backend, "team", live, {})  # As when Redis restarts empty.
    await counts(two, 1)
    resume_event.set()
    await rest()


@pytest.mark.parametrize("outage", ["refuses", "hangs"])
async def test_in_an_outage_only_the_workers_own_count_holds(serve, engine, resume_event, monkeypatch, outage):
    gateway, is_back = await serve(teams(max_turns=2)), asyncio.Event()
    monkeypatch.setattr(tenant_turns, "STORE_SECONDS", 0.05)

    def wrap(_, operation):
        async def failing(*arguments):
            if outage == "refuses" and not is_back.is_set():
                raise StoreError("away")
            await is_back.wait()
            return await operation(*arguments)

        return failing

    intercept_store(gateway, wrap, "read", "apply")
    await gateway.inside.admission.check(caller_of(max_turns=2))
    await gateway.create(input="a", store=False)
    engine.default = Answer(["a", resume_event])
    held = [await start_stream(gateway, input="a", store=False) for _ in range(2)]
    await gateway.refused(429, input="a", store=False)
    is_back.set()
    await counts(gateway, 2)
    resume_event.set()
    await asyncio.gather(*(rest() for rest in held))
    await counts(gateway, 0)


async def test_a_client_that_leaves_while_it_is_counted_keeps_no_place(serve):
    gateway, writing, go_on = await serve(teams(max_turns=1)), asyncio.Event(), asyncio.Event()

    def wrap(_, apply):
        async def slow(partition, transaction):
            if transaction.writes[0].key == "turns":
                writing.set()
                await go_on.wait()
            return await apply(partition, transaction)

        return slow

    intercept_store(gateway, wrap, "apply")
    asking = asyncio.create_task(gateway.ask(input="a"))
    await writing.wait()
    asking.cancel()
    assert await gateway.inside.in_flight.wait_until_empty(10)
    go_on.set()
    await create_when_accepted(gateway, input="a")
    await counts(gateway, 0)


async def test_a_team_without_limits_costs_no_store_call(serve):
    gateway = await serve(teams())
    trips = record_store_calls(gateway)
    await gateway.with_key(OTHER_KEY).create(input="a", store=False)
    assert trips == []


def caller_of(**policy):
    return Caller("tenant", "team", Settings(tenant=teams(**policy)).tenant["team"])


async def test_a_check_raises_what_admission_would_and_takes_nothing(serve, engine, resume_event):
    policy = {"max_turns": 1, "tokens_per_minute": 10}
    one, two = [await serve(teams(**policy)) for _ in range(2)]

    async def limit_hit(replica):
        with pytest.raises(ApiError) as raised:
            await replica.inside.admission.check(caller_of(**policy))
        assert raised.value.logged
        return raised.value.limit

    await one.inside.admission.check(caller_of(**policy))
    engine.will(Answer(["a", resume_event]))
    rest = await start_stream(one, input="a")
    assert await limit_hit(one) == await limit_hit(two) == "tenant.max_turns"
    resume_event.set()
    await rest()
    await until(lambda: one.inside.in_flight.wait_until_empty(1))
    assert await limit_hit(two) == "tenant.tokens_per_minute"


async def test_a_team_leaves_room_in_the_worker_for_another(serve, engine, resume_event):
    gateway = await serve(teams(), max_turns=8)
    engine.will(*[Answer(["a", resume_event])] * 7)
    held = [await start_stream(gateway, input="a") for _ in range(7)]
    await gateway.refused(429, input="a")
    await gateway.with_key(OTHER_KEY).create(input="a")
    resume_event.set()
    await asyncio.gather(*(rest() for rest in held))
