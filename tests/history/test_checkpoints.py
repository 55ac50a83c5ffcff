"""What a compaction replaced is neither loaded nor counted, and the prompt is as if it had been."""

import asyncio
import random

import pytest

from proxy.store.backend import StoreError
from proxy.store.checkpoints import Checkpoints
from tests.history.gateways import Conversation, record_peak_reservation
from tests.support import raw_store
from tests.support.api_calls import create_chain, delete_response, incompressible_text
from tests.support.client import WEATHER, after, assistant, items_of, user
from tests.support.engine import Answer
from tests.support.store_spies import record_store_traffic
from tests.support.websocket import last_frame, open_websocket, send_turn

TRIGGER = {"type": "compaction_trigger"}
MANAGED = {"context_management": [{"type": "compaction", "compact_threshold": 2500}]}
WHEN_FULL = {"context_management": [{"type": "compaction"}]}
SHOT = 50_000


def rule(text):
    return {"role": "developer", "content": text}


def declaration(name):
    return {"type": "additional_tools", "tools": [WEATHER | {"name": name}]}


def screenshot(seed):
    return user([{"type": "input_image", "image_url": f"data:image/png;base64,{incompressible_text(seed, SHOT)}"}])


async def link_to(gateway, kind):
    return {"conversation": (await Conversation.start(gateway)).id} if kind == "conversation" else {}


async def follow(gateway, link, **body):
    response = await gateway.stream_to_end(**body, **link)
    assert response["status"] == "completed"
    link.update({} if "conversation" in link else after(response))
    return response


async def compact(gateway, **body):
    return (await gateway.ok("POST", "/v1/responses/compact", json={"model": "m", **body}))["output"]


@pytest.mark.parametrize(("kind", "background"), [("chain", False), ("chain", True), ("conversation", False)])
async def test_a_screenshot_a_turn_goes_on_past_the_limit_and_a_cold_replica_reads_only_the_end(
    start_asgi_gateway, engine, kind, background
):
    gateway, cold = [await start_asgi_gateway(max_history=8 * SHOT) for _ in range(2)]
    link = await link_to(gateway, kind)
    await follow(gateway, link, input=[rule("RULE"), declaration("lasting"), user("a")])
    for step in range(21):
        last = await follow(gateway, link, input=[screenshot(step)], background=background, **MANAGED)
    await gateway.create(input="b", store=False, **link)
    traffic = record_store_traffic(cold)
    await cold.create(input="b", store=False, **link)
    assert engine.requests[-1] == engine.requests[-2] and traffic["bytes"] < 6 * SHOT
    assert (engine.said[0], engine.last["tools"][0]["function"]["name"]) == (("system", "RULE"), "lasting")
    listed = await cold.ok("GET", f"/v1/responses/{last['id']}/input_items?order=asc&limit=1")
    assert listed["data"][0]["content"][0]["text"] == "RULE"
    assert [item["type"] for item in await compact(cold, **link)] == ["message", "additional_tools", "compaction"]


async def test_a_websockets_unstored_chain_goes_on_past_the_limit(serve_gateway, engine):
    gateway, link = await serve_gateway(engine, max_history=8 * SHOT), {}
    async with open_websocket(gateway) as socket:
        for step in range(20):
            await send_turn(
                socket, input=[rule("RULE")] * (not step) + [screenshot(step)], store=False, **MANAGED, **link
            )
            link = after((await last_frame(socket))["response"])
    assert engine.said[0] == ("system", "RULE")


async def test_a_chain_with_no_checkpoints_is_read_once_in_flat_memory(start_asgi_gateway, monkeypatch):
    async def refuse(*_):
        raise StoreError("full", full=True)

    writer, link = await start_asgi_gateway(), {}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Checkpoints, "put", refuse)
        for step in range(20):
            await follow(writer, link, input=[screenshot(step)], **MANAGED)
    monkeypatch.setattr("proxy.store.reading._FIRST_PAGE", SHOT)
    monkeypatch.setattr("proxy.store.reading._PAGE", SHOT)
    first, second = [await start_asgi_gateway(max_history=8 * SHOT) for _ in range(2)]
    peak, traffic = record_peak_reservation(first), record_store_traffic(second)
    for gateway in (first, second):
        await gateway.create(input="b", store=False, **link)
    assert peak[0] < 20 * SHOT and traffic["bytes"] < 6 * SHOT


@pytest.mark.parametrize("kind", ["chain", "conversation"])
@pytest.mark.parametrize("way", ["managed", "trigger", "sent back"])
async def test_a_history_that_is_over_the_limit_can_be_compacted(start_asgi_gateway, engine, kind, way):
    writer, gateway = await start_asgi_gateway(), await start_asgi_gateway(max_history=SHOT)
    link = await link_to(writer, kind)
    for step in range(3):
        await follow(writer, link, input=[screenshot(step)])
    assert (await gateway.refused(input="b", **link))["code"] == "context_length_exceeded"
    if way == "sent back":
        await follow(gateway, link, input=[*await compact(gateway, **link), user("b")])
    else:
        await follow(gateway, link, **({"input": [TRIGGER]} if way == "trigger" else {"input": "b", **WHEN_FULL}))
    await follow(gateway, link, input="c")
    assert "base64" not in str(engine.last)


async def test_forks_that_have_each_compacted_stay_cached(start_asgi_gateway):
    gateway = await start_asgi_gateway()
    root = await gateway.create(input="a")
    links = [after(await gateway.create(input=[TRIGGER], **after(root))) for _ in range(2)]
    traffic = record_store_traffic(gateway)
    for _ in range(3):
        traffic.clear()
        for link in links:
            await follow(gateway, link, input="b")
    assert not traffic["rows"]


async def test_a_deletion_reaches_past_a_checkpoint(start_asgi_gateway, engine, store_url):
    gateway = await start_asgi_gateway()
    first, _, compacting, last = await create_chain(gateway, [rule("SECRET"), user("a")], "OLD", [TRIGGER], "b")
    assert (raw_store.copies(store_url, "SECRET"), "OLD" in str(engine.last)) == (2, False)
    await delete_response(gateway, first)
    await gateway.create(input="c", **after(last))
    assert not raw_store.copies(store_url, "SECRET") and "SECRET" not in str(engine.last)
    await delete_response(gateway, compacting)
    await gateway.create(input="c", **after(last))
    assert "OLD" in str(engine.last)


@pytest.mark.parametrize("store_kind", ["redis"])
@pytest.mark.parametrize("seed", range(4))
async def test_a_chain_through_checkpoints_equals_its_replay(start_asgi_gateway, engine, seed):
    gateway, rng, link, items = await start_asgi_gateway(), random.Random(seed), {}, []
    rules_item = items_of(
        await gateway.create(input=[rule("KEPT"), assistant("x" * 20_000), user("q")], **MANAGED), "compaction"
    )
    summary = await compact(gateway, input=[user("a"), assistant("b")])
    effort = {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "tools": {"remove": [{"type": "function"}]},
    }
    for step in range(25):
        choices = [
            [rule(f"r{step}")],
            [declaration(rng.choice("xyz"))],
            [effort],
            rules_item,
            summary,
            [user("u")],
            [assistant("s")],
        ]
        asked = [item for choice in rng.choices(choices, k=rng.randrange(4)) for item in choice]
        asked += [user("first")] * (not step)
        asked.append(rng.choice([user(f"q{step}"), user("long " * 3000), TRIGGER]))
        response = await gateway.create(input=asked, **link, **rng.choice([{}, MANAGED, {"generate": False}]))
        link, items = after(response), [*items, *asked, *response["output"]]
        await gateway.create(input="end", store=False, **link)
        await gateway.create(input=[*items, user("end")], store=False)
        assert engine.requests[-1] == engine.requests[-2]


async def test_a_write_past_the_limit_stores_nothing_and_room_can_be_made(start_asgi_gateway, engine):
    one, two = [await start_asgi_gateway(max_history=10_500) for _ in range(2)]
    assert (await one.post("/v1/conversations", json={"items": [user("x" * 11_000)]})).status_code == 400
    talk = await Conversation.start(one, assistant("a"))

    async def add(gateway, *items):
        return (await gateway.post(f"{talk.path}/items", json={"items": items or [user("x" * 1000)]})).status_code

    assert sorted(await asyncio.gather(*map(add, [one, two] * 8))) == [200] * 10 + [400] * 6
    items = await talk.items()
    assert len(items) == 11
    await talk.remove(items[1])
    assert [await add(two), await add(two)] == [200, 400]

    engine.will(Answer(["GIST"]))
    assert [await add(one, *await compact(one, conversation=talk.id)), await add(two)] == [200, 200]
    await talk.remove((await talk.items())[-2])
    assert await add(one, user("x")) == 400
    await one.ok("DELETE", talk.path)
