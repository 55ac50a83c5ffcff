"""A server refuses or demands something that the gateway chose. The gateway adapts, and remembers what is safe to."""

import json
import logging

import pytest

from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import app_engine
from proxy.engines.errors import error_from_body
from proxy.engines.quirks import Negotiation
from proxy.translation.toolset import NO_TOOLS
from proxy.translation.transcript import Prompt
from proxy.wire.caller import Caller
from tests.support.api_calls import post_chat
from tests.support.client import WEATHER, function_call, function_output, user
from tests.support.engine import VLLM_CARD, Answer, Refusal
from tests.support.processes import until

THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
ROUND = [user("Show your reasoning and content."), function_call("c1"), function_output("c1")]
THOUGHT_ROUND = [ROUND[0], THOUGHT, *ROUND[1:]]
EMPTY_RESULT = [*ROUND[:2], function_output("c1") | {"output": ""}]
SCHEMA = {"format": {"type": "json_schema", "name": "any", "schema": {"type": "object"}}}
OBJECT = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
STRICT = WEATHER | {"strict": True, "parameters": OBJECT}
LIMIT = {"max_output_tokens": 32000}


def has(name):
    return lambda asked: f'"{name}":' in json.dumps(asked)


def any_message(test):
    return lambda asked: any(map(test, asked["messages"]))


def refuse(engine, *rules):
    """Each rule is a test of the request, and the message for one that meets it."""
    engine.default = lambda asked: next((Refusal(400, text) for test, text in rules if test(asked)), Answer(["{}"]))


async def attempts(gateway, engine, **body):
    engine.requests.clear()
    assert (await gateway.stream_to_end(**{"input": "a"} | body))["status"] == "completed"
    return len(engine.requests)


def extra(*place):
    return str([{"type": "extra_forbidden", "loc": place, "msg": "Extra inputs are not permitted", "input": "x"}])


@pytest.fixture
async def red(serve_gateway, engine):
    return (await serve_gateway(engine, api_key=["red:r", "blue:b"], probe_interval=0.1)).with_key("r")


@pytest.mark.parametrize(
    ("body", "is_refused", "message"),
    [
        ({}, has("stream_options"), "Unrecognized request argument supplied: stream_options"),
        ({}, has("cache_salt"), "property 'cache_salt' is unsupported"),
        ({"priority": 3}, has("priority"), extra("body", "priority")),
        ({}, lambda asked: "max_tokens" not in asked, "max_tokens: Field required"),
        (LIMIT, has("max_tokens"), "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        (LIMIT, lambda asked: asked["max_tokens"] != 4096, "Range of max_tokens should be [1, 4096]"),
        (LIMIT, lambda asked: asked["max_tokens"] != 8192, "`max_tokens` must be less than or equal to 8,192"),
        (LIMIT, lambda asked: asked["max_tokens"] != 8192, "maxOutputTokens: the range is 1 to 8193 (exclusive)"),
        (
            LIMIT,
            has("max_tokens"),
            "max_tokens is too large: 32000. This model supports at most 4096 completion tokens",
        ),
        ({"input": THOUGHT_ROUND}, has("reasoning_content"), extra("body", "messages", 1, "reasoning_content")),
        ({"input": THOUGHT_ROUND}, has("reasoning"), "Unknown field: messages[1].reasoning"),
        (
            {"input": ROUND},
            any_message(lambda m: "tool_calls" in m and not m.get("reasoning_content")),
            "thinking is enabled but reasoning_content is missing in assistant tool call message at index 1",
        ),
        ({"input": ROUND}, any_message(lambda m: m["content"] == ""), "text content blocks must be non-empty"),
        ({"input": ROUND}, any_message(lambda m: not m["content"]), "messages[1].content must not be empty"),
        ({"input": EMPTY_RESULT}, lambda asked: not asked["messages"][2]["content"], "content cannot be empty"),
        ({"text": SCHEMA}, has("json_schema"), "This response_format type is unavailable now"),
        ({"text": SCHEMA}, has("response_format"), "response_format is not supported by this model"),
        ({"tools": [STRICT]}, has("strict"), extra("body", "tools", 0, "function", "strict")),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, has("parallel_tool_calls"), extra("parallel_tool_calls")),
        ({"reasoning": {"effort": "minimal"}}, has("reasoning_effort"), "Unknown parameter: reasoning_effort"),
        ({"top_logprobs": 1}, lambda asked: asked["stream"], "logprobs is not supported with stream"),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
async def test_a_refusal_is_met_and_remembered(red, engine, body, is_refused, message):
    refuse(engine, (is_refused, message))
    assert await attempts(red, engine, **body) > 1
    assert await attempts(red, engine, **body) == 1


async def test_many_refusals_are_learned_in_one_turn_and_logged_once(red, engine, caplog):
    caplog.set_level(logging.INFO, "responses_gateway")
    names = ("stream_options", "cache_salt", "reasoning_content", "reasoning", "max_tokens")
    refuse(engine, *((has(name), f"property '{name}' is unsupported") for name in names))
    body = {"input": THOUGHT_ROUND, **LIMIT}
    assert [await attempts(red, engine, **body) for _ in range(2)] == [6, 1]
    assert engine.last["max_completion_tokens"] == 32000
    assert await attempts(red.with_key("b"), engine, **body) == 4  # Two of the five are shared.
    assert caplog.text.count("is now sent") == 5
    assert await attempts(red, engine, model="another", **body) == 6


async def test_a_remembered_change_touches_only_requests_that_need_it(red, engine):
    refuse(
        engine,
        (has("json_schema"), "response_format json_schema is not supported"),
        (lambda asked: asked.get("max_tokens", 0) > 4096, "max_tokens must be at most 4096"),
    )
    await attempts(red, engine, text=SCHEMA, **LIMIT)
    assert engine.last["response_format"] == {"type": "json_object"}
    await attempts(red, engine, max_output_tokens=50)
    assert (engine.last["max_tokens"], "response_format" in engine.last) == (50, False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": "Unknown field: cache_salt"}, "Bad prompt: Unknown field: cache_salt"),
        ({"stop": ["STREAM_OPTIONS"]}, "Unsupported value: 'STREAM_OPTIONS'"),
        ({"text": SCHEMA}, "response_format: the keyword 'oneOf' is not supported"),
        ({"input": THOUGHT_ROUND}, "reasoning_content is too long"),
        (LIMIT, "max_tokens must be at most 900 for a prompt of this size"),
        (LIMIT, "max_tokens is too high"),
    ],
    ids=range(6),
)
async def test_a_refusal_of_one_request_is_not_remembered(red, engine, body, message):
    engine.will(Refusal(400, message))
    engine.default = Answer(["{}"])
    assert await attempts(red, engine, **body) == 2
    refused = engine.requests[0]
    await attempts(red, engine, **body)
    assert engine.last == refused


async def test_no_tenant_turns_off_anothers_salt(red, engine):
    engine.will(Refusal(400, "Unknown field: cache_salt"))
    await attempts(red, engine)
    await attempts(red.with_key("b"), engine)
    assert "cache_salt" in engine.last


async def test_only_a_success_confirms_a_change(red, engine):
    engine.will(Refusal(400, "Unknown field: stream_options"), Refusal(400, "no"))
    await red.refused(input="a", stream=True)
    engine.will(*[Refusal(400, "stream_options and cache_salt: one of them is unknown")] * 2)
    assert await attempts(red, engine) == 3
    await attempts(red, engine)
    assert "stream_options" in engine.last


async def test_an_echo_of_the_request_calls_for_nothing(red, engine):
    engine.default = lambda asked: Refusal(400, str([{"type": "missing", "loc": ["x"], "input": asked}]))
    await red.refused(input=THOUGHT_ROUND, stream=True, **LIMIT)
    assert len(engine.requests) == 1


async def test_a_bad_schema_is_still_the_callers_error(red, engine, serve_gateway, start_engine):
    engine.will(Refusal(400, "Invalid schema for response_format 'any': 'oneOf' is not permitted"))
    assert "oneOf" in (await red.refused(input="a", text=SCHEMA))["message"]
    (vllm := start_engine(card=VLLM_CARD)).will(Refusal(400, "This json_schema is not supported by xgrammar"))
    await (await serve_gateway(vllm)).refused(input="a", text=SCHEMA)


@pytest.mark.parametrize("change", ["models", "restart"])
async def test_what_was_learned_is_forgotten_with_the_engine(serve_gateway, start_engine, change):
    gateway = await serve_gateway(engine := start_engine(), probe_interval=0.05)
    (known,) = gateway.fleet.engines
    engine.will(Refusal(400, "Unknown field: stream_options"))
    await attempts(gateway, engine)
    if change == "models":
        engine.models.append("new")
        await until(lambda: "new" in known.models)
    else:
        engine.close()
        await until(lambda: not known.healthy)
        engine = start_engine(port=engine.port)
    await attempts(gateway, engine)
    assert "stream_options" in engine.last


@pytest.mark.parametrize("name", ["extra_content", "reasoning_details"])
def test_another_providers_state_is_given_up(name):
    made = {"id": "c", "function": {}, "extra_content": {"google": {}}}
    message = {"role": "assistant", "content": "", "tool_calls": [made], "reasoning_details": [{}]}
    request, engine, caller = ChatRequest(Prompt.of([message]), NO_TOOLS, {"model": "m"}), app_engine(None), Caller("t")
    first = Negotiation(request, engine, caller)
    assert first.concede(error_from_body({"message": extra("messages", 0, name)}, 422))
    first.succeeded()
    sent = b"".join(Negotiation(request, engine, caller).request.encoded()).decode()
    assert [field in sent for field in ("extra_content", "reasoning_details")].count(True) == 1 and name not in sent


async def test_passthrough_gives_up_only_what_the_gateway_added(serve_gateway, engine):
    gateway = (await serve_gateway(engine, tenant={"red": {"keys": ["r"], "priority": 5}})).with_key("r")
    refuse(engine, *((has(name), extra("body", name)) for name in ("stream_options", "priority", "cache_salt")))
    assert (await post_chat(gateway, stream=True)).status_code == 200
    assert (await post_chat(gateway, priority=7)).status_code == 400
