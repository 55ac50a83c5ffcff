"""Chains, streams, reasoning, token counts and overflow, through the standalone gateway."""

import openai
import pytest

from tests.real_engines.servers import CACHE_BLOCK, CONTEXT_LENGTH
from tests.real_engines.steps import LONG_QUESTION, SHORT, system
from tests.support.client import WEATHER, after, assistant, items_of, text_of, user
from tests.support.shapes import final_response

TOO_LONG = "word " * CONTEXT_LENGTH


async def test_the_model_answers_and_the_response_is_stored(sdk):
    response = await sdk.responses.create(**SHORT, input="What is the capital of France?")

    assert "Paris" in response.output_text
    assert (await sdk.responses.retrieve(response.id)).output == response.output


async def test_a_chain_reuses_the_engines_cache(sdk, real_engine):
    first = await sdk.responses.create(**SHORT, instructions="Count well.", input=LONG_QUESTION)
    second = await sdk.responses.create(
        **SHORT, instructions="Count well.", input="Go on.", previous_response_id=first.id
    )

    history = [system("Count well."), user(LONG_QUESTION), assistant(first.output_text), user("Go on.")]
    assert second.usage.input_tokens == real_engine.count_tokens(*history)
    assert first.usage.input_tokens_details.cached_tokens < CACHE_BLOCK
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - CACHE_BLOCK


@pytest.mark.parametrize("instructions", ["Be brief.", None])
async def test_old_instructions_do_not_reach_the_engine(client, real_engine, instructions):
    first = await client.create(**SHORT, instructions="Talk like a pirate, at all times.", input="Hello.")
    second = await client.create(
        **SHORT, **after(first), instructions=instructions, input="Go on.", enable_response_messages=True
    )

    history = [user("Hello."), assistant(text_of(first)), user("Go on.")]
    expected = [system(instructions), *history] if instructions else history
    assert second["input_messages"] == expected
    assert second["usage"]["input_tokens"] == real_engine.count_tokens(*expected)


async def test_a_stream_is_well_formed_and_says_what_the_unstreamed_turn_says(client):
    request = {**SHORT, "input": "What is the capital of France?"}
    events = await client.all_events(**request)
    streamed, whole = final_response(events), await client.create(**request)

    assert sum(event["type"] == "response.output_text.delta" for event in events) > 1
    assert text_of(streamed) == text_of(whole) != ""
    assert streamed["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


async def test_the_sdk_assembles_a_stream(sdk, real_engine):
    async with sdk.responses.stream(model="m", input="Hello.", extra_body=real_engine.saying("Good day.")) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        response = await stream.get_final_response()

    assert (response.status, response.output_text, "".join(deltas)) == ("completed", "Good day.", "Good day.")


async def test_the_token_limit_makes_a_turn_incomplete(client):
    response = await client.stream_to_end(**SHORT, input=LONG_QUESTION, ignore_eos=True)

    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert response["usage"]["output_tokens"] == SHORT["max_output_tokens"]


async def test_an_effort_turns_reasoning_on(sdk):
    # The template opens the tag, so only the engine's parser can know that this text is reasoning.
    response = await sdk.responses.create(**SHORT, input="What is the capital of France?", reasoning={"effort": "low"})

    [item] = response.output
    assert item.type == "reasoning" and "Paris" in item.summary[0].text
    assert response.usage.output_tokens_details.reasoning_tokens == SHORT["max_output_tokens"]


async def test_reasoning_streams_before_the_answer_and_is_replayed(client, real_engine):
    first = await client.stream_to_end(input="Where?", **real_engine.reasoning("Let me see.", "Paris."))
    second = await client.create(**SHORT, **after(first), input="Why?")

    assert [item["type"] for item in first["output"]] == ["reasoning", "message"]
    assert (items_of(first, "reasoning")[0]["summary"][0]["text"], text_of(first)) == ("Let me see.", "Paris.")
    history = [user("Where?"), assistant("<think>Let me see.</think>Paris."), user("Why?")]
    assert second["usage"]["input_tokens"] == real_engine.count_tokens(*history)


@pytest.mark.parametrize(
    "more", [{}, {"tools": [WEATHER]}, {"reasoning": {"effort": "low"}}], ids=["text", "tools", "effort"]
)
async def test_a_token_count_is_what_the_turn_then_uses(sdk, more):
    first = await sdk.responses.create(**SHORT, input="Hello.")
    request = {"model": "m", "instructions": "Be brief.", "input": "Go on.", "previous_response_id": first.id, **more}

    counted = await sdk.responses.input_tokens.count(**request)
    response = await sdk.responses.create(**request, max_output_tokens=1)

    assert counted.input_tokens == response.usage.input_tokens


async def test_a_prompt_that_does_not_fit_can_still_be_counted(sdk):
    # Only the engine's tokenizer route can do this, since a generation would be refused.
    assert (await sdk.responses.input_tokens.count(model="m", input=TOO_LONG)).input_tokens > CONTEXT_LENGTH


@pytest.mark.parametrize("stream", [False, True])
async def test_overflow_is_context_length_exceeded(sdk, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        await sdk.responses.create(model="m", input=TOO_LONG, stream=stream)

    assert refusal.value.code == "context_length_exceeded"


async def test_truncation_drops_the_turns_that_overflow(sdk):
    history = [user(TOO_LONG), assistant("I see."), user("Hello.")]
    response = await sdk.responses.create(**SHORT, input=history, truncation="auto")

    assert response.output_text and response.usage.input_tokens < 100


async def test_an_output_limit_beyond_the_context_is_fitted(client, real_engine):
    response = await client.create(input="Hello.", max_output_tokens=2 * CONTEXT_LENGTH, **real_engine.saying("Hi."))

    assert (response["status"], text_of(response)) == ("completed", "Hi.")
