"""Tool kinds end to end, `tool_choice` on engines that ignore it, and tools together with a schema."""

import json

import pytest

from tests.support.client import WEATHER, after, items_of, text_of, user
from tests.support.engine import Answer, call
from tests.support.shapes import portable_messages

CLOCK = {"type": "function", "name": "clock"}
BOTH = [CLOCK, WEATHER]
ONLY_WEATHER = {"type": "function", "name": "weather"}
SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}, "required": ["z"]}
AS_JSON = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA, "strict": True}}
PROSE = Answer(["I would rather talk."])


def offered(request):
    return [tool["function"]["name"] for tool in request.get("tools", [])]


def calls_in(response):
    return [(item["name"], json.loads(item["arguments"])) for item in items_of(response, "function_call")]


def allowed(mode):
    return {"type": "allowed_tools", "mode": mode, "tools": [ONLY_WEATHER]}


KINDS = {
    "custom_tool_call": ({"type": "custom", "name": "run"}, {"input": 'say "é😀"\n'}, {"output": "RESULT"}),
    "function_call": (
        {"type": "namespace", "name": "n" * 70, "description": "", "tools": [WEATHER]},
        {"a": 1},
        {"output": "RESULT"},
    ),
    "shell_call": (
        {"type": "shell"},
        {"commands": ["ls"]},
        {"output": [{"stdout": "", "stderr": "RESULT", "outcome": {"type": "timeout"}}]},
    ),
    "local_shell_call": ({"type": "local_shell"}, {"command": ["ls"]}, {"output": "RESULT"}),
    "apply_patch_call": (
        {"type": "apply_patch"},
        {"type": "create_file", "path": "a", "diff": "+a"},
        {"status": "failed", "output": "RESULT"},
    ),
    "tool_search_call": (
        {"type": "tool_search", "execution": "client"},
        {"query": "mail"},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "RESULT", "defer_loading": True}]},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_tool_makes_the_round_trip(create_response, engine, kind):
    tool, arguments, answer = KINDS[kind]
    engine.will(lambda asked: Answer([call(offered(asked)[0], arguments)], "tool_calls"))
    first = await create_response(input="a", tools=[tool])
    (made,) = first["output"]
    assert (made["type"], made["status"]) == (kind, "completed")

    result = {"type": f"{kind}_output", "call_id": made["call_id"]} | answer
    await create_response(input=[result], tools=[tool], **after(first))
    _, replayed, told = portable_messages(engine.last["messages"])
    function = replayed["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == (offered(engine.last)[0], arguments)
    assert "RESULT" in told["content"]


async def test_a_tool_whose_name_was_taken_is_replayed_under_the_name_that_it_was_given(gateway, engine):
    tools = [CLOCK | {"name": "n__weather"}, {"type": "namespace", "name": "n", "tools": [WEATHER]}]
    engine.will(lambda asked: Answer([call(offered(asked)[1])]))
    first = await gateway.create(input="a", tools=tools)
    await gateway.create(input=[{"call_id": "call_1", "output": "sun"}], tools=tools, **after(first))
    assert engine.last["messages"][1]["tool_calls"][0]["function"]["name"] == offered(engine.last)[1] != "n__weather"


async def test_what_input_declares_holds_for_the_rest_of_the_chain(gateway, engine):
    declared = {"type": "additional_tools", "role": "developer", "tools": BOTH}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": {"remove": [CLOCK]}}
    response = await gateway.create(input=[declared, user("a")], tools=[{"type": "web_search"}])
    assert response["tools"] == []
    for new in ([update, user("b")], "c"):
        response = await gateway.create(input=new, **after(response))
    settings = [(offered(request), request.get("reasoning_effort")) for request in engine.requests]
    assert settings == [(["clock", "weather"], None), (["weather"], "high"), (["weather"], "high")]


@pytest.mark.parametrize(
    ("choice", "shown", "sent"),
    [
        ("auto", ["clock", "weather"], None),
        ("required", ["clock", "weather"], "required"),
        (ONLY_WEATHER, ["weather"], "required"),
        (allowed("auto"), ["weather"], None),
        (allowed("required"), ["weather"], "required"),
    ],
)
async def test_an_engine_that_obeys_is_asked_once(create_response, engine, choice, shown, sent):
    engine.will(Answer(["Looking.", call("weather")]))
    response = await create_response(input="a", tools=BOTH, tool_choice=choice)
    assert [(offered(request), request.get("tool_choice")) for request in engine.requests] == [(shown, sent)]
    assert (text_of(response), calls_in(response), response["tool_choice"]) == ("Looking.", [("weather", {})], choice)


@pytest.mark.parametrize(
    ("choice", "first", "second"),
    [
        (ONLY_WEATHER, PROSE, '{"city": "Oslo"}'),
        (ONLY_WEATHER, Answer([call("clock")]), call("weather", {"city": "Oslo"})),
        ("required", PROSE, '```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```'),
        (allowed("auto"), Answer([call("clock")]), call("weather", {"city": "Oslo"})),
    ],
    ids=["named: prose", "named: another tool", "required: prose", "allowed: another tool"],
)
async def test_an_engine_that_ignores_the_choice_is_asked_again(create_response, engine, choice, first, second):
    engine.will(first, Answer([second]))
    response = await create_response(input="a", tools=BOTH, tool_choice=choice)
    assert (len(response["output"]), calls_in(response)) == (1, [("weather", {"city": "Oslo"})])
    assert response["usage"]["output_tokens"] == 10
    portable_messages(engine.last["messages"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("choice", "answer"),
    [("required", PROSE), *((choice, Answer([call("clock")])) for choice in ("none", ONLY_WEATHER, allowed("auto")))],
)
async def test_an_engine_that_never_obeys_fails_the_turn(gateway, engine, stream, choice, answer):
    engine.default = answer
    error = await gateway.refused(502, input="a", tools=BOTH, tool_choice=choice, stream=stream)
    assert (error["code"], len(engine.requests)) == ("tool_choice_not_honoured", 2)


async def test_none_shows_no_tool_and_delivers_no_call(create_response, engine):
    engine.will(Answer(["Words.", call("weather")]))
    response = await create_response(input="a", tools=BOTH, tool_choice="none", parallel_tool_calls=True)
    assert not engine.last.keys() & {"tools", "tool_choice", "parallel_tool_calls"}
    assert [item["phase"] for item in response["output"]] == ["final_answer"]


async def test_without_parallel_calls_only_the_first_is_delivered(create_response, engine):
    engine.will(Answer([call("weather"), call("clock", "{}", "call_2", 1)]))
    assert calls_in(await create_response(input="a", tools=BOTH, parallel_tool_calls=False)) == [("weather", {})]


async def test_a_schema_reaches_the_engine_in_its_own_order(create_response, engine):
    engine.will(Answer(['{"z":1}']))
    await create_response(input="a", text=AS_JSON)
    assert json.dumps(engine.last["response_format"]["json_schema"]["schema"]) == json.dumps(SCHEMA)


async def test_under_a_schema_the_model_can_still_call(create_response, engine):
    engine.will(Answer(["Looking.", call("weather")]))
    response = await create_response(input="a", tools=BOTH, text=AS_JSON)
    assert (text_of(response), calls_in(response)) == ("Looking.", [("weather", {})])
    assert ["response_format" in request for request in engine.requests] == [False]


async def test_with_tools_the_final_text_is_a_second_generation_under_the_schema(create_response, engine):
    engine.will(Answer(["It is one."]), Answer(['{"z":', "1}"]))
    response = await create_response(input="a", tools=BOTH, text=AS_JSON, max_output_tokens=50)
    assert (text_of(response), response["usage"]["total_tokens"]) == ('{"z":1}', 30)
    assert (engine.last["response_format"]["type"], engine.last["max_tokens"]) == ("json_schema", 45)
    await create_response(input="b", **after(response))
    assert engine.said == [("user", "a"), ("assistant", '{"z":1}'), ("user", "b")]


async def test_a_draft_that_uses_up_the_limit_is_incomplete(create_response, engine):
    engine.will(PROSE)
    response = await create_response(input="a", tools=BOTH, text=AS_JSON, max_output_tokens=5)
    assert (response["status"], len(engine.requests)) == ("incomplete", 1)


@pytest.mark.parametrize("tools", [[], BOTH], ids=["alone", "with tools"])
async def test_prose_never_completes_a_strict_schema(gateway, engine, tools):
    engine.default = PROSE
    assert (await gateway.refused(502, input="a", tools=tools, text=AS_JSON))["code"] == "format_not_honoured"
    assert (await gateway.stream_to_end(input="a", tools=tools, text=AS_JSON))["status"] == "failed"
