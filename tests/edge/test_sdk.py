"""The official SDK, over real sockets."""

import openai
import pytest
from pydantic import BaseModel

from tests.support.client import WEATHER
from tests.support.engine import PADDING, RESET, Answer, call, thought


async def test_a_chain_remembers_and_carries_only_the_current_instructions(gateway_on_each_store, engine):
    engine.will(Answer(["Bonjour, Ada."]), Answer([thought("She said so."), "Ada", "."]))
    async with gateway_on_each_store.sdk() as sdk:
        first = await sdk.responses.create(model="m", instructions="Speak French.", input="I am Ada.")
        asked = {"instructions": "Be brief.", "input": "Who am I?", "previous_response_id": first.id}
        async with sdk.responses.stream(model="m", **asked) as stream:
            second = await stream.get_final_response()
        assert (await sdk.responses.retrieve(second.id)).output_text == second.output_text == "Ada."
        listed = [item async for item in sdk.responses.input_items.list(second.id, order="asc", limit=2)]
    assert engine.said == [
        ("system", "Be brief."),
        ("user", "I am Ada."),
        ("assistant", "Bonjour, Ada."),
        ("user", "Who am I?"),
    ]
    assert [item.content[0].text for item in listed] == ["I am Ada.", "Bonjour, Ada.", "Who am I?"]


async def test_its_own_objects_can_be_sent_back(gateway, engine):
    engine.will(Answer([thought("Look it up."), "One moment.", call("weather", {"city": "Oslo"})], "tool_calls"))
    async with gateway.sdk() as sdk:
        first = await sdk.responses.create(model="m", input="Weather?", tools=[WEATHER], store=False)
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rain"}
        history = [{"role": "user", "content": "Weather?"}, *(item.model_dump() for item in first.output), result]
        await sdk.responses.create(model="m", input=history, tools=[WEATHER], store=False)
    assert engine.said == [("user", "Weather?"), ("assistant", "One moment."), ("tool", "rain")]
    assert engine.last["messages"][1]["reasoning"] == "Look it up."


async def test_parse_gets_its_model_even_from_fenced_json(gateway, engine):
    class City(BaseModel):
        name: str

    engine.will(Answer(["```json\n", '{"name": "Oslo"}', "\n```"]))
    async with gateway.sdk() as sdk:
        response = await sdk.responses.parse(model="m", input="A city?", text_format=City)
    assert response.output_parsed == City(name="Oslo")


async def test_a_dead_stream_raises(gateway, engine):
    engine.will(Answer(["Half", PADDING, RESET]))
    async with gateway.sdk() as sdk:
        stream = await sdk.responses.create(model="m", input="a", stream=True)
        with pytest.raises(openai.APIError, match="broke off"):
            _ = [event async for event in stream]
