"""Tool calls through the engines' parsers, and schemas through their grammars."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.real_engines.servers import CACHE_BLOCK
from tests.real_engines.steps import ROOMY, call_for
from tests.support.client import WEATHER, after, function_output, items_of

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
STRICT_WEATHER = WEATHER | {"parameters": CITY, "strict": True}


class Capital(BaseModel):
    city: Literal["Oslo", "Lima"]


async def test_a_call_and_then_its_result(sdk, real_engine):
    first = await sdk.responses.create(
        **ROOMY, tools=[WEATHER], input="How is Oslo?", extra_body=real_engine.saying(call_for("Oslo"))
    )
    [call] = first.output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Oslo"})

    second = await sdk.responses.create(
        **ROOMY,
        tools=[WEATHER],
        input=[function_output(call.call_id, "It is sunny.")],
        previous_response_id=first.id,
        extra_body={"enable_response_messages": True, **real_engine.saying("Sunny.")},
    )
    assert (second.status, second.output_text) == ("completed", "Sunny.")
    assert second.input_messages[-1] == {"role": "tool", "tool_call_id": call.call_id, "content": "It is sunny."}
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - CACHE_BLOCK


async def test_parallel_calls_stream_and_are_answered(client, real_engine):
    both = real_engine.saying(f"{call_for('Oslo')}\n{call_for('Lima')}")
    first = await client.stream_to_end(**ROOMY, tools=[WEATHER], input="How are Oslo and Lima?", **both)
    calls = items_of(first, "function_call")
    assert [json.loads(call["arguments"]) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]

    results = [function_output(call["call_id"]) for call in calls]
    second = await client.create(**after(first), tools=[WEATHER], input=results, **real_engine.saying("Sunny."))
    assert second["status"] == "completed"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "weather"}], ids=["required", "named"])
async def test_a_forced_call_obeys_its_schema(client, choice):
    response = await client.stream_to_end(
        **ROOMY, tools=[STRICT_WEATHER], tool_choice=choice, parallel_tool_calls=False, input="How is Oslo?"
    )

    [call] = response["output"]
    assert (response["status"], call["name"]) == ("completed", "weather")
    Capital.model_validate_json(call["arguments"])


async def test_the_sdk_parses_an_answer_under_a_schema(sdk):
    # The question does not mention JSON, so only the engine's grammar can bring this about.
    response = await sdk.responses.parse(**ROOMY, input="Name the capital of Norway.", text_format=Capital)

    assert isinstance(response.output_parsed, Capital)


async def test_an_answer_under_a_schema_streams(client):
    form = {"type": "json_schema", "name": "capital", "schema": CITY, "strict": True}
    response = await client.stream_to_end(**ROOMY, input="Name the capital of Norway.", text={"format": form})

    assert response["status"] == "completed"
    Capital.model_validate_json(response["output"][0]["content"][0]["text"])
