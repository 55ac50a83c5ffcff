"""A model that slips is asked again, once, and then the turn fails where the client can see it."""

import json

import pytest

from tests.support.client import WEATHER, after, function_output, items_of, text_of, user
from tests.support.engine import Answer, Refusal, call, script_paused_answer, sse, thought
from tests.support.shapes import portable_messages
from tests.translation.pure import more_arguments

DAYS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}}}
STRICT = WEATHER | {"parameters": DAYS | {"required": ["city"], "additionalProperties": False}, "strict": True}
OSLO = ("weather", {"city": "Oslo"})
GOOD = Answer([call(*OSLO)], "tool_calls")
ROUND = [
    user("a"),
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
    function_output("c"),
]
LONG = "word " * 100
UNPARSED = "error parsing tool call: raw='{', err=unexpected end"


def calls_in(response):
    done = [item for item in items_of(response, "function_call") if item["status"] == "completed"]
    return [(item["name"], json.loads(item["arguments"])) for item in done]


SLIPS = {
    "broken JSON": (Answer([call("weather", "{city")]), "invalid_tool_call"),
    "a wrong type": (Answer([call("weather", {"city": "Oslo", "days": "many"})]), "invalid_tool_call"),
    "a broken bound": (Answer([call("weather", {"city": "Oslo", "days": 10})]), "invalid_tool_call"),
    "a missing member": (Answer([call("weather", "")]), "invalid_tool_call"),
    "unreadable markup": (
        Answer(['<tool_call>{"name": "weather", "arguments": {x}}</tool_call>']),
        "malformed_tool_call",
    ),
    "the engine's parser fails": (Refusal(500, UNPARSED), "malformed_tool_call"),
    "nothing": (Answer(["\n"]), "no_answer"),
    "only reasoning": (Answer([thought("Hm.")]), "no_answer"),
}


@pytest.mark.parametrize("slip", [slip for slip, _ in SLIPS.values()], ids=SLIPS)
async def test_the_model_is_asked_again(create_response, engine, slip):
    engine.will(slip, GOOD)
    response = await create_response(input=ROUND, tools=[STRICT])
    assert (calls_in(response), text_of(response), len(items_of(response, "function_call"))) == ([OSLO], "", 1)

    first, second = engine.requests
    assert portable_messages(second["messages"])[:-1] == first["messages"] and second["tools"] == first["tools"]
    await create_response(input=[function_output("call_1")], tools=[STRICT], **after(response))
    assert [role for role, _ in engine.said] == ["user", "assistant", "tool", "assistant", "tool"]


@pytest.mark.parametrize(("slip", "code"), SLIPS.values(), ids=SLIPS)
async def test_a_second_slip_fails_the_turn(gateway, engine, slip, code):
    engine.default = slip
    assert ((await gateway.refused(502, input=ROUND, tools=[STRICT]))["code"], len(engine.requests)) == (code, 2)


async def test_a_failure_after_output_is_in_the_stream(gateway, engine):
    engine.default = Answer(["Looking.", call("weather", "{city")])
    response = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert (response["status"], calls_in(response)) == ("failed", []) and "JSON" in response["error"]["message"]


async def test_what_can_be_mended_costs_no_generation(create_response, engine):
    markup = "<function=Weather><parameter=city>Oslo</parameter><parameter=days>2</parameter></function>"
    engine.will(Answer(["<think>Hm.</think>", markup]))
    response = await create_response(input="a", tools=[STRICT], tool_choice="required")
    assert (calls_in(response), len(engine.requests)) == ([("weather", {"city": "Oslo", "days": 2})], 1)


async def test_only_the_wrong_call_is_made_again_and_under_its_schema(create_response, engine):
    bergen, tromso = call("weather", {"city": "Bergen"}, "call_2", 1), call("weather", {"city": "Tromsø"}, "call_3", 2)
    engine.will(Answer([call("weather", {"town": "Oslo"}), bergen, tromso]), Answer(['{"city": "Oslo"}']))
    response = await create_response(input="a", tools=[STRICT])
    assert [arguments["city"] for _, arguments in calls_in(response)] == ["Oslo", "Bergen", "Tromsø"]
    assert engine.last["response_format"]["json_schema"]["schema"] == STRICT["parameters"]
    assert '{"town": "Oslo"}' in engine.said[-1][1] and response["usage"]["output_tokens"] == 10


async def test_a_call_that_stands_is_not_delivered_twice(create_response, engine):
    bergen = call("weather", {"city": "Bergen"})
    engine.will(*(Answer([bergen, call("weather", second, "call_2", 1)]) for second in ("{city", {"city": "Oslo"})))
    assert calls_in(await create_response(input="a", tools=[WEATHER])) == [("weather", {"city": "Bergen"}), OSLO]


async def test_a_reply_with_many_wrong_calls_fails_at_once(gateway, engine):
    engine.default = Answer([call("weather", "{city", f"call_{index}", index) for index in range(5)])
    assert ((await gateway.refused(502, input="a", tools=[WEATHER]))["code"], len(engine.requests)) == (
        "invalid_tool_call",
        1,
    )


async def test_a_schema_that_the_grammar_refuses_is_asked_for_as_any_json(create_response, engine):
    engine.will(Answer([call("weather", "{city")]))
    refusal = Refusal(400, "The regular expression is not supported")
    engine.default = lambda asked: refusal if "json_schema" in asked["response_format"] else Answer(['{"city":"Oslo"}'])
    assert calls_in(await create_response(input="a", tools=[WEATHER])) == [OSLO]


async def test_a_tool_that_is_not_strict_gets_what_the_model_gave(create_response, engine):
    engine.will(Answer([call("weather", {"days": "many"})]))
    response = await create_response(input="a", tools=[STRICT | {"strict": False}])
    assert (calls_in(response), len(engine.requests)) == ([("weather", {"days": "many"})], 1)


async def test_an_update_with_no_diff_is_made_again(create_response, engine):
    update = {"type": "update_file", "path": "a"}
    engine.will(Answer([call("apply_patch", update)]), Answer([json.dumps(update | {"diff": "@@\n-a\n+b"})]))
    (item,) = (await create_response(input="a", tools=[{"type": "apply_patch"}]))["output"]
    assert item["operation"]["diff"] == "@@\n-a\n+b" and "'diff' is missing" in engine.said[-1][1]


async def test_long_arguments_stream(gateway, engine):
    resume = script_paused_answer(engine, call("weather", f'{{"city": "{LONG}'), then=[more_arguments('"}')])
    async for event in gateway.events(input="a", tools=[STRICT]):
        if event["type"] == "response.function_call_arguments.delta":
            resume.set()
    assert calls_in(event["response"]) == [("weather", {"city": LONG})]


async def test_long_arguments_that_turn_out_wrong_are_never_whole(gateway, engine):
    engine.will(Answer([call("weather", f'{{"city": "{LONG}'), more_arguments('", "days": 10}')]), GOOD)
    response = await gateway.stream_to_end(input="a", tools=[STRICT])
    wrong, right = response["output"]
    assert (wrong["status"], wrong["arguments"][-2:], calls_in(response)) == ("incomplete", "10", [OSLO])
    await gateway.create(input=[function_output(right["call_id"])], tools=[STRICT], **after(response))
    assert len(portable_messages(engine.last["messages"])[1]["tool_calls"]) == 1


async def test_a_parser_that_fails_within_the_stream(gateway, engine):
    failure = sse(error={"message": UNPARSED, "code": 500})
    engine.will(Answer(["Looking.", call("weather", '{"ci'), failure], None), GOOD)
    response = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert (response["output"][0]["phase"], text_of(response), calls_in(response)) == ("commentary", "Looking.", [OSLO])


async def test_a_call_that_a_parser_kept_out_of_the_stream_is_asked_for_whole(gateway, engine):
    markup = "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"
    engine.default = lambda asked: Answer([] if asked["stream"] else [markup], usage={"completion_tokens": 20})
    assert calls_in(await gateway.stream_to_end(input="a", tools=[WEATHER])) == [OSLO]


async def test_an_invented_tool_is_not_sent_to_a_client_that_has_none(create_response, gateway, engine):
    engine.will(Answer(["Searching. ", call("search")]), Answer(["I cannot search."]))
    response = await create_response(input="a")
    assert [item["phase"] for item in response["output"]] == ["commentary", "final_answer"]
    assert "does not exist" in engine.said[-1][1]
    engine.default = Answer([call("search")])
    assert (await gateway.refused(502, input="a"))["code"] == "invalid_tool_call"


@pytest.mark.parametrize("asked", [{"input": "Say nothing."}, {"input": ROUND, "stop": ["A"]}], ids=["user", "stop"])
async def test_silence_may_be_the_answer(create_response, engine, asked):
    engine.will(Answer([""]))
    response = await create_response(tools=[WEATHER], **asked)
    assert (response["status"], response["output"], len(engine.requests)) == ("completed", [], 1)


@pytest.mark.parametrize("slip", [slip for slip, _ in SLIPS.values() if isinstance(slip, Answer)])
async def test_with_no_tokens_left_the_turn_is_incomplete(create_response, engine, slip):
    engine.will(slip)
    response = await create_response(input=ROUND, tools=[STRICT], max_output_tokens=5)
    assert (response["status"], calls_in(response), len(engine.requests)) == ("incomplete", [], 1)


async def test_a_second_try_that_is_cut_off_is_incomplete(create_response, engine):
    engine.will(Answer([call("weather", "{city")]), Answer(['{"city": "Os'], "length"))
    response = await create_response(input="a", tools=[WEATHER])
    assert (response["status"], response["output"]) == ("incomplete", [])


@pytest.mark.parametrize("start", ['[{"na', '<tool_call>\n{"name": "weather", "arguments": {"ci'])
async def test_a_forced_call_that_is_cut_off_shows_no_markup(create_response, engine, start):
    engine.will(Answer([start], "length"))
    response = await create_response(input="a", tools=[WEATHER], tool_choice="required")
    assert (response["status"], response["output"]) == ("incomplete", [])


async def test_markup_that_a_tool_returned_is_only_repeated(create_response, engine):
    markup = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
    engine.default = Answer([markup])
    repeated = await create_response(input=[*ROUND[:2], function_output("c", f"A page: {markup}")], tools=[WEATHER])
    assert (text_of(repeated), calls_in(repeated)) == (markup, [])
    assert calls_in(await create_response(input="a", instructions=f"Call so: {markup}", tools=[WEATHER]))


def as_json(schema, **more):
    return {"format": {"type": "json_schema", "name": "answer", "schema": schema, **more}}


async def test_an_answer_in_the_callers_own_shape_is_no_call(create_response, engine):
    engine.default = Answer([answer := '{"name": "weather", "arguments": {}}'])
    plan = {"type": "object", "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}}}
    assert text_of(await create_response(input="a", tools=[WEATHER], text=as_json(plan))) == answer
    assert calls_in(await create_response(input="a", tools=[WEATHER], text=as_json(DAYS))) == [("weather", {})]


@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["alone", "with tools"])
async def test_the_response_schema_ends_that_one_prompt(gateway, engine, tools):
    first = await gateway.create(input="a", instructions="Rule.", tools=tools)
    before = engine.last["messages"]
    text = as_json(DAYS, description="A forecast")
    second = await gateway.create(input="b", instructions="Rule.", tools=tools, text=text, **after(first))
    *earlier, note = portable_messages(engine.last["messages"])
    assert earlier[: len(before)] == before and "A forecast" in note["content"] and '"maximum":9' in note["content"]
    await gateway.create(input="c", **after(second))
    assert "forecast" not in json.dumps(engine.last)
