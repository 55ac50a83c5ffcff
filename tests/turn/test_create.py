"""One turn: what the engine is sent, and what the client gets."""

import asyncio
import threading

import pytest
from openai.types.responses import Response

from tests.support.client import WEATHER, after, assistant, function_output, items_of, text_of, user
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, sse, thought
from tests.support.processes import until
from tests.support.shapes import final_response

FULL_ANSWER = Answer([thought("Look "), thought("it up."), "One ", "moment.", call("weather", {"city": "Oslo"})])


async def test_a_response_is_valid_and_is_what_retrieval_returns(create_response, gateway, engine):
    engine.will(FULL_ANSWER)
    response = await create_response(input="a", instructions="Rule. " * 200, tools=[WEATHER])
    Response.model_validate(response)
    ids = [thing["id"] for thing in (response, *response["output"])]
    assert [name.partition("_")[0] for name in ids] == ["resp", "rs", "msg", "fc"]
    assert max(map(len, ids)) <= 64
    assert await gateway.retrieve(response) == response


async def test_events_come_in_the_order_that_clients_expect(gateway, engine):
    engine.will(Answer([thought("a"), "b", call("weather")]))
    events = await gateway.all_events(input="a", tools=[WEATHER])
    expected = """
        created in_progress
        output_item.added reasoning_summary_part.added reasoning_summary_text.delta reasoning_summary_text.done
        reasoning_summary_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done
        completed"""
    assert [event["type"].removeprefix("response.") for event in events] == expected.split()


async def test_nothing_is_sent_that_the_caller_did_not_set(gateway, engine):
    nulls = dict.fromkeys(["temperature", "text", "reasoning", "include", "tools", "tool_choice", "store", "prompt"])
    await gateway.create(input="a", parallel_tool_calls=False, client_metadata={"a": 1}, metadata={"k": None}, **nulls)
    assert engine.last == {"model": "m", "stream": False, "messages": [user("a")]}


async def test_settings_reach_the_engine_and_are_echoed_but_not_inherited(gateway, engine):
    shared = {"temperature": 0, "top_p": 0.5, "presence_penalty": 1, "frequency_penalty": -1}
    engines_own = {"top_k": 5, "seed": 3, "stop": ["x"], "chat_template_kwargs": {"enable_thinking": False}}
    echoed = shared | {"max_output_tokens": 64, "metadata": {"k": "v"}, "prompt_cache_key": "thread", "user": "ada"}
    response = await gateway.create(input="a", reasoning={"effort": "low"}, tools=[WEATHER], **echoed, **engines_own)
    assert (shared | engines_own | {"max_tokens": 64, "reasoning_effort": "low"}).items() <= engine.last.items()
    assert echoed.items() <= response.items()
    await gateway.create(input="b", **after(response))
    assert engine.last.keys() == {"model", "stream", "messages"}


async def test_the_only_model_is_the_default(gateway, engine):
    assert (await gateway.create(input="a", model=None))["model"] == engine.last["model"] == "m"


@pytest.mark.parametrize(
    "details",
    [{"completion_tokens_details": {"reasoning_tokens": 2}}, {"reasoning_tokens": 2}],
    ids=["vllm", "sglang"],
)
async def test_usage(create_response, engine, details):
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
    engine.will(Answer(["a"], usage=usage | details))
    assert (await create_response(input="a"))["usage"] == {
        "input_tokens": 9,
        "input_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 0},
        "output_tokens": 3,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 12,
    }


async def test_logprobs_belong_to_the_text_and_not_to_reasoning(gateway, engine):
    def scored(delta, token):
        score = {"token": token, "logprob": -0.5, "bytes": None}
        return sse(choices=[{"delta": delta, "logprobs": {"content": [score | {"top_logprobs": [score]}]}}])

    engine.will(Answer([scored(thought("hm"), "hm"), scored({"content": "é"}, "é")]))
    response = await gateway.stream_to_end(input="a", top_logprobs=1, include=["message.output_text.logprobs"])
    score = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
    assert response["output"][1]["content"][0]["logprobs"] == [score | {"top_logprobs": [score]}]
    assert (engine.last["logprobs"], engine.last["top_logprobs"]) == (True, 1)


async def test_a_refusal_is_its_own_part_and_is_replayed_as_text(create_response, engine):
    engine.will(Answer([{"refusal": "No"}, {"refusal": "."}]))
    first = await create_response(input="a")
    assert first["output"][0]["content"] == [{"type": "refusal", "refusal": "No."}]
    await create_response(input="b", **after(first))
    assert engine.said[1] == ("assistant", "No.")


@pytest.mark.parametrize(("finish", "reason"), [("length", "max_output_tokens"), ("content_filter", "content_filter")])
async def test_an_answer_that_was_cut_short_is_incomplete_and_can_be_followed(create_response, engine, finish, reason):
    engine.will(Answer(["Trying.", call("weather", '{"city":"Os')], finish))
    first = await create_response(input="a", tools=[WEATHER])
    assert (first["status"], first["incomplete_details"]) == ("incomplete", {"reason": reason})
    await create_response(input="b", **after(first))
    assert engine.last["messages"] == [user("a"), assistant("Trying."), user("b")]


async def test_response_messages_are_those_that_the_engine_got_and_gave(create_response, engine):
    engine.will(FULL_ANSWER)
    response = await create_response(input="a", instructions="Rule.", tools=[WEATHER], enable_response_messages=True)
    (gave,) = response["output_messages"]
    assert response["input_messages"] == engine.last["messages"]
    assert (gave["content"], gave["reasoning_content"], len(gave["tool_calls"])) == ("One moment.", "Look it up.", 1)


@pytest.mark.parametrize("way", [{"generate": False}, {"prompt_cache_options": {"prewarm": True}}])
async def test_a_warm_up_keeps_its_input_and_generates_nothing(create_response, engine, way):
    warm = await create_response(input="a", **way)
    assert (warm["status"], warm["output"], engine.requests) == ("completed", [], [])
    await create_response(input="b", **after(warm))
    assert engine.said == [("user", "a\n\nb")]


async def test_a_token_leaves_before_the_next_is_made(gateway, engine):
    engine.will(Answer(["first", delivered := threading.Event(), "second"]))
    events = []
    async for event in gateway.events(input="a"):
        events.append(event)
        if event.get("delta") == "first":
            delivered.set()
    assert text_of(final_response(events)) == "firstsecond"


@pytest.mark.parametrize(
    "death",
    [[], [RESET], [b'data: {"error":{"message":"worker died","code":500}}\n\n'], [sse({}, "abort")]],
    ids=["end of file", "reset", "error event", "abort"],
)
async def test_an_engine_that_dies_midway_fails_the_turn(gateway, engine, death):
    engine.will(Answer(["Half", call("weather", '{"city": "' + "long " * 99), PADDING, *death], finish=None))
    events = await gateway.all_events(input="a", tools=[WEATHER])
    failed, error = final_response(events), events[-2]
    assert (failed["status"], items_of(failed, "function_call")[0]["status"]) == ("failed", "incomplete")
    assert error["message"] == error["error"]["message"] == failed["error"]["message"]
    assert (await gateway.retrieve(failed), len(engine.requests)) == (failed, 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        (Answer([], finish=None), 502, "engine_error"),
        (Refusal(429, "busy", {"retry-after": "3"}), 429, "rate_limit_exceeded"),
        (Refusal(422, {"detail": "bad top_k"}), 400, "engine_refused"),
        (Refusal(404, {"object": "error", "message": "no such model"}), 404, "model_not_found"),
        (Refusal(500, {"error": "out of memory"}), 500, "engine_error"),
    ],
    ids=["no finish reason", "429", "422", "404", "500"],
)
async def test_a_failure_before_the_first_token_is_an_http_status(gateway, engine, stream, answer, status, code):
    engine.default = answer
    reply = await gateway.ask(input="a", stream=stream)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert status != 429 or reply.headers["retry-after"] == "3"


async def test_a_client_that_leaves_stops_the_engine_and_its_turn_is_cancelled(gateway, engine):
    engine.will(Answer(["Half", threading.Event()]))
    events = gateway.events(input="a")
    path = f"/v1/responses/{(await anext(events))['response']['id']}"
    await events.aclose()

    async def stored():
        return (await gateway.get(path)).json().get("status")

    assert await until(stored) == "cancelled"
    await until(lambda: engine.abandoned)


async def test_a_chain_and_a_replay_send_the_same_messages(create_response, engine):
    engine.will(FULL_ANSWER)
    asked = [{"role": "developer", "content": "Rule."}, user("a")]
    first = await create_response(input=asked, tools=[WEATHER], instructions="Old.")
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    bare_references = [{"id": item["id"]} for item in first["output"]]
    await create_response(input=[function_output("call_1")], instructions="New.", **after(first))
    for echo in (first["output"], references, bare_references):
        await create_response(input=[*asked, *echo, function_output("call_1")], instructions="New.", store=False)
    assert all(request["messages"] == engine.last["messages"] for request in engine.requests[1:])
    assert engine.said == [("system", "New.\n\nRule."), ("user", "a"), ("assistant", "One moment."), ("tool", "sunny")]


async def test_concurrent_forks_never_mix(gateway, engine):
    engine.default = lambda asked: Answer(["+".join(m["content"] for m in asked["messages"] if m["role"] == "user")])
    root = await gateway.create(input="root")

    async def branch(name):
        return text_of(await gateway.create(input="end", **after(await gateway.create(input=name, **after(root)))))

    assert await asyncio.gather(*map(branch, "abcdefgh")) == [f"root+{name}+end" for name in "abcdefgh"]
