"""An approval runs the one call that was asked about, once."""

import pytest

from tests.support.client import after, items_of, text_of, user
from tests.support.conversations import Conversation
from tests.support.engine import PADDING, RESET, Answer
from tests.support.mcp_server import calls
from tests.support.shapes import portable_messages

ADD, PAY = ("add", {"a": 1, "b": 2}), ("pay", {"to": "Ada"})


@pytest.fixture
def tools(desk):
    return [desk.tool(require_approval=None)]


def answer(request, approve=True, **more):
    return {"type": "mcp_approval_response", "approval_request_id": request["id"], "approve": approve, **more}


async def ask(client, engine, tools, *wanted, **body):
    engine.will(calls(*wanted or [PAY]))
    response = await client.stream_to_end(input="a", tools=tools, **body)
    return response, *items_of(response, "mcp_approval_request")


async def test_by_default_a_call_waits_and_is_then_made_once(one, two, engine, desk, tools):
    first, request = await ask(one, engine, tools)
    assert (request["name"], request["arguments"], desk.ran) == ("pay", '{"to": "Ada"}', [])
    second = await two.stream_to_end(input=[answer(request)], tools=tools, **after(first))
    assert items_of(second, "mcp_call")[0]["approval_request_id"] == request["id"]
    assert engine.said == [("user", "a"), ("assistant", ""), ("tool", "paid Ada")]
    await one.create(input=[answer(request), user("b")], tools=tools, **after(second))
    assert desk.ran == ["pay Ada"]


async def test_each_call_has_its_own_answer_and_the_model_hears_of_a_denial(one, engine, desk, tools):
    first, paying, adding, _ = await ask(one, engine, tools, PAY, ADD, ("pay", {"to": "Unanswered"}))
    await one.create(input=[answer(paying, False, reason="Too dear."), answer(adding)], tools=tools, **after(first))
    results = [
        message["content"] for message in portable_messages(engine.last["messages"]) if message["role"] == "tool"
    ]
    assert (results, desk.ran) == (["The user did not allow this call. Too dear.", "3"], ["add"])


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
async def test_a_filter_waives_approval_only_for_what_it_names(one, engine, desk, rule, waiting):
    _, *requests = await ask(one, engine, [desk.tool(require_approval=rule)], ADD, PAY)
    assert [request["name"] for request in requests] == waiting
    assert (desk.ran, len(engine.requests)) == ([] if "add" in waiting else ["add"], 1)


async def test_a_client_that_replays_can_approve_only_the_call_that_was_asked_about(one, engine, desk, tools):
    first, request = await ask(one, engine, tools, store=False)

    def replay(**changes):
        return [user("a"), first["output"][0], request | changes, answer(request)]

    await one.refused(input=replay(arguments='{"to": "Eve"}'), tools=tools)
    await one.refused(input=replay(name="add"), tools=tools)
    await one.refused(input=replay(id="mcpr_other"), tools=tools)
    await one.refused(input=replay(), tools=[desk.tool("/open/other")])
    await one.refused(input=replay(), tools=[desk.tool(allowed_tools=["add"])])
    await one.refused(input=replay())
    assert desk.ran == []
    await one.create(input=replay(), tools=tools, store=False)
    assert desk.ran == ["pay Ada"]


async def test_an_approval_from_another_chain_is_refused(one, engine, desk, tools):
    (_, request), (other, _) = await ask(one, engine, tools), await ask(one, engine, tools)
    error = await one.refused(input=[answer(request)], tools=tools, **after(other))
    assert (request["id"] in error["message"], desk.ran) == (True, [])


@pytest.mark.parametrize("approve", [True, False])
async def test_a_chain_goes_on_when_the_turn_that_asked_is_deleted(one, engine, desk, tools, approve):
    first, request = await ask(one, engine, tools)
    second = await one.create(input=[answer(request, approve)], tools=tools, **after(first))
    await one.ok("DELETE", f"/v1/responses/{first['id']}")
    assert text_of(await one.create(input="b", tools=tools, **after(second))) == "ok"
    assert desk.ran == ["pay Ada"] * approve


@pytest.mark.parametrize("kind", ["mcp_call", "mcp_approval_request", "mcp_approval_response"])
async def test_deleting_a_conversations_item_never_makes_a_call_again(one, engine, desk, tools, kind):
    talk = await Conversation.start(one)
    _, request = await ask(one, engine, tools, conversation=talk.id)
    await one.create(input=[answer(request)], tools=tools, conversation=talk.id)
    await talk.remove(next(item for item in await talk.items() if item["type"] == kind))
    await one.create(input="b", tools=tools, conversation=talk.id)
    assert desk.ran == ["pay Ada"]


async def test_an_approval_is_spent_once_it_is_stored_even_on_the_replica_that_stored_it(one, engine, desk, tools):
    first, request = await ask(one, engine, tools)
    warm_up = await one.create(input=[answer(request)], tools=tools, generate=False, **after(first))
    await one.create(input="b", tools=tools, **after(warm_up))
    assert desk.ran == []


async def test_a_stored_approval_is_not_used_again_after_a_turn_that_fails(one, engine, desk, tools):
    talk = await Conversation.start(one)
    _, request = await ask(one, engine, tools, conversation=talk.id)
    await talk.add(answer(request))
    engine.will(Answer(["half", PADDING, RESET]))
    assert (await one.stream_to_end(input=[], tools=tools, conversation=talk.id))["status"] == "failed"
    ran_by_then = desk.ran.copy()
    await one.create(input="b", tools=tools, conversation=talk.id)
    assert desk.ran == ran_by_then
