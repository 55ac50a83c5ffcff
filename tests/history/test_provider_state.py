"""What a provider wants back on the next turn reaches it exactly, however the client keeps the history."""

import base64
import json
import random

import pytest

from proxy.translation.entries import Reasoning
from proxy.translation.lowering import lower
from proxy.translation.provider_state import ProviderState, StateFields
from proxy.wire.chat import STATE_FIELDS, Delta
from proxy.wire.items import ReasoningItem
from tests.support.client import WEATHER, after, function_output, items_of, user
from tests.support.engine import Answer, call, thought
from tests.support.mcp_server import approval_of
from tests.support.shapes import portable_messages
from tests.translation.pure import cut_at_random

SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
TEXT_BLOCK = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
ENCRYPTED_BLOCK = {"type": "reasoning.encrypted", "data": "b3BhcXVl", "index": 0}
KEPT_BY_CLIENTS = ("type", "role", "content", "summary", "encrypted_content", "call_id", "name", "arguments")


def signed(delta):
    return {"tool_calls": [delta["tool_calls"][0] | SIGNED]}


def state_in(holder):
    return {name: holder[name] for name in STATE_FIELDS if name in holder}


def assistants(engine):
    return [message for message in portable_messages(engine.last["messages"]) if message["role"] == "assistant"]


def details(*blocks):
    return {"reasoning_details": list(blocks)}


def thinking(**fields):
    blocks = [{"type": "thinking", "thinking": "", "signature": ""} | fields]
    return {"thinking_blocks": blocks, "provider_specific_fields": {"thinking_blocks": blocks}}


REPLIES = {
    "gemini": (
        [signed(call("weather")), call("weather", call_id="call_2", index=1)],
        {},
        [SIGNED, {}],
    ),
    "gemini, after the text": (["Sunny", {"content": ".", **SIGNED}], SIGNED, []),
    "gemini, after the arguments": (
        [call("weather"), {"tool_calls": [{"index": 0, **SIGNED}]}],
        {},
        [SIGNED],
    ),
    "openrouter": (
        [
            thought("Lo") | details(TEXT_BLOCK | {"text": "Lo"}),
            thought("ok.") | details(TEXT_BLOCK | {"text": "ok."}),
            details(TEXT_BLOCK | {"signature": "c2ln"}),
            "Checking.",
            call("weather"),
            details(ENCRYPTED_BLOCK),
        ],
        details(TEXT_BLOCK | {"text": "Look.", "signature": "c2ln"}, ENCRYPTED_BLOCK),
        [{}],
    ),
    "litellm": (
        [
            thought("Lo") | thinking(thinking="Lo"),
            thought("ok.") | thinking(thinking="ok."),
            thinking(thinking="Look.", signature="c2ln"),
            {"provider_specific_fields": {"thought_signatures": ["one"], "citations": None}},
            {"provider_specific_fields": {"thought_signatures": ["two"]}},
            call("weather"),
        ],
        {
            "thinking_blocks": [{"type": "thinking", "thinking": "Look.", "signature": "c2ln"}],
            "provider_specific_fields": {"thought_signatures": ["one", "two"]},
        },
        [{}],
    ),
}


@pytest.mark.parametrize("way", ["chain", "conversation", "stored replay", "unstored replay", "references"])
@pytest.mark.parametrize("provider", REPLIES)
async def test_state_comes_back_exactly(gateway, engine, provider, way):
    steps, on_message, on_calls = REPLIES[provider]
    engine.will(Answer(steps))
    body = {"tools": [WEATHER], "store": way != "unstored replay"}
    if way == "conversation":
        body["conversation"] = (await gateway.ok("POST", "/v1/conversations", json={}))["id"]
    first = await gateway.stream_to_end(input="a", **body)
    added = [function_output(item["call_id"]) for item in items_of(first, "function_call")] or [user("b")]
    if way == "chain":
        body |= after(first)
    elif way == "references":
        added = [user("a"), *({"type": "item_reference", "id": item["id"]} for item in first["output"]), *added]
    elif way != "conversation":
        kept = [{name: item[name] for name in KEPT_BY_CLIENTS if name in item} for item in first["output"]]
        added = [user("a"), *kept, *added]
    await gateway.create(input=added, **body)
    (message,) = assistants(engine)
    assert (state_in(message), [state_in(made) for made in message.get("tool_calls", ())]) == (on_message, on_calls)


async def test_a_whole_reply_has_its_state_before_its_answer(gateway, engine):
    blocks = [TEXT_BLOCK | {"text": "One."}, TEXT_BLOCK | {"text": "Two."}]
    message = {"role": "assistant", "content": "A", **details(*blocks)}
    engine.routes["/v1/chat/completions"] = lambda _: {"choices": [{"message": message, "finish_reason": "stop"}]}
    first = await gateway.create(input="a")
    assert [item["type"] for item in first["output"]] == ["reasoning", "message"]
    engine.routes.clear()
    await gateway.create(input="b", **after(first))
    assert assistants(engine) == [message]


async def test_fields_with_nothing_to_return_add_no_item(gateway, engine):
    engine.will(Answer([{"content": "A", "reasoning_details": [], "provider_specific_fields": {"refusal": None}}]))
    assert [item["type"] for item in (await gateway.stream_to_end(input="a"))["output"]] == ["message"]


async def test_state_is_sealed_for_its_tenant_and_sent_to_its_model_alone(gateway, engine):
    engine.will(Answer([thought("Look."), signed(call("weather"))]), Answer([signed(call("weather", call_id="2"))]))
    first = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert b"c2lnbmVk" not in base64.b64decode(first["output"][0]["encrypted_content"].rpartition(".")[2])
    history = [user("a"), *first["output"], function_output("call_1")]
    second = await gateway.stream_to_end(input=history, tools=[WEATHER], model="another")
    assert "c2lnbmVk" not in json.dumps(engine.last) and assistants(engine)[0]["reasoning"] == "Look."
    history += [*second["output"], function_output("2")]
    for model, expected in (("another", [{}, SIGNED]), ("m", [SIGNED, {}])):
        await gateway.create(input=history, model=model)
        assert [state_in(message["tool_calls"][0]) for message in assistants(engine)] == expected
    await gateway.with_key("another").create(input=history)
    assert "c2lnbmVk" not in json.dumps(engine.last)


async def test_hosted_calls_that_were_made_together_return_together(replica_a, engine, mcp_server):
    def adding(asked):
        name = next(tool["function"]["name"] for tool in asked["tools"] if "add" in tool["function"]["name"])
        return Answer([signed(call(name, {"a": 1, "b": 2})), call(name, {"a": 3, "b": 4}, "call_2", 1)])

    engine.will(adding, adding)
    first = await replica_a.stream_to_end(input="a", tools=[mcp_server.tool()])
    within_turn = engine.last["messages"]
    assert [[state_in(made) for made in message["tool_calls"]] for message in assistants(engine)] == [[SIGNED, {}]] * 2
    await replica_a.create(input="b", **after(first))
    assert engine.last["messages"][: len(within_turn)] == within_turn


async def test_a_signed_call_stays_first_and_outlasts_its_approval(replica_a, engine, mcp_server):
    def both(asked):
        name = next(tool["function"]["name"] for tool in asked["tools"] if "add" in tool["function"]["name"])
        return Answer([signed(call(name, {"a": 1, "b": 2})), call("weather", call_id="call_2", index=1)])

    engine.will(both)
    tools = [WEATHER, mcp_server.tool(require_approval=None)]
    first = await replica_a.stream_to_end(input="a", tools=tools)
    (request,) = items_of(first, "mcp_approval_request")
    await replica_a.create(input=[function_output("call_2"), approval_of(request)], tools=tools, **after(first))
    (message,) = assistants(engine)
    assert [(made["id"] == "call_2", state_in(made)) for made in message["tool_calls"]] == [(False, SIGNED), (True, {})]


def test_blocks_are_the_same_however_they_are_split():
    rng = random.Random(12)
    for _ in range(200):
        blocks, fields = [], StateFields()
        for _ in range(rng.randint(1, 4)):
            text = "".join(rng.choices("ab ", k=rng.randint(1, 12)))
            if rng.random() < 0.3:
                blocks.append(rng.choice([ENCRYPTED_BLOCK, "opaque"]))
                fragments = blocks[-1:]
            else:
                blocks.append(TEXT_BLOCK | {"text": text, "signature": "c2ln"})
                fragments = [TEXT_BLOCK | {"text": piece, "signature": None} for piece in cut_at_random(text, rng)]
                fragments.append(TEXT_BLOCK | {"text": rng.choice(["", text]), "signature": "c2ln"})
            for fragment in fragments:
                fields.feed(Delta(reasoning_details=[fragment]))
        assert fields.whole() == details(*blocks)


def test_the_sealed_form_is_a_stored_format():
    item = ReasoningItem()
    item.has_state = True
    item.opened = (
        b'{"text":"Hm.","state":{"model":"m","message":{"extra_content":1},"calls":{"c":{"extra_content":2}}}}'
    )
    state = ProviderState("m", {"extra_content": 1}, {"c": {"extra_content": 2}})
    assert lower(item, "input") == [Reasoning("Hm.", state)]
