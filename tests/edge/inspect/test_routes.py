"""The routes that /inspect reads. The page itself is tested in tests/browser."""

import contextlib
import json
import random

import pytest
from redis import Redis

from tests.support.client import WEATHER, after, function_output, items_of, user
from tests.support.engine import Answer, call, thought
from tests.support.mcp_server import RecordingMcpServer, mcp_calls

SHOWN = ("model", "messages", "tools", "tool_choice", "response_format", "reasoning_effort")
SCHEMA = {"format": {"type": "json_schema", "name": "city", "schema": {"type": "object"}, "strict": True}}


async def timeline(client, response):
    return await client.ok("GET", f"/inspect/responses/{response['id']}")


async def prompt(client, response):
    return await client.ok("GET", f"/inspect/responses/{response['id']}/prompt")


def as_shown(sent):
    return {"tools": []} | {name: sent[name] for name in SHOWN if name in sent}


def random_turn(draw, number, waiting):
    """A request that answers the calls in `waiting`, and what the model says to it."""
    given = [function_output(made["call_id"]) for made in waiting]
    said = [user(f"Question {number}"), {"role": "developer", "content": f"Rule {number}"}]
    body = {"input": given + draw.sample(said, draw.randint(0 if given else 1, 2))}
    body |= draw.choice([{}, {"instructions": "Be brief."}, {"instructions": "Be thorough. " * 60}])
    body |= draw.choice([{}, {"reasoning": {"effort": "low", "context": "current_turn"}}, {"model": "mistral-small"}])
    asking = [thought("Hmm."), *(call("weather", {"day": n}, f"call_{number}_{n}", n) for n in range(2))]
    more, steps = draw.choice(
        [
            ({}, [thought("Well."), "So it is."]),
            ({"tools": [WEATHER]}, asking),
            ({"tools": [WEATHER, WEATHER | {"name": "tides"}], "tool_choice": WEATHER}, asking),
            ({"text": SCHEMA}, ["{}"]),
            ({"context_management": [{"type": "compaction", "compact_threshold": 1}]}, ["In short."]),
            ({"input": [*body["input"], {"type": "compaction_trigger"}]}, ["In short."]),
        ]
    )
    return body | more, Answer(steps)


@pytest.mark.parametrize("in_conversation", [False, True])
async def test_each_turn_shows_what_the_engine_was_sent(gateway_on_each_store, engine, store_kind, in_conversation):
    client, draw, turns, waiting, parent = (
        gateway_on_each_store,
        random.Random(f"{store_kind}{in_conversation}"),
        [],
        [],
        {},
    )
    if in_conversation:
        parent = {"conversation": (await client.ok("POST", "/v1/conversations", json={"items": [user("Hi")]}))["id"]}
    for number in range(25):
        body, engine.default = random_turn(draw, number, waiting)
        response = await client.create(**body, **parent)
        turns.append((response, engine.last))
        waiting, parent = items_of(response, "function_call"), parent if in_conversation else after(response)
    for response, sent in turns:
        assert (await prompt(client, response))["request"] == as_shown(sent)
    steps = (await timeline(client, turns[-2][0]))["steps"][in_conversation:]
    assert [(step["response"]["id"], step["output"]) for step in steps] == [
        (r["id"], r["output"]) for r, _ in turns[:-1]
    ]


async def test_the_shared_prefix_ends_where_the_past_was_rewritten(gateway):
    first = await gateway.create(input="a", instructions="One")
    second = await gateway.create(input="b", instructions="One", **after(first))
    third = await gateway.create(input="c", instructions="Two", tools=[WEATHER], **after(second))
    assert [(await prompt(gateway, response))["before"] for response in (first, second, third)] == [
        None,
        {"id": first["id"], "messages": 2, "shared": 2, "same_tools": True},
        {"id": second["id"], "messages": 4, "shared": 0, "same_tools": False},
    ]


async def test_a_large_text_is_given_once_however_many_turns_use_it(gateway):
    parent = {}
    for _ in range(10):
        response = await gateway.create(input="a", instructions="Long rules. " * 1000, **parent)
        parent = after(response)
    assert json.dumps(await timeline(gateway, response)).count("Long rules.") == 1000


async def test_mcp_turns_show_their_last_generation_and_never_reach_the_server(start_gateway, engine):
    with contextlib.closing(RecordingMcpServer()) as mcp_server:
        client = start_gateway("--mcp-allow", mcp_server.allowed)
        tools = [mcp_server.tool(authorization="mcp-secret", require_approval={"never": {"tool_names": ["add"]}})]
        engine.will(mcp_calls(("add", {"a": 1, "b": 2})), Answer(["Three."]), mcp_calls(("pay", {"to": "Ada"})))
        added = await client.create(input="a", tools=tools, tool_choice="required")
        asked = await client.create(input="b", tools=tools, **after(added))
        approval = {"type": "mcp_approval_response", "approval_request_id": asked["output"][0]["id"], "approve": True}
        paid = await client.create(input=[approval], tools=tools, **after(asked))
    for response, sent in zip((added, asked, paid), engine.requests[1:], strict=True):
        assert (await prompt(client, response))["request"] == as_shown(sent)
    assert "mcp-secret" not in json.dumps(await timeline(client, paid))


async def test_what_was_deleted_is_not_shown(gateway_on_each_store, engine):
    client = gateway_on_each_store
    engine.will(Answer([call("weather")]))
    first = await client.create(input="Kept", tools=[WEATHER])
    second = await client.create(
        input=[function_output("call_1", "Erased")], instructions="Erased" * 200, **after(first)
    )
    third = await client.create(input="Also kept", **after(second))
    await client.ok("DELETE", f"/v1/responses/{second['id']}")
    views = [await timeline(client, third), await prompt(client, third)]
    assert [step["kind"] for step in views[0]["steps"]] == ["turn", "deleted", "turn"]
    assert "Erased" not in json.dumps(views) and views[1]["before"]["id"] == first["id"]
    await client.create(input="Again", **after(third))
    assert views[1]["request"]["messages"] == engine.last["messages"][:-2]
    for route in ("", "/prompt"):
        assert (await client.get(f"/inspect/responses/{second['id']}{route}")).status_code == 404


async def test_a_chain_that_lost_its_start_says_so(gateway, shared_redis):
    first = await gateway.create(input="a")
    second = await gateway.create(input="b", **after(first))
    with Redis.from_url(shared_redis.url) as store:
        store.delete(*store.keys(f"*:r{first['id'][-32:]}"))
    view = await timeline(gateway, second)
    assert (view["whole"], len(view["steps"])) == (False, 1)
    assert "lost the start" in (await gateway.get(f"/inspect/responses/{second['id']}/prompt")).text


async def test_a_number_too_large_for_a_float_does_not_hide_a_turn(gateway):
    body = '{"model": "m", "input": [{"role": "user", "content": "a", "weight": 1e999}]}'
    response = await gateway.ok("POST", "/v1/responses", content=body)
    assert (await prompt(gateway, response))["request"]["messages"] == [user("a")]


async def test_the_data_opens_to_exactly_those_who_can_retrieve_the_response(gateway, engine):
    engine.keys = [gateway.key, "another-tenant"]
    response = await gateway.create(input="a")
    for key, name, status in (
        (gateway.key, response["id"], 200),
        (gateway.key, "resp_unknown", 404),
        ("another-tenant", response["id"], 404),
        ("refused-by-the-engine", response["id"], 401),
    ):
        paths = (f"/v1/responses/{name}", f"/inspect/responses/{name}", f"/inspect/responses/{name}/prompt")
        replies = [await gateway.with_key(key).get(path) for path in paths]
        assert [reply.status_code for reply in replies] == [status] * 3
        assert status == 200 or len({reply.text for reply in replies}) == 1


async def test_the_page_needs_no_key_and_may_load_nothing_from_elsewhere(gateway, engine):
    engine.keys = [gateway.key]
    page = await gateway.with_key(None).get("/inspect")
    sources = {source for rule in page.headers["content-security-policy"].split("; ") for source in rule.split()[1:]}
    assert (page.status_code, sources) == (200, {"'none'", "'self'", "data:", "'script'"})
