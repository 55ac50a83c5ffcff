"""Engines that refuse, die, hang and come back."""

import asyncio
import socket

import pytest

from tests.support.api_calls import chat
from tests.support.client import text_of
from tests.support.engine import PADDING, RESET, Answer, Refusal, sse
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
async def test_a_request_moves_before_any_output(front, engines, fault):
    gateway = await front(*engines)
    for turn in (gateway.create, gateway.stream_to_end):
        share_a_script(engines, fault)
        assert text_of(await turn(input="a")) == "ok"
    share_a_script(engines, fault)
    assert (await chat(gateway)).status_code == 200
    assert sum(asked(engines)) == 6


async def test_a_passthrough_stream_moves_too(front, engines):
    share_a_script(engines, Refusal(503), Answer(["ok"]))
    reply = await chat(await front(*engines), stream=True)
    assert reply.text.count('"role"') == 1 and reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("code", [400, 500])
async def test_other_errors_stay_where_they_are(front, engines, code):
    share_a_script(engines, Refusal(code))
    await (await front(*engines)).refused(code, input="a")
    assert asked(engines) == [0, 0, 1]


async def test_output_that_has_left_is_never_generated_again(front, engines):
    gateway = await front(*engines)
    share_a_script(engines, *[Answer(["half", PADDING, RESET])] * 2)
    response = await gateway.stream_to_end(input="a")
    assert (response["status"], text_of(response)) == ("failed", "half")
    assert '"error"' in (await chat(gateway, stream=True)).text.split("half")[1]
    assert sum(asked(engines)) == 2


async def test_retries_are_bounded_and_the_last_refusal_is_passed_on(front, engines):
    share_a_script(engines, *[Refusal(429, headers={"retry-after": "7"})] * 3)
    reply = await (await front(*engines, retries=1)).ask(input="a")
    assert (reply.status_code, reply.headers["retry-after"], asked(engines)) == (429, "7", [0, 1, 1])


async def test_the_retry_budget_keeps_an_overload_from_multiplying(front, engines):
    for engine in engines:
        engine.default = Refusal(429)
    gateway = await front(*engines)
    for _ in range(100):
        await gateway.refused(429, input="a")
    assert 200 <= sum(asked(engines)) <= 100 + 100 + 20


async def test_dead_engines_cost_no_request_and_come_back_through_probes(front, engines, new_engine):
    gateway = await front(*engines, retries=0)
    engines[0].close(), engines[1].close()
    for number in range(10):
        await gateway.create(input=str(number))
    await until(lambda: healthy(gateway) == [False, False, True])
    reborn = new_engine(port=engines[0].port)
    await until(lambda: healthy(gateway) == [True, False, True])
    for number in range(24):
        await gateway.create(input=str(number))
    assert reborn.requests


@pytest.mark.parametrize("fault", [Refusal(503), Refusal(500), Answer(["cut"], finish=None)], ids=str)
async def test_an_engine_that_passes_probes_but_fails_requests_is_ejected(front, engines, fault):
    gateway = await front(*engines[:2])
    engines[0].default = fault
    for number in range(60):
        await gateway.ask(input=str(number), store=False)
    assert len(engines[0].requests) <= 10
    engines[0].reset()
    await until(lambda: healthy(gateway) == [True, True])


async def test_an_engine_that_never_finishes_connecting_is_given_up(front):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # Nobody answers the TLS handshake.
        gateway = await front(f"https://127.0.0.1:{mute.getsockname()[1]}", connect_timeout=0.2)
        assert (await gateway.refused(503, input="a"))["code"] == "engine_unreachable"


async def test_an_answer_that_never_starts_is_a_504(front, engine, gate):
    gateway = await front(engine, first_token_timeout=3, answer_timeout=3)
    engine.default = Answer([gate])
    turns = [gateway.refused(504, input="a", stream=stream) for stream in (True, False)]
    passed, *errors = await asyncio.gather(chat(gateway), *turns)
    assert (passed.status_code, [error["code"] for error in errors]) == (504, ["engine_timeout"] * 2)
    await until(lambda: engine.abandoned == 3)


async def test_silence_ends_an_answer_but_a_long_prefill_does_not(front, engine, gate):
    gateway = await front(engine, silence_timeout=0.3)
    words = [0.6, b"".join(sse({"content": word}) for word in ("one", " two", " three"))]  # With no gap between them.
    engine.will(Answer([*words, *[b": keep-alive\n\n", 0.1] * 300]), Answer([*words, gate]))
    response = await gateway.stream_to_end(input="a")
    assert (response["status"], text_of(response)) == ("failed", "one two three")
    assert "engine_timeout" in (await chat(gateway, stream=True)).text.split("three")[1]
