"""Each team may have its own `mcp_allow`."""

from functools import partial

import pytest

from proxy.background import recovery
from proxy.store.jobs import QUEUE
from tests.support.client import OTHER_KEY
from tests.support.engine import script_paused_answer
from tests.support.mcp_server import mcp_calls
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.teams import serve_teams, teams


@pytest.fixture
def serve(serve_app, engine, sqlite_url):
    return partial(serve_teams, serve_app, engine, sqlite_url)


async def refusal(client, tool, **body):
    return (await client.refused(input="a", tools=[tool], **body))["code"]


async def test_a_teams_list_opens_a_server_for_that_team_alone(serve, engine, mcp_server):
    gateway = await serve(teams(mcp_allow=[mcp_server.allowed]))
    assert await refusal(gateway.with_key(OTHER_KEY), mcp_server.tool()) == "mcp_server_not_allowed"
    engine.will(mcp_calls(("add", {"a": 1, "b": 2})))
    await gateway.create(input="a", tools=[mcp_server.tool()])
    assert mcp_server.ran == ["add"]


async def test_an_empty_list_closes_mcp_and_a_change_holds_at_once(serve, mcp_server):
    gateway, tool = await serve(teams(mcp_allow=[]), mcp_allow=[mcp_server.allowed]), mcp_server.tool()
    for way in ("store", "stream", "background"):
        assert await refusal(gateway, tool, **{way: True}) == "mcp_server_not_allowed"
    counting = await gateway.post("/v1/responses/input_tokens", json={"model": "m", "input": "a", "tools": [tool]})
    assert (counting.status_code, mcp_server.paths) == (400, [])
    await gateway.with_key(OTHER_KEY).create(input="a", tools=[tool])
    gateway.change_teams(teams())
    await gateway.create(input="a", tools=[tool])
    gateway.change_teams(teams(mcp_allow=[f"{mcp_server.origin}/elsewhere"]))
    assert await refusal(gateway, tool) == "mcp_server_not_allowed"


async def test_a_redirect_stays_within_the_teams_list(serve, mcp_server):
    gateway = await serve(teams(mcp_allow=[mcp_server.allowed]), mcp_allow=[mcp_server.origin])
    await gateway.refused(424, input="a", tools=[mcp_server.tool("/open/away")])
    assert "/closed" not in mcp_server.paths
    await gateway.with_key(OTHER_KEY).ask(input="a", tools=[mcp_server.tool("/open/away")])
    assert "/closed" in mcp_server.paths


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_a_turn_that_another_replica_takes_is_held_to_the_teams_list_there(
    serve, engine, mcp_server, monkeypatch, is_allowed
):
    monkeypatch.setattr(recovery, "TICK_SECONDS", 0.02)
    busy = await serve(teams(mcp_allow=[mcp_server.allowed], requests_per_minute=2), max_background=1)
    resume = script_paused_answer(engine)
    await busy.create(input="first", background=True)
    await until(lambda: engine.requests)
    queued = await busy.create(input="a", tools=[mcp_server.tool()], background=True)

    async def is_offered():
        return (await busy.store.backend.count_leases()).get(QUEUE)

    await until(is_offered)
    own, common = ([mcp_server.allowed], []) if is_allowed else ([], [mcp_server.allowed])
    await serve(teams(mcp_allow=own, requests_per_minute=2), mcp_allow=common)
    error = (await wait_until_finished(busy, queued))["error"]
    resume.set()
    assert (error and error["code"]) == (None if is_allowed else "mcp_server_not_allowed")
    assert bool(mcp_server.paths) == is_allowed


async def test_a_server_that_is_withdrawn_while_a_turn_is_queued_is_not_contacted(serve, engine, mcp_server):
    gateway = await serve(teams(mcp_allow=[mcp_server.allowed]), max_background=1)
    resume = script_paused_answer(engine)
    await gateway.create(input="first", background=True)
    queued = await gateway.create(input="a", tools=[mcp_server.tool()], background=True)
    gateway.change_teams(teams(mcp_allow=[]))
    resume.set()
    assert (await wait_until_finished(gateway, queued))["error"]["code"] == "mcp_server_not_allowed"
    assert mcp_server.paths == []
