"""The gateway lists and runs the tools of a real MCP server."""

import json

import pytest

from tests.support import raw_store
from tests.support.api_calls import cancel_response
from tests.support.client import WEATHER, after, function_output, items_of, text_of, user
from tests.support.engine import Answer, call
from tests.support.mcp_server import mcp_calls
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import final_response, portable_messages
from tests.support.streams import read_until, wait_until_logged

ADD = ("add", {"a": 1200, "b": 34})


def kinds(response):
    return [item["type"] for item in response["output"]]


def offered(engine):
    return [tool["function"]["name"] for tool in engine.last.get("tools", [])]


@pytest.mark.parametrize("background", [False, True])
async def test_a_call_streams_the_standard_events_and_its_result_goes_to_the_model(
    replica_a, engine, mcp_server, background
):
    engine.will(mcp_calls(ADD), Answer(["It is 1234."]))
    events = await replica_a.all_events(input="a", tools=[mcp_server.tool()], background=background)
    response = final_response(events)
    assert [event["type"].removeprefix("response.mcp_") for event in events if ".mcp_" in event["type"]] == [
        *("list_tools.in_progress", "list_tools.completed"),
        *("call.in_progress", "call_arguments.delta", "call_arguments.done", "call.completed"),
    ]
    assert kinds(response) == ["mcp_list_tools", "mcp_call", "message"]
    assert (response["output"][1]["output"], response["usage"]["output_tokens"]) == ("1234", 10)
    assert portable_messages(engine.last["messages"])[-1]["content"] == "1234"


async def test_a_chain_and_a_replay_reuse_the_listing_and_extend_the_same_messages(
    replica_a, replica_b, engine, mcp_server
):
    engine.will(Answer(["Adding.", *mcp_calls(ADD, ADD).steps], "tool_calls"), mcp_calls(ADD))
    first = await replica_a.create(input="a", tools=[mcp_server.tool()])
    earlier, mcp_server.paths = engine.last, []
    assert kinds(await replica_b.create(input="b", tools=[mcp_server.tool()], **after(first))) == ["message"]
    assert (engine.last["messages"][:-2], engine.last["tools"]) == (earlier["messages"], earlier["tools"])
    await replica_b.create(input=[user("a"), *first["output"], user("b")], tools=[mcp_server.tool()], store=False)
    assert (engine.last["messages"], mcp_server.paths) == (engine.requests[-2]["messages"], [])
    elsewhere = await replica_b.create(input="b", tools=[mcp_server.tool("/open/other")], **after(first))
    assert kinds(elsewhere) == ["mcp_list_tools", "message"]


async def test_a_listing_that_was_cut_off_is_not_reused(replica_a, replica_b, engine, mcp_server):
    tools, mcp_server.unmuted = [mcp_server.tool("/open/mute")], False
    response = await replica_b.create(input="a", tools=tools, background=True)
    await wait_until_logged(replica_a, response, "mcp_list_tools.in_progress")
    await cancel_response(replica_a, response)
    mcp_server.unmuted = True
    await replica_a.create(input="b", tools=tools, **after(response))
    assert "desk__add" in offered(engine)


@pytest.mark.parametrize("allowed", [["add", "absent"], {"tool_names": ["add"]}, {"read_only": True}])
async def test_only_allowed_tools_are_offered_or_run(replica_a, engine, mcp_server, allowed):
    engine.will(mcp_calls(("pay", {"to": "Ada"})))
    response = await replica_a.create(input="a", tools=[mcp_server.tool(allowed_tools=allowed)])
    assert [tool["name"] for tool in response["output"][0]["tools"]] == ["add"]
    assert (offered(engine), mcp_server.ran) == (["desk__add"], [])


async def test_parallel_calls_run_at_once_and_finish_in_order(replica_a, engine, mcp_server):
    engine.will(mcp_calls(*(("meet", {"name": name, "party": 3}) for name in "xyz")))
    response = await replica_a.stream_to_end(input="a", tools=[mcp_server.tool()])
    assert [made["output"] for made in items_of(response, "mcp_call")] == list("xyz")


async def test_a_call_to_the_clients_own_tool_ends_the_turn_once_the_gateways_have_run(replica_a, engine, mcp_server):
    engine.will(Answer([*mcp_calls(ADD).steps, call("weather", index=1)], "tool_calls"))
    tools = [WEATHER, mcp_server.tool()]
    first = await replica_a.stream_to_end(input="a", tools=tools)
    assert (sorted(kinds(first)), len(engine.requests)) == (["function_call", "mcp_call", "mcp_list_tools"], 1)
    await replica_a.create(input=[function_output("call_1")], tools=tools, **after(first))
    results = {
        message["content"] for message in portable_messages(engine.last["messages"]) if message["role"] == "tool"
    }
    assert (results, mcp_server.ran) == ({"1234", "sunny"}, ["add"])


@pytest.mark.parametrize(("bound", "made"), [(None, 3), (0, 0), (1, 1), (4, 4)])
async def test_calls_stop_at_the_bound_and_the_model_then_answers(replica_b, engine, mcp_server, bound, made):
    engine.default = lambda request: mcp_calls(ADD, ADD) if request.get("tools") else Answer(["Enough."])
    response = await replica_b.create(input="a", tools=[mcp_server.tool()], max_tool_calls=bound)
    assert (len(mcp_server.ran), len(items_of(response, "mcp_call")), text_of(response)) == (made, made, "Enough.")


async def test_a_model_that_calls_on_past_the_bound_still_leaves_a_record_of_what_ran(replica_b, engine, mcp_server):
    engine.default = mcp_calls(ADD)
    response = await replica_b.create(input="a", tools=[mcp_server.tool()], max_tool_calls=2)
    assert len(mcp_server.ran) == len(items_of(response, "mcp_call")) == 2


async def test_a_required_call_is_required_once(replica_a, engine, mcp_server):
    engine.will(mcp_calls(ADD))
    choice = {"type": "mcp", "server_label": "desk", "name": "add"}
    assert text_of(await replica_a.create(input="a", tools=[mcp_server.tool()], tool_choice=choice)) == "ok"
    assert [request.get("tool_choice") for request in engine.requests] == ["required", None]


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        (("add", {"a": "many"}), "validation"),
        (("add", "[1]"), "not a JSON object"),
        (("pad", {"size": 1001}), "larger than"),
        (("pad", {"size": 5_000_000}), "larger than"),
        (("pay", {"to": "Ada", "seconds": 50}), "within 4 seconds"),
    ],
    ids=["refused", "malformed", "large", "huge", "slow"],
)
async def test_a_failure_goes_to_the_model_and_into_the_item_and_spoils_no_other_call(
    replica_b, engine, mcp_server, failing, reason
):
    engine.will(mcp_calls(failing, ADD), mcp_calls(ADD))
    response = await replica_b.stream_to_end(input="a", tools=[mcp_server.tool()])
    failed, *others = items_of(response, "mcp_call")
    assert (failed["status"], failed["output"], response["status"]) == ("failed", None, "completed")
    assert reason in json.dumps(failed["error"])
    assert reason in engine.said[2][1]
    assert [made["output"] for made in others] == ["1234", "1234"]


async def test_a_server_that_cannot_be_listed_fails_the_turn_before_the_engine(replica_a, engine, mcp_server):
    tools = [mcp_server.tool("/open/broken")]
    assert (await replica_a.refused(424, input="a", tools=tools, stream=True))["code"] == "mcp_list_tools_failed"
    failed = await replica_a.stream_to_end(input="a", tools=tools, background=True)
    assert (failed["status"], bool(failed["output"][0]["error"]), engine.requests) == ("failed", True, [])


async def test_a_failure_after_a_call_tells_the_sdk_not_to_retry(replica_a, engine, mcp_server):
    engine.will(mcp_calls(ADD), Answer(["half"], finish=None))
    reply = await replica_a.ask(input="a", tools=[mcp_server.tool()])
    assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "false")


async def test_a_call_that_a_leaving_client_cut_off_is_not_made_again(replica_a, engine, mcp_server):
    engine.will(mcp_calls(("pay", {"to": "Ada", "seconds": 50})))
    stream = replica_a.events(input="a", tools=[mcp_server.tool()])
    response = (await read_until(stream, "mcp_call.in_progress"))[0]["response"]
    await until(lambda: mcp_server.ran)
    await stream.aclose()

    async def continues():
        return (await replica_a.ask(input="b", tools=[mcp_server.tool()], **after(response))).is_success

    await until(continues)
    assert ("may or may not have run" in engine.said[2][1], mcp_server.ran) == (True, ["pay Ada"])


@pytest.mark.parametrize(
    "path", ["/closed", "/opening", "/open/../closed", "/open/%2e%2e/closed", "/closed?/open", "/closed#/open"]
)
async def test_a_url_outside_the_list_is_never_contacted(replica_a, mcp_server, path):
    error = await replica_a.refused(input="a", tools=[mcp_server.tool(path)])
    assert (error["code"], mcp_server.paths) == ("mcp_server_not_allowed", [])


async def test_another_port_or_scheme_or_a_login_is_outside_the_list(replica_a, engine, mcp_server):
    disguised = f"{mcp_server.origin}@{engine.url.removeprefix('http://')}/open"
    for url in (f"{engine.url}/open", mcp_server.allowed.replace("http", "https"), disguised, "", "/open"):
        assert (await replica_a.refused(input="a", tools=[mcp_server.tool(server_url=url)]))[
            "code"
        ] == "mcp_server_not_allowed"
    assert (mcp_server.paths, "/open" in engine.paths) == ([], False)


async def test_a_redirect_out_of_the_list_is_not_followed(replica_a, mcp_server):
    await replica_a.refused(424, input="a", tools=[mcp_server.tool("/open/away")])
    assert set(mcp_server.paths) == {"/open/away"}


@pytest.mark.parametrize("leak", ["error", "result", "tool_choice"])
async def test_credentials_reach_their_server_and_nothing_else(replica_b, engine, mcp_server, replica_store_url, leak):
    secret = f"s3cret-{leak}"
    tool = mcp_server.tool(
        f"/open/mcp?key={secret}-url", authorization=f"{secret}-token", headers={"X-Api-Key": f"{secret}-header"}
    )
    engine.will(mcp_calls(ADD if leak == "tool_choice" else ("whoami", {"fail": leak == "error"})))
    choice = {"type": "allowed_tools", "tools": [tool]} if leak == "tool_choice" else "auto"
    events = await replica_b.all_events(input="a", tools=[tool], tool_choice=choice, background=True)
    assert events[-1]["type"] == "response.completed"
    sent = {(headers["authorization"], headers["x-api-key"]) for headers in mcp_server.headers}
    assert sent == {(f"Bearer {secret}-token", f"{secret}-header")}
    assert secret not in f"{events} {engine.requests} {engine.headers} {replica_b.server.log}"
    assert not raw_store.copies(replica_store_url, secret)


async def test_the_callers_own_key_never_reaches_a_tool_server(replica_a, mcp_server):
    await wait_until_finished(replica_a, await replica_a.create(input="a", tools=[mcp_server.tool()], background=True))
    assert mcp_server.headers
    assert replica_a.key not in str(mcp_server.headers)
