"""A model's slips, scripted token by token, through vLLM's own parsers (hermes and qwen3) and then the gateway."""

import json

import pytest

from tests.real_engines.servers import CACHE_BLOCK, CONTEXT_LENGTH
from tests.real_engines.steps import LONG_QUESTION, ROOMY, SHORT, call_for, call_of
from tests.support.client import WEATHER, after, items_of, text_of, user

pytestmark = pytest.mark.parametrize("real_engine", ["vllm"], indirect=True)

OSLO = [("weather", {"city": "Oslo"})]
QWEN_XML = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
DIALECTS = {
    "qwen xml": f"<tool_call>\n{QWEN_XML}\n</tool_call>",
    "no opener": f"{QWEN_XML}\n</tool_call>",
    "a list": '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>',
    "glm": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
    "mistral": '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    "bare json": '{"name": "weather", "arguments": {"city": "Oslo"}}',
}
FORECAST = WEATHER | {
    "parameters": {
        "type": "object",
        "properties": {"days": {"type": "integer"}, "cities": {"type": "array", "items": {"type": "string"}}},
    }
}


@pytest.fixture(params=["whole", "streamed"])
def turn(request, client):
    """Runs a turn, whole or as a stream, and returns its final Response."""
    run = client.create if request.param == "whole" else client.stream_to_end
    return lambda **body: run(**ROOMY | {"input": "How is Oslo?"} | body)


def calls_of(response):
    return [(call["name"], json.loads(call["arguments"])) for call in items_of(response, "function_call")]


def thought_of(response):
    return "".join(part["text"] for item in items_of(response, "reasoning") for part in item["summary"]).strip()


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_call_in_a_dialect_that_the_parser_misses(turn, real_engine, dialect):
    response = await turn(tools=[WEATHER], **real_engine.saying(DIALECTS[dialect]))

    assert (response["status"], calls_of(response), text_of(response)) == ("completed", OSLO, "")


async def test_a_call_inside_the_reasoning(turn, real_engine):
    response = await turn(tools=[WEATHER], **real_engine.reasoning(f"I need it.\n{QWEN_XML}\n", ""))

    assert (calls_of(response), thought_of(response), text_of(response)) == (OSLO, "I need it.", "")


async def test_quoted_markup_stays_text(turn, real_engine):
    text = f"A call is written so:\n```\n{QWEN_XML}\n```\nEnd a thought with `</think>`."
    response = await turn(tools=[WEATHER], **real_engine.saying(text))

    assert (calls_of(response), text_of(response)) == ([], text)


@pytest.mark.parametrize("name", ["weather<|channel|>commentary", "functions.Weather:0"])
async def test_a_name_with_junk(turn, real_engine, name):
    response = await turn(tools=[WEATHER], **real_engine.saying(call_of(name, {"city": "Oslo"})))

    assert calls_of(response) == OSLO


@pytest.mark.parametrize(
    "arguments",
    [{"days": "7", "cities": '["Oslo"]'}, json.dumps({"days": 7, "cities": ["Oslo"]})],
    ids=["values as strings", "encoded twice"],
)
async def test_arguments_that_are_nearly_right(turn, real_engine, arguments):
    response = await turn(tools=[FORECAST], **real_engine.saying(call_of("weather", arguments)))

    assert calls_of(response) == [("weather", {"days": 7, "cities": ["Oslo"]})]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "weather"}], ids=["required", "named"])
@pytest.mark.parametrize("limit", [3, 22], ids=["in the tag", "in the arguments"])
async def test_a_forced_call_that_the_limit_cuts_shows_no_markup(turn, real_engine, choice, limit):
    said = real_engine.saying(call_for("Oslo, the capital of Norway"))
    response = await turn(tools=[WEATHER], tool_choice=choice, max_output_tokens=limit, **said)

    assert (response["status"], text_of(response)) == ("incomplete", "")
    assert all(call["status"] == "incomplete" for call in items_of(response, "function_call"))


async def test_the_answer_has_no_leading_blank_lines_and_logprobs_cover_it_alone(turn, real_engine):
    said = real_engine.reasoning("Let me see.\n", "\n\nIt is sunny.")
    response = await turn(include=["message.output_text.logprobs"], **said)

    reasoning, message = response["output"]
    [part] = message["content"]
    assert (thought_of(response), reasoning.get("content") or None) == ("Let me see.", None)
    assert part["text"] == "".join(token["token"] for token in part["logprobs"]) == "It is sunny."


async def test_a_block_that_the_template_opens_and_the_parser_misses(turn, real_engine):
    template = {"chat_template_kwargs": {"opening_tag": "<seed:think>"}}
    response = await turn(**template, **real_engine.saying("Let me see.\n</seed:think>\n\nIt is sunny."))

    assert (thought_of(response), text_of(response)) == ("Let me see.", "It is sunny.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [None, 8])
async def test_an_exactly_full_window_is_an_overflow(client, real_engine, stream, limit):
    text = "a" + " a" * (CONTEXT_LENGTH - real_engine.count_tokens(user("a")))
    assert real_engine.count_tokens(user(text)) == CONTEXT_LENGTH

    error = await client.refused(input=text, stream=stream, max_output_tokens=limit)

    assert error["code"] == "context_length_exceeded"


async def test_the_model_is_shown_the_response_schema_and_the_cached_prefix_is_kept(turn, real_engine):
    land = {"type": "string", "description": "A two-letter code"}
    form = {"type": "json_schema", "name": "place", "schema": {"type": "object", "properties": {"land": land}}}
    shown = {"enable_response_messages": True, **real_engine.saying('{"land": "NO"}')}
    first = await turn(**SHORT, input=LONG_QUESTION, **real_engine.saying("21"))
    second = await turn(**after(first), input="Where is Oslo?", text={"format": form}, **shown)
    third = await turn(**after(second), input="Again.", **shown)

    assert land["description"] in json.dumps(second["input_messages"])
    assert land["description"] not in json.dumps(third["input_messages"])
    for later in (second, third):
        assert later["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - CACHE_BLOCK
