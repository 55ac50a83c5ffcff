"""Which work reaches the usage ledger, and under which names."""

import contextlib
import json
from functools import partial

import pytest
from websockets.asyncio.client import connect

from proxy.store.store import open_backend
from proxy.store.usage import read_usage
from proxy.turn.usage_counter import MOST_UNLISTED_MODELS
from tests.support.api_calls import post_chat
from tests.support.client import TENANT_FLAGS, user
from tests.support.engine import RESET, Answer, Refusal
from tests.support.processes import until
from tests.support.teams import serve_teams, teams

USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}


@pytest.fixture
def serve(serve_app, engine, sqlite_url):
    engine.default = Answer(["ok"], usage=USAGE)
    return partial(serve_teams, serve_app, engine, sqlite_url)


async def ledger(gateway):
    await gateway.inside.limits.usage.flush()
    return {
        (row.user, row.model): (row.turns, row.input_tokens, row.cached_tokens, row.output_tokens)
        async for row in read_usage(gateway.store.backend)
    }


async def over_websocket(gateway, **body):
    """The last message of a turn."""
    url, headers = f"ws{gateway.url[4:]}/v1/responses", {"authorization": f"Bearer {gateway.key}"}
    async with connect(url, additional_headers=headers, proxy=None) as socket:
        await socket.send(json.dumps({"type": "response.create", "model": "m", "input": "a", **body}))
        while (message := json.loads(await socket.recv()))["type"] not in ("error", "response.completed"):
            pass
        return message


WAYS = {
    "json": lambda client, **who: client.create(input="a", **who),
    "unstored stream": lambda client, **who: client.stream_to_end(input="a", store=False, **who),
    "websocket": over_websocket,
    "background": lambda client, **who: client.stream_to_end(input="a", background=True, **who),
    "compaction": lambda client, **who: client.post("/v1/responses/compact", json={"model": "m", "input": "a", **who}),
    "chat": post_chat,
    "chat stream": partial(post_chat, stream=True),
}


@pytest.mark.parametrize("tenant", [teams(), {}], ids=["named", "unnamed"])
async def test_every_way_to_generate_counts(serve, tenant):
    gateway = await serve(tenant)
    for name, ask in WAYS.items():
        await ask(gateway, user=name)
    assert await ledger(gateway) == {(name, "m"): (1, 100, 60, 7) for name in WAYS}


async def test_a_stream_that_did_not_ask_for_usage_does_not_get_it(serve):
    assert "prompt_tokens" not in (await post_chat(await serve({}), stream=True)).text


async def test_other_routes_count_and_name_their_user(serve, engine):
    gateway = await serve(teams())
    engine.routes["/v1/embeddings"] = lambda _: {"data": [], "usage": {"prompt_tokens": 8}}
    engine.routes["/v1/messages"] = lambda _: {"usage": {"input_tokens": 3, "output_tokens": 4}}
    engine.routes["/v1/audio/transcriptions"] = lambda _: {"text": "hello"}
    await gateway.ok("POST", "/v1/embeddings", json={"model": "m", "input": "a", "user": "ada"})
    await gateway.ok("POST", "/v1/messages", json={"model": "m", "messages": [], "metadata": {"user_id": "bo"}})
    await gateway.ok("POST", "/v1/audio/transcriptions", data={"model": "m", "user": "cy"}, files={"file": b"a"})
    await post_chat(gateway, user=["no name"])
    assert await ledger(gateway) == {
        ("ada", "m"): (1, 8, 0, 0),
        ("bo", "m"): (1, 3, 0, 4),
        ("cy", "m"): (1, 0, 0, 0),
        (None, "m"): (1, 100, 60, 7),
    }


async def test_the_sign_on_user_comes_before_the_safety_identifier_and_that_before_user(serve):
    gateway = await serve(teams(sign_on_proxy=True), tenant_header="x-user")
    gateway.headers["x-user"] = "ada"
    for client in (gateway, gateway.with_key("other-key")):
        await client.create(input="a", safety_identifier="bo", user="cy")
        await post_chat(client, safety_identifier="bo", user="cy")
    assert {name: row[0] for (name, _), row in (await ledger(gateway)).items()} == {"ada": 2, "bo": 2}


async def test_refusals_warm_ups_and_token_counts_are_not_turns(serve, engine):
    gateway = await serve(teams())
    engine.routes["/v1/messages/count_tokens"] = lambda _: {"input_tokens": 3}
    engine.will(Refusal(400), Refusal(400))
    await gateway.refused(input="a")
    await post_chat(gateway)
    await gateway.refused(input="a", previous_response_id="resp_unknown")
    await gateway.create(input="a", generate=False)
    await gateway.ok("POST", "/v1/responses/input_tokens", json={"model": "m", "input": "a"})
    await gateway.ok("POST", "/v1/messages/count_tokens", json={"model": "m", "messages": [user("a")]})
    assert await ledger(gateway) == {}


async def test_turns_that_break_off_or_report_nothing_count(serve, engine, resume_event):
    gateway = await serve(teams())
    engine.will(Answer(["a", 0.05, RESET]), Answer(["a"], usage=None), Answer(["a", resume_event]))
    assert (await gateway.stream_to_end(input="a", user="failed"))["status"] == "failed"
    await gateway.create(input="a", user="silent")
    async with contextlib.aclosing(gateway.events(input="a", user="left")) as events:
        await anext(events)

    async def are_counted():
        return await ledger(gateway) == {(name, "m"): (1, 0, 0, 0) for name in ("failed", "silent", "left")}

    await until(are_counted)


async def test_aliases_and_made_up_names_count_as_the_model_that_served_them(serve):
    gateway = await serve(teams(), alias={"nick": "m"})
    for name in ("nick", "made-up"):
        await gateway.create(input="a", model=name)
    assert list(await ledger(gateway)) == [(None, "m")]


async def test_an_engine_that_lists_no_model_gives_few_rows(serve_app, start_engine, sqlite_url):
    (engine := start_engine()).models.clear()
    gateway = await serve_teams(serve_app, engine, sqlite_url, teams())
    for number in (*range(MOST_UNLISTED_MODELS + 3), 0):
        await gateway.create(input="a", model=f"m{number}", store=False)
    rows = await ledger(gateway)
    assert (len(rows), rows[None, "m0"][0], rows[None, "other"][0]) == (MOST_UNLISTED_MODELS + 1, 2, 3)


async def test_a_replica_that_is_stopped_loses_nothing(store_url, start_gateway):
    gateway = start_gateway(*TENANT_FLAGS, store=store_url)
    await gateway.create(input="a", user="ada", store=False)
    gateway.server.process.terminate()
    gateway.server.process.wait()
    async with contextlib.aclosing(open_backend(store_url)) as backend:
        assert [(row.tenant, row.user, row.turns) async for row in read_usage(backend)] == [("team", "ada", 1)]
