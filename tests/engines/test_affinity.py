"""Keeping a conversation where its prefix is cached, and keeping tenants' caches apart."""

import asyncio
from collections import Counter

import pytest

from tests.support.api_calls import post_chat
from tests.support.client import after, assistant, user
from tests.support.engine import VLLM_CARD, Answer, Refusal
from tests.support.processes import until


async def by_cache_key(replicas, topic):
    for turn, replica in enumerate(replicas):
        await replica.create(input=f"{topic} {turn}", prompt_cache_key=topic, store=False)


async def by_chain(replicas, topic):
    link = {}
    for turn, replica in enumerate(replicas):
        link = after(await replica.create(input=f"{topic} {turn}", instructions=f"It is {turn} o'clock.", **link))


async def by_conversation(replicas, topic):
    conversation = await replicas[0].ok("POST", "/v1/conversations", json={})
    for turn, replica in enumerate(replicas):
        await replica.create(input=f"{topic} {turn}", conversation=conversation["id"])


async def by_replay(replicas, topic):
    history = [{"role": "developer", "content": "The same for all."}]
    for turn, replica in enumerate(replicas):
        history.append(user(f"{topic} {turn}"))
        history += (await replica.create(input=history, store=False))["output"]


async def by_chat(replicas, topic):
    messages = [{"role": "system", "content": "The same for all."}]
    for turn, replica in enumerate(replicas):
        messages.append(user(f"{topic} {turn}"))
        await post_chat(replica, messages=messages)
        messages.append(assistant("ok"))


def topics_of(engine):
    return {request["messages"][-1]["content"].split()[0] for request in engine.requests}


@pytest.mark.parametrize("converse", [by_cache_key, by_chain, by_conversation, by_replay, by_chat])
async def test_every_replica_keeps_a_conversation_on_one_engine(serve_gateway, three_engines, converse):
    one, two = await serve_gateway(*three_engines), await serve_gateway(*reversed(three_engines))
    for topic in range(16):
        await converse([one, two, one], str(topic))
    homes = [topics_of(engine) for engine in three_engines]
    assert sum(map(len, homes)) == 16 and max(map(len, homes)) < 16


@pytest.mark.parametrize("converse", [by_chain, by_replay, by_chat])
async def test_a_thread_that_has_moved_stays_where_it_went(serve_gateway, three_engines, store_url, converse):
    one, two = [await serve_gateway(*three_engines, store=store_url) for _ in range(2)]

    def refuse_the_second_turn_once(asked):
        is_first_try = sum(len(engine.requests) for engine in three_engines) == 2
        return Refusal(429) if is_first_try else Answer(["ok"])

    for engine in three_engines:
        engine.default = refuse_the_second_turn_once
    await converse([one, two, one, two, one], "topic")
    assert sorted(len(engine.requests) for engine in three_engines) == [0, 2, 4]


async def test_messages_are_a_thread_though_their_cache_marker_moves(serve_gateway, three_engines):
    gateway, history = await serve_gateway(*three_engines), []
    for engine in three_engines:
        engine.routes["/v1/messages"] = lambda _: {"stop_reason": "tool_use"}
    for turn in range(4):
        block = {"type": "text", "text": f"turn {turn}"}
        marked = user([block | {"cache_control": {"type": "ephemeral"}}])
        await gateway.ok(
            "POST", "/v1/messages", json={"model": "m", "system": "Rules.", "messages": [*history, marked]}
        )
        history += [user([block]), assistant("ok")]
    assert sorted(engine.paths.count("/v1/messages") for engine in three_engines) == [0, 0, 4]
    assert len(gateway.scheduler.policy.ledger.threads) == 1


async def test_requests_that_run_at_once_spread_though_they_are_alike(serve_gateway, three_engines, resume_event):
    gateway = await serve_gateway(*three_engines)
    for engine in three_engines:
        engine.default = Answer([resume_event, "ok"])
    crowd = asyncio.gather(*(gateway.create(input="a", prompt_cache_key="hot") for _ in range(48)))
    await until(lambda: sum(len(engine.requests) for engine in three_engines) == 48)
    assert [len(engine.requests) for engine in three_engines] == [16, 16, 16]
    resume_event.set()
    await crowd


async def test_each_tenant_has_a_salt_that_its_own_can_only_narrow(serve_gateway, start_engine):
    engine = start_engine(card=VLLM_CARD)
    gateway = await serve_gateway(engine, api_key=["red:r1", "red:r2", "blue:b"])

    async def salt(key, **own):
        await gateway.with_key(key).create(input="a", **own)
        await post_chat(gateway.with_key(key), **own)
        (same,) = {request["cache_salt"] for request in engine.requests[-2:]}
        return same

    red = await salt("r1")
    assert await salt("r2") == red
    others = [await salt("b"), await salt("b", cache_salt=red), await salt("r1", cache_salt="x")]
    assert max(Counter([red, *others, await salt("b", cache_salt="x")]).values()) == 1


async def test_an_error_that_quotes_the_request_does_not_shake_off_the_salt(serve_gateway, start_engine):
    engine = start_engine(card=VLLM_CARD)
    engine.will(Refusal(400, "1 validation error: {'input': {'model': 'm', 'cache_salt': '...'}}"))
    await (await serve_gateway(engine)).ask(input="a")
    assert all("cache_salt" in request for request in engine.requests)


async def test_an_engine_that_refuses_salts_is_served_without(serve_gateway, engine):
    engine.default = lambda asked: (
        Refusal(400, "Unknown field: cache_salt") if "cache_salt" in asked else Answer(["ok"])
    )
    gateway = (await serve_gateway(engine, api_key=["red:r"])).with_key("r")
    await gateway.create(input="a")
    assert (await post_chat(gateway)).status_code == 200
