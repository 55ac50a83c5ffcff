"""Adapters, priorities and salts, in the terms of each kind of engine."""

import pytest

from tests.support.api_calls import post_chat
from tests.support.client import user
from tests.support.engine import VLLM_CARD, Answer, sse

BASE = {"id": "base", "owned_by": "sglang", "max_model_len": 8192}
ADAPTER = {"id": "légal", "owned_by": "sglang", "parent": "base", "max_model_len": None}
TRT_CARD = {"owned_by": "tensorrt_llm"}
TEAMS = {"first": {"keys": ["f"]}, "last": {"keys": ["l"], "priority": 10}}


@pytest.fixture
def engine(start_engine):
    """Not the shared one, whose gateways would learn from these lists what kind it is."""
    return start_engine()


def lists(engine, *cards):
    engine.routes["/v1/models"] = lambda _: {"data": cards}


async def test_an_adapter_on_sglang_is_asked_for_under_its_parent(serve_gateway, engine):
    lists(engine, BASE, ADAPTER)
    engine.routes["/tokenize"] = lambda asked: {"count": len(asked["model"])}
    engine.routes["/v1/completions"] = lambda asked: {"model": asked["model"], "text": asked["model"]}
    gateway, body = await serve_gateway(engine), {"model": "légal", "input": "a"}
    assert ((await gateway.create(**body))["model"], engine.last["model"]) == ("légal", "base:légal")
    assert (await gateway.ok("POST", "/v1/responses/input_tokens", json=body))["input_tokens"] == len("base:légal")
    assert await gateway.ok("POST", "/v1/completions", json=body) == {"model": "légal", "text": "base:légal"}
    engine.will(Answer([sse({"content": "a"}, model="base:légal")]))
    streamed = await gateway.post("/v1/chat/completions", json={"model": "légal", "messages": [], "stream": True})
    assert '"légal"' in streamed.text and "base:" not in streamed.text
    assert [card["context_window"] for card in (await gateway.ok("GET", "/v1/models"))["models"]] == [8192, 8192]


async def test_an_adapter_loaded_since_the_last_probe_is_found(serve_gateway, engine):
    lists(engine, BASE)
    gateway = await serve_gateway(engine, probe_interval=3600)
    lists(engine, BASE, ADAPTER)
    gateway.fleet.engines[0].listed_at -= 2
    await gateway.create(model="légal", input="a")
    assert engine.last["model"] == "base:légal"


async def test_an_adapter_on_vllm_keeps_its_name(serve_gateway, engine):
    lists(engine, BASE | VLLM_CARD, ADAPTER | VLLM_CARD)
    await (await serve_gateway(engine)).create(model="légal", input="a")
    assert engine.last["model"] == "légal"


@pytest.mark.parametrize(
    ("card", "flags", "sent"),
    [
        (VLLM_CARD, None, [None, 10]),
        (BASE, None, [0, 10]),
        (BASE, {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [0, 10]),
        (BASE, {"enable_priority_scheduling": True, "schedule_low_priority_values_first": False}, [0, -10]),
        (BASE, {"enable_priority_scheduling": False}, [None, None]),
        (TRT_CARD, None, [None, 0.25]),
    ],
)
async def test_a_demoted_tenant_runs_later_on_every_engine(serve_gateway, engine, card, flags, sent):
    lists(engine, card | {"id": "m"})
    if flags:
        engine.routes["/server_info"] = lambda _: flags
    gateway = await serve_gateway(engine, tenant=TEAMS)
    for key in "fl":
        await gateway.with_key(key).create(input="a")
    for key in "fl":
        await post_chat(gateway.with_key(key))
    assert [request.get("priority") for request in engine.requests] == sent * 2


async def test_tensorrt_llm_takes_its_own_priority_but_no_salt_for_a_completion(serve_gateway, start_engine):
    (engine := start_engine(card=TRT_CARD)).routes["/v1/completions"] = lambda asked: asked
    gateway, body = await serve_gateway(engine), {"model": "m", "prompt": "a", "priority": 0.9}
    assert await gateway.ok("POST", "/v1/completions", json=body) == body
    await post_chat(gateway, priority=-(10**6))
    assert "cache_salt" in engine.last and 0.99 < engine.last["priority"] < 1


async def test_vllms_messages_route_gets_the_priority_as_a_header(serve_gateway, start_engine):
    engine, seen = start_engine(card=VLLM_CARD), []
    engine.routes["/v1/messages"] = lambda _: {}
    gateway = await serve_gateway(engine, tenant=TEAMS)
    transport = gateway.fleet.engines[0].transport
    send = transport.handle_async_request
    transport.handle_async_request = lambda request: seen.append(request) or send(request)
    for key in "fl":
        await gateway.with_key(key).ok("POST", "/v1/messages", json={"model": "m", "messages": [user("a")]})
    assert [request.headers.get("x-vllm-priority") for request in seen if request.method == "POST"] == [None, "10"]
