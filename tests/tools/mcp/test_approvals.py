"""An approval runs the one call that was asked about, once."""

import pytest

from tests.support.client import after, items_of, text_of, user
from tests.support.conversations import Conversation
from tests.support.engine import PADDING, RESET, Answer
from tests.support.mcp_server import approval_of, mcp_calls
from tests.support.shapes import portable_messages

ADD, PAY = ("add", {"a": 1, "b": 2}), ("pay", {"to": "Ada"})


@pytest.fixture
def approval_tools(mcp_server):
    """A request's tools: the MCP server, with the default rule that every call needs approval."""
    return [mcp_server.tool(require_approval=None)]


async def ask(client, engine, tools, *wanted, **body):
    engine.will(mcp_calls(*wanted or [PAY]))
    response = await client.stream_to_end(input="a", tools=tools, **body)
    return response, *items_of(response, "mcp_approval_request")


async def test_by_default_a_call_waits_and_is_then_made_once(replica_a, replica_b, engine, mcp_server, approval_tools):
    first, request = await ask(replica_a, engine, approval_tools)
    assert (request["name"], request["arguments"], mcp_server.ran) == ("pay", '{"to": "Ada"}', [])
    second = await replica_b.stream_to_end(input=[approval_of(request)], tools=approval_tools, **after(first))
    assert items_of(second, "mcp_call")[0]["approval_request_id"] == request["id"]
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", "paid Ada")]
    await replica_a.create(input=[approval_of(request), user("b")], tools=approval_tools, **after(second))
    assert mcp_server.ran == ["pay Ada"]


async def test_each_call_has_its_own_answer_and_the_model_hears_of_a_denial(
    replica_a, engine, mcp_server, approval_tools
):
    first, paying, adding, _ = await ask(replica_a, engine, approval_tools, PAY, ADD, ("pay", {"to": "Unanswered"}))
    await replica_a.create(
        input=[approval_of(paying, False, reason="Too dear."), approval_of(adding)],
        tools=approval_tools,
        **after(first),
    )
    results = [
        message["content"] for message in portable_messages(engine.last["messages"]) if message["role"] == "tool"
    ]
    assert (results, mcp_server.ran) == (["The user did not allow this call. Too dear.", "3"], ["add"])


@pytest.mark.parametrize(
    ("rule", "waiting"),
    [
        ("always", ["add", "pay"]),
        ({}, ["add", "pay"]),
        ({"never": {"tool_names": []}}, ["add", "pay"]),
        ({"never": {"tool_names": ["add"]}}, ["pay"]),
        ({"never": {"read_only": True}}, ["pay"]),
        ({"never": {"tool_names": ["add", "pay"]}, "always": {"tool_names": ["pay"]}}, ["pay"]),
    ],
)
async def test_a_filter_waives_approval_only_for_what_it_names(replica_a, engine, mcp_server, rule, waiting):
    _, *requests = await ask(replica_a, engine, [mcp_server.tool(require_approval=rule)], ADD, PAY)
    assert [request["name"] for request in requests] == waiting
    assert (mcp_server.ran, len(engine.requests)) == ([] if "add" in waiting else ["add"], 1)


async def test_a_client_that_replays_can_approve_only_the_call_that_was_asked_about(
    replica_a, engine, mcp_server, approval_tools
):
    first, request = await ask(replica_a, engine, approval_tools, store=False)

    def replay(**changes):
        return [user("a"), first["output"][0], request | changes, approval_of(request)]

    await replica_a.refused(input=replay(arguments='{"to": "Eve"}'), tools=approval_tools)
    await replica_a.refused(input=replay(name="add"), tools=approval_tools)
    await replica_a.refused(input=replay(id="mcpr_other"), tools=approval_tools)
    await replica_a.refused(input=replay(), tools=[mcp_server.tool("/open/other")])
    await replica_a.refused(input=replay(), tools=[mcp_server.tool(allowed_tools=["add"])])
    await replica_a.refused(input=replay())
    assert mcp_server.ran == []
    await replica_a.create(input=replay(), tools=approval_tools, store=False)
    assert mcp_server.ran == ["pay Ada"]


async def test_an_approval_from_another_chain_is_refused(replica_a, engine, mcp_server, approval_tools):
    (_, request), (other, _) = (
        await ask(replica_a, engine, approval_tools),
        await ask(replica_a, engine, approval_tools),
    )
    error = await replica_a.refused(input=[approval_of(request)], tools=approval_tools, **after(other))
    assert (request["id"] in error["message"], mcp_server.ran) == (True, [])


@pytest.mark.parametrize("approve", [True, False])
async def test_a_chain_goes_on_when_the_turn_that_asked_is_deleted(
    replica_a, engine, mcp_server, approval_tools, approve
):
    first, request = await ask(replica_a, engine, approval_tools)
    second = await replica_a.create(input=[approval_of(request, approve)], tools=approval_tools, **after(first))
    await replica_a.ok("DELETE", f"/v1/responses/{first['id']}")
    assert text_of(await replica_a.create(input="b", tools=approval_tools, **after(second))) == "ok"
    assert mcp_server.ran == ["pay Ada"] * approve


@pytest.mark.parametrize("kind", ["mcp_call", "mcp_approval_request", "mcp_approval_response"])
async def test_deleting_a_conversations_item_never_makes_a_call_again(
    replica_a, engine, mcp_server, approval_tools, kind
):
    talk = await Conversation.start(replica_a)
    _, request = await ask(replica_a, engine, approval_tools, conversation=talk.id)
    await replica_a.create(input=[approval_of(request)], tools=approval_tools, conversation=talk.id)
    await talk.remove(next(item for item in await talk.items() if item["type"] == kind))
    await replica_a.create(input="b", tools=approval_tools, conversation=talk.id)
    assert mcp_server.ran == ["pay Ada"]


async def test_an_approval_is_spent_once_it_is_stored_even_on_the_replica_that_stored_it(
    replica_a, engine, mcp_server, approval_tools
):
    first, request = await ask(replica_a, engine, approval_tools)
    warm_up = await replica_a.create(input=[approval_of(request)], tools=approval_tools, generate=False, **after(first))
    await replica_a.create(input="b", tools=approval_tools, **after(warm_up))
    assert mcp_server.ran == []


async def test_a_stored_approval_is_not_used_again_after_a_turn_that_fails(
    replica_a, engine, mcp_server, approval_tools
):
    talk = await Conversation.start(replica_a)
    _, request = await ask(replica_a, engine, approval_tools, conversation=talk.id)
    await talk.add(approval_of(request))
    engine.will(Answer(["half", PADDING, RESET]))
    assert (await replica_a.stream_to_end(input=[], tools=approval_tools, conversation=talk.id))["status"] == "failed"
    ran_by_then = mcp_server.ran.copy()
    await replica_a.create(input="b", tools=approval_tools, conversation=talk.id)
    assert mcp_server.ran == ran_by_then
