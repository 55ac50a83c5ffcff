"""A real MCP server that speaks only the older HTTP+SSE transport."""

import contextlib
import json

import pytest

from proxy import Settings
from proxy.tools.mcp.declaration import McpServer
from proxy.tools.mcp.policy import McpFailure
from proxy.tools.mcp.session import McpSession
from tests.support.client import items_of
from tests.support.engine import ScriptedEngine
from tests.support.mcp_server import MESSAGES, mcp_calls

SSE = "/open/sse"
ADD = ("add", {"a": 1200, "b": 34})


def session_with(url, *allowed, **settings):
    server = McpServer(server_label="desk", server_url=url)
    return contextlib.aclosing(McpSession(server, Settings(mcp_allow=[url, *allowed], **settings)))


@pytest.mark.parametrize("endpoint", [MESSAGES, "messages/", "{origin}/open/messages/", "/open/messages"])
async def test_its_tools_are_listed_and_run_at_once(replica_a, engine, mcp_server, endpoint):
    mcp_server.endpoint = endpoint.format(origin=mcp_server.origin)
    engine.will(mcp_calls(*(("meet", {"name": name, "party": 3}) for name in "xyz")))
    response = await replica_a.stream_to_end(input="a", tools=[mcp_server.tool(SSE)])
    assert [made["output"] for made in items_of(response, "mcp_call")] == list("xyz")


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        (("pad", {"size": 1001}), "larger than"),
        (("pad", {"size": 5_000_000}), "larger than"),
        (("pay", {"to": "Ada", "seconds": 50}), "within 4 seconds"),
        (("pay", {"to": "Ada"}), "closed"),
    ],
    ids=["large", "huge", "slow", "hung up"],
)
async def test_a_call_is_bounded_and_the_next_one_works(replica_b, engine, mcp_server, failing, reason):
    mcp_server.hangs_up = True
    engine.will(mcp_calls(failing), mcp_calls(ADD))
    failed, added = items_of(await replica_b.create(input="a", tools=[mcp_server.tool(SSE)]), "mcp_call")
    assert reason in json.dumps(failed["error"]) and added["output"] == "1234"


@pytest.mark.parametrize("failing", [("pad", {"size": 5_000_000}), ("pay", {"to": "Ada"})], ids=["huge", "hung up"])
async def test_a_call_right_after_a_lost_stream_gets_a_new_connection(mcp_server, failing):
    async with session_with(mcp_server.origin + SSE, mcp_server.allowed, mcp_max_output=1000) as session:
        for _ in range(3):
            mcp_server.hangs_up = True
            with pytest.raises(McpFailure):
                await session.call(*failing)
            assert await session.call(*ADD) == ("1234", False)


async def test_the_size_bound_is_for_each_result_and_not_for_their_sum(mcp_server):
    async with session_with(mcp_server.origin + SSE, mcp_server.allowed, mcp_max_output=500_000) as session:
        for _ in range(8):
            assert await session.call("pad", {"size": 500_000}) == ("x" * 500_000, False)


@pytest.mark.parametrize(
    ("endpoint", "reason"),
    [
        ("/closed", "/closed, but it leads to a URL that is not under --mcp-allow"),
        ("/open/%2e%2e/closed", "--mcp-allow"),
        ("/open/away", "--mcp-allow"),
        ("/open/broken", "status 500"),
    ],
)
async def test_an_endpoint_that_will_not_do_is_named(replica_a, mcp_server, endpoint, reason):
    mcp_server.endpoint = endpoint
    message = (await replica_a.refused(424, input="a", tools=[mcp_server.tool(SSE)]))["message"]
    assert reason in message and "session_id" not in message
    assert not any("closed" in path for path in mcp_server.paths)


async def test_an_endpoint_on_another_server_is_not_contacted_even_if_that_is_allowed(mcp_server):
    with ScriptedEngine() as other:
        mcp_server.endpoint = other.url + MESSAGES
        async with session_with(mcp_server.origin + SSE, other.url) as session:
            with pytest.raises(McpFailure, match="another server"):
                await session.list_tools()
    assert other.paths == []


async def test_a_url_with_neither_transport_fails_with_its_first_refusal():
    with ScriptedEngine() as other:
        async with session_with(f"{other.url}/mcp") as session:
            with pytest.raises(McpFailure, match="Not Found"):
                await session.list_tools()


async def test_credentials_reach_the_stream_and_the_endpoint_and_nothing_else(replica_b, engine, mcp_server):
    tool = mcp_server.tool(f"{SSE}?key=s3cret-url", authorization="s3cret-token", headers={"X-Api-Key": "s3cret-key"})
    engine.will(mcp_calls(("whoami", {})))
    response = await replica_b.create(input="a", tools=[tool])
    assert items_of(response, "mcp_call")[0]["output"] == "You sent Bearer [hidden] and [hidden]"
    sent = {(headers["authorization"], headers["x-api-key"]) for headers in mcp_server.headers}
    assert sent == {("Bearer s3cret-token", "s3cret-key")}
    assert "s3cret" not in f"{response} {engine.requests} {replica_b.server.log}"
