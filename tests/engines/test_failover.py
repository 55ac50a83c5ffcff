"""Engines that refuse, die, hang and come back."""

import asyncio
import socket

import pytest

from tests.support.api_calls import post_chat
from tests.support.client import WEATHER, text_of
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, sse
from tests.support.processes import until


def share_a_script(engines, *answers):
    """Whichever engine is asked first gives the first answer."""
    script = list(answers)
    for engine in engines:
        engine.script = script


def asked(engines):
    return sorted(len(engine.requests) for engine in engines)


def healthy(gateway):
    return [engine.healthy for engine in gateway.fleet.engines]


@pytest.mark.parametrize("fault", [*map(Refusal, (429, 502, 503, 504)), Answer([0.05, RESET])], ids=str)
async def test_a_request_moves_before_any_output(serve_gateway, three_engines, fault):
    gateway = await serve_gateway(*three_engines)
    for turn in (gateway.create, gateway.stream_to_end):
        share_a_script(three_engines, fault)
        assert text_of(await turn(input="a")) == "ok"
    share_a_script(three_engines, fault)
    assert (await post_chat(gateway)).status_code == 200
    assert sum(asked(three_engines)) == 6


async def test_a_passthrough_stream_moves_too(serve_gateway, three_engines):
    share_a_script(three_engines, Refusal(503), Answer(["ok"]))
    reply = await post_chat(await serve_gateway(*three_engines), stream=True)
    assert reply.text.count('"role"') == 1 and reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("code", [400, 500])
async def test_other_errors_stay_where_they_are(serve_gateway, three_engines, code):
    share_a_script(three_engines, Refusal(code))
    await (await serve_gateway(*three_engines)).refused(code, input="a")
    assert asked(three_engines) == [0, 0, 1]


async def test_output_that_has_left_is_never_generated_again(serve_gateway, three_engines):
    gateway = await serve_gateway(*three_engines)
    share_a_script(three_engines, *[Answer(["half", PADDING, RESET])] * 2)
    response = await gateway.stream_to_end(input="a")
    assert (response["status"], text_of(response)) == ("failed", "half")
    assert '"error"' in (await post_chat(gateway, stream=True)).text.split("half")[1]
    assert sum(asked(three_engines)) == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_never_moves_to_another_models_engine(serve_gateway, start_engine, resume_event, stream):
    own, other = start_engine("m", "adapter"), start_engine("m")
    gateway = await serve_gateway(own, other, probe_interval=0.05)
    own.default = Answer([resume_event, RESET])
    turn = asyncio.create_task(gateway.ask(model="adapter", input="a", stream=stream))
    await until(lambda: own.requests)
    own.models.remove("adapter")
    await until(lambda: not gateway.fleet.engines_for("adapter"))
    resume_event.set()
    assert (await turn).is_server_error and not other.requests


async def test_retries_are_bounded_and_the_last_refusal_is_passed_on(serve_gateway, three_engines):
    share_a_script(three_engines, *[Refusal(429, headers={"retry-after": "7"})] * 3)
    reply = await (await serve_gateway(*three_engines, retries=1)).ask(input="a")
    assert (reply.status_code, reply.headers["retry-after"], asked(three_engines)) == (429, "7", [0, 1, 1])


async def test_the_retry_budget_keeps_an_overload_from_multiplying(serve_gateway, three_engines):
    for engine in three_engines:
        engine.default = Refusal(429)
    gateway = await serve_gateway(*three_engines)
    for _ in range(100):
        await gateway.refused(429, input="a")
    assert 200 <= sum(asked(three_engines)) <= 100 + 100 + 20


async def test_dead_engines_cost_no_request_and_come_back_through_probes(serve_gateway, three_engines, start_engine):
    gateway = await serve_gateway(*three_engines, retries=0)
    three_engines[0].close(), three_engines[1].close()
    for number in range(10):
        await gateway.create(input=str(number))
    await until(lambda: healthy(gateway) == [False, False, True])
    reborn = start_engine(port=three_engines[0].port)
    await until(lambda: healthy(gateway) == [True, False, True])
    for number in range(24):
        await gateway.create(input=str(number))
    assert reborn.requests


@pytest.mark.parametrize("fault", [Refusal(503), Refusal(500), Answer(["cut"], finish=None)], ids=str)
async def test_an_engine_that_passes_probes_but_fails_requests_is_ejected(serve_gateway, three_engines, fault):
    gateway = await serve_gateway(*three_engines[:2])
    three_engines[0].default = fault
    for number in range(60):
        await gateway.ask(input=str(number), store=False)
    assert len(three_engines[0].requests) <= 10
    three_engines[0].reset()
    await until(lambda: healthy(gateway) == [True, True])


async def test_an_engine_that_never_finishes_connecting_is_given_up(serve_gateway):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # Nobody answers the TLS handshake.
        gateway = await serve_gateway(f"https://127.0.0.1:{mute.getsockname()[1]}", connect_timeout=0.2)
        assert (await gateway.refused(503, input="a"))["code"] == "engine_unreachable"


async def test_an_answer_that_never_starts_is_a_504(serve_gateway, engine, resume_event):
    gateway = await serve_gateway(engine, first_token_timeout=3, answer_timeout=3)
    engine.default = Answer([resume_event])
    turns = [gateway.refused(504, input="a", stream=stream) for stream in (True, False)]
    passed, *errors = await asyncio.gather(post_chat(gateway), *turns)
    assert (passed.status_code, [error["code"] for error in errors]) == (504, ["engine_timeout"] * 2)
    await until(lambda: engine.abandoned == 3)


async def test_silence_ends_an_answer_but_a_long_prefill_does_not(serve_gateway, engine, resume_event):
    gateway = await serve_gateway(engine, silence_timeout=0.3)
    words = [0.6, b"".join(sse({"content": word}) for word in ("one", " two", " three"))]  # With no gap between them.
    engine.will(Answer([*words, *[b": keep-alive\n\n", 0.1] * 300]), Answer([*words, resume_event]))
    response = await gateway.stream_to_end(input="a")
    assert (response["status"], text_of(response)) == ("failed", "one two three")
    assert "engine_timeout" in (await post_chat(gateway, stream=True)).text.split("three")[1]


@pytest.mark.parametrize(
    "message",
    [
        "The request queue is full.",
        "The engine is currently busy and cannot accept new requests.",
        "The engine has reached its prefill token backlog limit.",
    ],
)
async def test_a_full_queue_ejects_no_engine(serve_gateway, three_engines, message):
    gateway = await serve_gateway(*three_engines[:2])
    three_engines[0].default = Refusal(503, message)
    while len(three_engines[0].requests) < 4:
        await gateway.create(input=str(asked(three_engines)))
        assert healthy(gateway) == [True, True]


@pytest.mark.parametrize("fault", [Refusal(500), Refusal(502), Answer([0.02, RESET]), Answer([], finish=None)], ids=str)
async def test_one_bad_request_ejects_no_engine_however_often_it_comes(serve_gateway, three_engines, fault):
    gateway = await serve_gateway(*three_engines[:2])
    for engine in three_engines:
        engine.default = fault
    for _ in range(4):
        assert (await gateway.ask(input="poison")).status_code >= 500
        await post_chat(gateway)
        assert healthy(gateway) == [True, True]


async def test_one_bad_count_ejects_no_engine(serve_gateway, three_engines):
    gateway = await serve_gateway(*three_engines[:2])
    for engine in three_engines:
        engine.routes["/tokenize"] = lambda _: Refusal(502)
    for _ in range(4):
        assert (await gateway.post("/v1/responses/input_tokens", json={"model": "m", "input": "a"})).status_code == 502
    assert healthy(gateway) == [True, True]


@pytest.mark.parametrize("quiet", [[0.9], [0.15, b": keep-alive\n\n"] * 6, [0.15, {}] * 6], ids=str)
async def test_a_parser_may_hold_a_call_back_past_the_silence_limit(serve_gateway, engine, quiet):
    gateway = await serve_gateway(engine, silence_timeout=0.3)
    engine.default = Answer(["I will ", "look.", *quiet, call(WEATHER["name"], {"city": "Oslo"})], "tool_calls")
    response = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert (response["status"], response["output"][-1]["type"]) == ("completed", "function_call")
    assert (await post_chat(gateway, stream=True, tools=[{}])).text.endswith("data: [DONE]\n\n")


async def test_a_held_call_is_not_waited_for_without_end(serve_gateway, engine):
    gateway = await serve_gateway(engine, silence_timeout=0.1)
    engine.default = Answer(["Look.", *[0.05, b": keep-alive\n\n"] * 600])
    response = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert "nothing for 1 seconds" in response["error"]["message"]


async def test_a_held_call_is_not_waited_for_once_the_engine_fails_its_probes(
    serve_gateway, start_engine, resume_event
):
    gateway = await serve_gateway(engine := start_engine(), silence_timeout=1, probe_interval=0.05)

    def fall_ill(_):
        engine.routes["/v1/models"] = lambda _: Refusal(500)
        return Answer(["Look.", resume_event])

    engine.will(fall_ill)
    response = await gateway.stream_to_end(input="a", tools=[WEATHER])
    assert "nothing for 1 seconds" in response["error"]["message"]
