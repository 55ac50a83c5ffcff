"""Budgets for a day, a month and a minute's requests, and the headers that tell how they stand."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import openai
import pytest
from pydantic import ValidationError

from proxy.settings import TenantSettings
from proxy.store import quota
from proxy.store.backend import StoreError
from proxy.turn import budgets
from proxy.wire.rate_limits import duration
from tests.support.api_calls import post_chat
from tests.support.client import KEY, OTHER_KEY
from tests.support.engine import Answer, Refusal, script_paused_answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.store_spies import intercept_store
from tests.support.streams import start_stream
from tests.support.teams import serve_teams, teams
from tests.turn.test_usage_counting import WAYS, over_websocket

NOON = datetime(2126, 12, 30, 12, tzinfo=UTC).timestamp()
"""Far enough ahead that the rows for this day do not expire during a test."""


@pytest.fixture
def serve(store_url, serve_app, engine):
    return partial(serve_teams, serve_app, engine, store_url)


@pytest.fixture
def set_clock(monkeypatch):
    """Sets the time by which budgets are counted, in seconds after NOON."""

    def set_to(seconds):
        monkeypatch.setattr(quota, "time", SimpleNamespace(time=lambda: NOON + seconds))

    set_to(0)
    return set_to


def standing(reply, unit="tokens"):
    return [int(reply.headers[f"x-ratelimit-{fact}-{unit}"]) for fact in ("limit", "remaining")]


async def test_every_way_spends_the_budget_and_is_refused_by_it(serve, engine, set_clock):
    one, two = [await serve(teams(tokens_per_day=15 * len(WAYS))) for _ in range(2)]
    for ask in WAYS.values():
        await ask(one)
    replies = [await two.ask(input="a", **{way: True}) for way in ("store", "stream", "background")]
    for reply in (*replies, await post_chat(two), await WAYS["compaction"](two)):
        assert (reply.status_code, reply.headers["x-should-retry"], standing(reply)) == (429, "false", [105, 0])
        assert "retry-after" not in reply.headers
        assert reply.json()["error"] == {
            "message": "The team 'team' has spent its budget of 105 tokens per day. "
            "It resets at 2126-12-31T00:00:00Z, in 12h0m0s.",
            "type": "insufficient_quota",
            "code": "insufficient_quota",
            "param": None,
        }
    error = (await over_websocket(two))["error"]
    assert (error["code"], error["headers"]["x-ratelimit-remaining-tokens"]) == ("insufficient_quota", "0")
    assert len(engine.requests) == len(WAYS)
    await two.with_key(OTHER_KEY).create(input="a")


async def test_days_and_months_end_at_midnight(serve, set_clock):
    gateway = await serve(teams(tokens_per_day=15, tokens_per_month=30))

    async def at(hours):
        set_clock(hours * 3600)
        return (await gateway.ask(input="a")).json()["error"]

    assert await at(0) is None
    assert "per day" in (await at(11.99))["message"]
    assert await at(12) is None
    assert "per month. It resets at 2127-01-01T00:00:00Z, in 23h0m0s" in (await at(13))["message"]
    assert await at(36) is None


async def test_clients_do_not_retry_a_spent_budget(serve, set_clock):
    gateway, sent = await serve(teams(tokens_per_month=1)), []
    await gateway.create(input="a")

    async def note(request):
        sent.append(request)

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]}, trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, http_client=http) as sdk:
        with pytest.raises(openai.RateLimitError):
            await sdk.responses.create(model="m", input="a")
    assert len(sent) == 1
    gateway.headers["user-agent"] = "ai/7.1.24 ai-sdk/provider-utils/5.0.0 runtime/node.js/26"
    assert (await gateway.refused(402, input="a"))["code"] == "insufficient_quota"


async def test_each_user_has_a_budget_and_a_named_one_may_differ(serve, set_clock):
    limits = {"each_user": {"tokens_per_day": 15, "requests_per_minute": 2}, "user": {"bo": {"tokens_per_day": 1000}}}
    gateway = await serve(teams(**limits))

    async def codes(name):
        return [(await post_chat(gateway, user=name)).json().get("error", {}).get("code") for _ in range(3)]

    assert await codes("ada") == await codes("cy") == [None, "insufficient_quota", "insufficient_quota"]
    assert await codes("bo") == [None, None, "rate_limit_exceeded"]
    assert await codes(None) == [None] * 3
    assert "user 'ada' has spent" in (await gateway.refused(429, input="a", safety_identifier="ada"))["message"]


async def test_a_user_may_have_tokens_per_minute(serve, set_clock):
    gateway = await serve(teams(each_user={"tokens_per_minute": 15}))
    assert [(await post_chat(gateway, user=name)).headers.get("retry-after") for name in "aab"] == [None, "60", None]


async def test_a_budget_that_is_added_counts_what_was_used_before(serve):
    gateway = await serve(teams())
    for name in ("ada", "ada", "bo"):
        await gateway.create(input="a", user=name)
    await gateway.stop()
    gateway = await serve(teams(tokens_per_month=1000, each_user={"tokens_per_month": 30}))
    await gateway.refused(429, input="a", user="ada")
    assert standing(await gateway.ask(input="a")) == [1000, 1000 - 4 * 15]
    await gateway.inside.limits.usage.flush()
    assert standing(await gateway.ask(input="a")) == [1000, 1000 - 5 * 15]


async def test_requests_per_minute_are_exact_for_a_burst_on_two_replicas(serve, engine, set_clock):
    replicas = [await serve(teams(requests_per_minute=7)) for _ in range(2)]
    replies = await asyncio.gather(*(post_chat(replica) for replica in replicas * 15))
    assert Counter(reply.status_code for reply in replies) == {200: 7, 429: 23}
    assert sorted(standing(reply, "requests")[1] for reply in replies if reply.is_success) == list(range(7))
    assert len(engine.requests) == 7


async def test_requests_count_for_a_minute_and_retry_after_is_true(serve, set_clock):
    gateway = await serve(teams(requests_per_minute=2))

    async def at(second, **body):
        set_clock(second)
        reply = await gateway.ask(input="a", **body)
        assert "x-should-retry" not in reply.headers
        return reply.headers.get("retry-after")

    assert [await at(50), await at(70, background=True), await at(80, background=True)] == [None, None, "30"]
    assert [await at(109), await at(110), await at(111)] == ["1", None, "19"]


async def test_a_burst_on_two_replicas_overshoots_by_less_than_a_turn(serve, engine, set_clock):
    replicas = [await serve(teams(tokens_per_day=100)) for _ in range(2)]
    engine.default = Answer([0.02, "ok"])
    replies = await asyncio.gather(*(replica.ask(input="a") for replica in replicas * 15))
    assert Counter(reply.status_code for reply in replies) == {200: 7, 429: 23}


async def test_a_budget_that_running_turns_may_spend_is_a_retryable_429(serve, engine, monkeypatch, set_clock):
    monkeypatch.setattr(budgets, "CROWDED_SECONDS", 0.05)
    gateway, resume = await serve(teams(tokens_per_day=100)), script_paused_answer(engine, "a")
    rest = await start_stream(gateway, input="a")
    reply = await gateway.ask(input="a")
    assert (reply.json()["error"]["code"], reply.headers["retry-after"]) == ("rate_limit_exceeded", "1")
    resume.set()
    await rest()
    await gateway.create(input="a")


async def test_work_that_ends_early_gives_back_what_was_set_aside(serve, engine, monkeypatch, set_clock):
    monkeypatch.setattr(budgets, "CROWDED_SECONDS", 1)
    gateway = await serve(teams(tokens_per_day=100, models=["m"]))
    engine.will(Refusal(400))
    await gateway.refused(400, input="a")
    await gateway.refused(404, input="a", model="unknown")
    reached, go_on = asyncio.Event(), asyncio.Event()

    def slow(_, apply):
        async def held_up(*arguments):
            reached.set()
            await go_on.wait()
            return await apply(*arguments)

        return held_up

    intercept_store(gateway, slow, "apply")
    leaving = asyncio.create_task(gateway.ask(input="a"))
    await reached.wait()
    leaving.cancel()
    await gateway.inside.in_flight.wait_until_empty(0.5)
    go_on.set()
    assert standing(await gateway.ask(input="a")) == [100, 85]


async def test_work_that_reports_no_usage_is_charged_by_an_estimate(serve, engine, set_clock):
    gateway, engine.default = await serve(teams(tokens_per_day=10**6)), Answer(["word" * 1000], usage=None)
    assert 1000 <= 10**6 - standing(await gateway.ask(input="a"))[1] < 1200
    assert 2000 <= 10**6 - standing(await post_chat(gateway))[1] < 2400


async def test_a_queued_turn_whose_budget_is_spent_fails_for_good(serve, engine, set_clock):
    limits = teams(requests_per_minute=3, each_user={"tokens_per_day": 15})
    gateway, resume = await serve(limits, max_background=1), script_paused_answer(engine)
    queued = [await gateway.create(input="a", background=True, user=name) for name in ("ada", "ada", "bo")]
    resume.set()
    errors = [(await wait_until_finished(gateway, response))["error"] for response in queued]
    assert [error and error["code"] for error in errors] == [None, "insufficient_quota", None]
    assert len(engine.requests) == 2


async def test_headers_tell_of_the_tightest_limit(serve, engine):
    limits = {"tokens_per_month": 10**6, "requests_per_minute": 50, "each_user": {"tokens_per_minute": 1000}}
    gateway = await serve(teams(**limits), allow_origin=["https://app.example"])
    gateway.headers["origin"] = "https://app.example"
    reply = await gateway.ask(input="a")
    assert (standing(reply), standing(reply, "requests")) == ([10**6, 10**6 - 15], [50, 49])
    assert reply.headers["x-ratelimit-reset-requests"] in ("1m0s", "59s", "58s")
    named = {name for name in reply.headers if name.startswith("x-ratelimit")}
    assert len(named) == 6
    assert named < set(reply.headers["access-control-expose-headers"].split(", "))
    assert standing(await gateway.ask(input="a", stream=True, user="ada"))[0] == 1000
    assert standing(await post_chat(gateway, stream=True, user="ada"))[0] == 1000
    assert standing(await post_chat(gateway, user="ada")) == [1000, 955]
    engine.default = Refusal(429, headers={"x-ratelimit-limit-requests": "9"})
    for reply in (await post_chat(gateway), await gateway.ask(input="a")):
        assert (reply.status_code, reply.headers.get_list("x-ratelimit-limit-requests")) == (429, ["50"])


async def test_a_team_without_a_budget_waits_for_no_count_and_gets_no_headers(serve):
    gateway, keys = await serve(teams()), []
    intercept_store(gateway, lambda _, read: lambda asked: keys.extend(asked) or read(asked), "read")
    reply = await gateway.ask(input="a", store=False, user="ada")
    assert not [name for name in reply.headers if "ratelimit" in name]
    assert quota._partition("team") not in {partition for partition, _ in keys}


async def test_an_outage_refuses_nobody_and_its_tokens_are_charged_afterwards(serve, monkeypatch):
    monkeypatch.setattr(quota, "_PATIENCE_SECONDS", 0)
    gateway, store = await serve(teams(tokens_per_month=20, requests_per_minute=1)), SimpleNamespace(is_down=True)

    def wrap(_, operation):
        async def maybe(*arguments):
            if store.is_down:
                raise StoreError("down")
            return await operation(*arguments)

        return maybe

    intercept_store(gateway, wrap, "read", "apply")
    for _ in range(3):
        await gateway.create(input="a", store=False)
    store.is_down = False

    async def is_charged():
        budget = {quota.TEAM: gateway.inside.settings.current.tenant["team"]}
        return (await quota.read_use(gateway.store.backend, "team", budget, time.time()))[quota.TEAM].month == 45

    await until(is_charged)
    assert (await gateway.refused(429, input="a"))["code"] == "insufficient_quota"


@pytest.mark.parametrize("policy", [{"tokens_per_day": 0}, {"each_user": {"keys": []}}, {"user": {"ada": 5}}])
def test_a_budget_that_makes_no_sense_is_refused(policy):
    with pytest.raises(ValidationError):
        TenantSettings(**policy)


def test_durations_are_written_as_openai_writes_them():
    assert [*map(duration, (-3, 0.2, 59, 360, 3600, 93784))] == ["0s", "1s", "59s", "6m0s", "1h0m0s", "26h3m4s"]
