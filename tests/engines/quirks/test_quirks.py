"""Requests are fitted to what one engine or model takes."""

import json

import pytest

from tests.support.client import WEATHER, assistant, function_call, function_output, text_of, user
from tests.support.engine import Answer, Refusal, ScriptedEngine

WINDOW = "This model's maximum context length is 16000 tokens."
TWO_CALLS = [user("a"), *map(function_call, ("call_1", "call_2")), *map(function_output, ("call_1", "call_2"))]
NO_PARSER = "Unable to generate parser for this template. Automatic parser generation failed:"


def tool_with(schema):
    return WEATHER | {"parameters": {"type": "object", "properties": {"maxLength": schema}}}


def schema_sent(request):
    return request["tools"][0]["function"]["parameters"]["properties"]["maxLength"]


@pytest.mark.parametrize(
    "message",
    [
        f"{WINDOW} However, you requested 32010 tokens (10 in the messages, 32000 in the completion).",
        f"'max_completion_tokens' is too large: 32000. {WINDOW[:-1]} and your request has 10 input tokens.",
        f"{WINDOW} However, you requested 32000 output tokens and your prompt contains at least 1 input tokens.",
        "Requested token count exceeds the model's maximum context length of 16000 tokens. You requested a total of "
        "32010 tokens: 10 tokens from the input messages and 32000 tokens for the completion.",
        "max_completion_tokens is too large: 32000.This model supports at most 16000 completion tokens.",
    ],
    ids=range(5),
)
async def test_an_output_limit_is_fitted_to_the_room_left(serve_gateway, engine, message):
    gateway = await serve_gateway(engine)
    engine.default = lambda asked: Refusal(400, message) if asked.get("max_tokens", 0) > 15990 else Answer(["fits"])
    response = await gateway.create(input="a", max_output_tokens=32000)
    assert (text_of(response), response["max_output_tokens"], len(engine.requests)) == ("fits", 32000, 2)
    assert engine.last.get("max_tokens", 15990) > 15900


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": f"{WINDOW} However, you requested 17100 tokens (17000 in the messages, 100 in the..."}},
        {"object": "error", "message": "The input (17000 tokens) is longer than the model's context length (16000)."},
        {"error": {"message": "too big", "type": "exceed_context_size_error", "n_ctx": 16000}},
        {"object": "error", "message": "The prompt length (17000) should not exceed max_num_tokens (16000)"},
    ],
    ids=["vllm", "sglang", "llama.cpp", "tensorrt-llm"],
)
async def test_overflow_has_one_code(gateway, engine, body):
    engine.default = Refusal(400, body)
    assert (await gateway.refused(input="a", max_output_tokens=100))["code"] == "context_length_exceeded"
    engine.default = Answer([b"data: %b\n\n" % json.dumps(body).encode()], finish=None)
    assert (await gateway.refused(input="a", stream=True))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("model", "asked", "taken", "tried"),
    [
        ("m", "xhigh", ["xhigh"], ["xhigh"]),
        ("m", "xhigh", ["high"], ["xhigh", "high"]),
        ("m", "minimal", [None], ["minimal", "low", None]),
        ("openai/gpt-oss-20b", "max", ["high"], ["high"]),
    ],
)
async def test_effort_steps_to_a_level_that_the_engine_takes(serve_gateway, engine, model, asked, taken, tried):
    gateway = await serve_gateway(engine)
    refusal = Refusal(400, "invalid reasoning value")
    engine.default = lambda request: Answer(["ok"]) if request.get("reasoning_effort") in taken else refusal
    await gateway.create(model=model, input="a", reasoning={"effort": asked})
    assert [request.get("reasoning_effort") for request in engine.requests] == tried


async def test_a_field_that_the_gateway_enforces_itself_is_given_up(serve_gateway, engine):
    gateway = await serve_gateway(engine)
    engine.will(Refusal(400, {"object": "error", "message": "parallel_tool_calls: Extra inputs are not permitted"}))
    await gateway.create(input="a", tools=[WEATHER], parallel_tool_calls=False)
    assert ["parallel_tool_calls" in request for request in engine.requests] == [True, False]


async def test_a_field_that_changes_the_answer_is_not_given_up(gateway, engine):
    engine.will(Refusal(400, "top_k: Extra inputs are not permitted"))
    assert "top_k" in (await gateway.refused(input="a", top_k=1))["message"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string", "maxLength": 524288}, "Failed to initialize samplers: failed to parse grammar"),
        ({"type": "string", "pattern": "a+"}, f"{NO_PARSER} JSON schema conversion failed:\nPattern must start with ^"),
        ({"type": "array", "items": True}, f"{NO_PARSER} JSON schema conversion failed:\nUnrecognized schema: true"),
        ({"type": "integer", "maximum": 1e30}, f"{NO_PARSER} At least one of min_value or max_value must be set"),
    ],
    ids=["bound", "pattern", "boolean schema", "huge maximum"],
)
async def test_a_schema_is_relaxed_only_for_an_engine_that_refuses_it(gateway, engine, schema, message):
    engine.default = lambda asked: Refusal(400, message) if schema_sent(asked) == schema else Answer(["ok"])
    for _ in range(2):
        engine.requests.clear()
        response = await gateway.create(input="a", tools=[tool_with(schema)])
        assert schema_sent(engine.requests[0]) == schema and schema_sent(engine.last)["type"] == schema["type"]
        assert response["tools"][0]["parameters"] == tool_with(schema)["parameters"]


async def test_mistral_gets_short_ids_and_strict_alternation(gateway, engine):
    await gateway.create(model="mistralai/Mistral-Small-3.2", input=[*TWO_CALLS, user("b")])
    messages = engine.last["messages"]
    assert [role for role, _ in engine.said] == ["user", "assistant", "tool", "tool", "assistant", "user"]
    ids = [made["id"] for made in messages[1]["tool_calls"]]
    assert ids == [message["tool_call_id"] for message in messages[2:4]]
    assert len(set(ids)) == 2 and all(len(name) == 9 and name.isalnum() for name in ids)


async def test_llama_3_gets_one_call_to_a_message(gateway, engine):
    await gateway.create(model="meta-llama/Llama-3.3-70B-Instruct", input=TWO_CALLS)
    ids = [m.get("tool_call_id") or [made["id"] for made in m["tool_calls"]] for m in engine.last["messages"][1:]]
    assert ids == [["call_1"], "call_1", ["call_2"], "call_2"]


async def test_kimi_gets_its_own_call_ids_numbered_through_a_chain(gateway, engine):
    first = await gateway.create(model="moonshotai/Kimi-K2", input=TWO_CALLS)
    again = [user('"id":"functions.x:9"'), function_call("call_3"), function_output("call_3")]
    await gateway.create(model="moonshotai/Kimi-K2", input=again, previous_response_id=first["id"])
    messages = engine.last["messages"]
    calls = [made for message in messages for made in message.get("tool_calls", ())]
    ids = [f"functions.{made['function']['name']}:{number}" for number, made in enumerate(calls)]
    assert len(ids) == 3 and ids == [made["id"] for made in calls]
    assert ids == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert ("user", '"id":"functions.x:9"') in engine.said


async def test_llama_cpp_is_known_by_its_model_list(start_gateway):
    with ScriptedEngine(card={"owned_by": "llamacpp", "meta": {"n_ctx": 4096}}) as engine:
        gateway = start_gateway("--message-shape", "m=single-call", engines=[engine])
        tools = [tool_with({"type": "string", "minLength": 1, "maxLength": 524288})]
        assert text_of(await gateway.stream_to_end(input=TWO_CALLS, tools=tools, top_logprobs=1)) == "ok"
        (asked,) = engine.requests
        assert (schema_sent(asked), asked["stream"]) == ({"type": "string", "minLength": 1}, False)
        assert len(asked["messages"]) == 5
        assert (await gateway.ok("GET", "/v1/models"))["models"][0]["context_window"] == 4096


async def test_ollama_is_not_left_to_cut_a_history_in_silence(start_gateway, engine):
    def native_chat(asked):
        fits = len(str(asked["messages"])) < 5000 or asked["truncate"]
        return {"done": True} if fits else Refusal(400, {"error": "the input length exceeds the context length"})

    engine.routes = {
        "/api/version": lambda _: {"version": "0.24.0"},
        "/api/ps": lambda _: {"models": [{"name": "m:latest", "context_length": 2048}]},
        "/api/chat": native_chat,
    }
    gateway, history = start_gateway(), [*[user("old " * 300), assistant("a")] * 8, *TWO_CALLS]
    assert (await gateway.refused(input=history))["code"] == "context_length_exceeded"
    assert not engine.requests
    await gateway.create(input=history, truncation="auto")
    assert len(str(engine.last["messages"])) < 5000
    assert (await gateway.ok("GET", "/v1/models"))["models"][0]["context_window"] == 2048
