"""Work grows no faster than its input, and memory is reserved or counted before it is held."""

import base64
import random
from types import SimpleNamespace

import pytest

from proxy.bounds.cache import Cache
from proxy.store.records import inflated_size, pack
from proxy.tools.registry import HOSTED_TOOLS
from proxy.translation.transcript import Transcript
from proxy.turn.toolsets import ToolsetCache
from tests.history.gateways import Conversation, parts_of, record_peak_reservation, traced
from tests.support import raw_store
from tests.support.api_calls import create_chain, incompressible_text
from tests.support.client import WEATHER, after, assistant, function_call, function_output, user
from tests.support.store_spies import record_store_traffic
from tests.translation.pure import calls_made, entries_of, toolset_of


async def first_item(gateway, response):
    return (await gateway.ok("GET", f"/v1/responses/{response['id']}/input_items?order=asc&limit=1"))["data"][0]


async def test_references_count_at_their_full_size_before_anything_is_built(start_asgi_gateway):
    gateway = await start_asgi_gateway(max_history=1_000_000)
    reference = {
        "type": "item_reference",
        "id": (await first_item(gateway, await gateway.create(input="x" * 100_000)))["id"],
    }
    talk, peak = await Conversation.start(gateway), record_peak_reservation(gateway)
    for path, field in (("/v1/responses", "input"), ("/v1/conversations", "items"), (f"{talk.path}/items", "items")):
        error = (await gateway.post(path, json={"model": "m", field: [reference] * 1000})).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    refused = peak[0]
    await gateway.create(input=[reference] * 9)
    assert refused < 3_000_000 < peak[0]


async def test_references_to_many_large_turns_are_read_a_page_at_a_time(start_asgi_gateway, monkeypatch):
    monkeypatch.setattr("proxy.store.reading._PAGE", 100_000)
    gateway = await start_asgi_gateway(max_history=200_000)
    turns = [await gateway.create(input=incompressible_text(step, 90_000)) for step in range(12)]
    references = [{"id": (await first_item(gateway, turn))["id"]} for turn in turns]
    traffic = record_store_traffic(gateway)
    await gateway.refused(input=references)
    assert traffic["bytes"] < 4 * 90_000


async def test_whatever_is_read_from_the_store_is_reserved_at_its_inflated_size(start_asgi_gateway):
    writer, size = await start_asgi_gateway(), 1_500_000
    talk = await Conversation.start(writer, user("x" * size))
    _, response = await create_chain(writer, "a", "x" * size)
    gateway = await start_asgi_gateway()
    peak, path = record_peak_reservation(gateway), f"responses/{response['id']}"
    reads = [
        f"/v1/{path}",
        f"/v1/{path}/input_items",
        f"/inspect/{path}",
        f"/inspect/{path}/prompt",
        f"{talk.path}/items",
    ]
    for read in reads:
        peak[0] = 0
        await gateway.ok("GET", read)
        assert peak[0] > size, read
    for link in (after(response), after(response), {"conversation": talk.id}):
        peak[0] = 0
        await gateway.create(input="b", store=False, **link)
        assert peak[0] > 2 * size
    assert not parts_of(gateway).memory.limit.used


@pytest.mark.parametrize("store_kind", ["sqlite"])
async def test_a_history_over_both_the_limit_and_the_memory_is_refused_for_the_limit(start_asgi_gateway):
    *_, last = await create_chain(await start_asgi_gateway(), *["x" * 400_000] * 6)
    gateway = await start_asgi_gateway(max_history=500_000)
    parts_of(gateway).memory.limit.capacity = 2_000_000
    assert (await gateway.refused(input="b", **after(last)))["code"] == "context_length_exceeded"


@pytest.mark.parametrize("store_kind", ["sqlite"])
async def test_a_files_text_is_reserved(start_asgi_gateway, engine):
    gateway, text = await start_asgi_gateway(), "%é " * 50_000
    peak = record_peak_reservation(gateway)
    for data in (base64.encodebytes(text.encode()).decode(), "data:text/plain," + "%25%C3%A9%20" * 50_000):
        await gateway.create(input=[user([{"type": "input_file", "file_data": data}])], store=False)
        assert text in engine.said[0][1] and peak[0] > 4 * len(text)


@pytest.mark.parametrize("text", ["a", "x" * 300_000, incompressible_text(0, 300_000)], ids=["plain", "runs", "raw"])
async def test_a_records_size_is_known_before_it_is_inflated(text):
    assert 0 <= inflated_size(data := await pack(text.encode())) - len(text) <= 2
    if len(text) > 1:  # Before format 3, a replay had a frame for each 64 KiB.
        assert inflated_size(data + data[2:]) == 2 * len(text)


def wide_schema(step):
    properties = {f"field_{step}_{number}": {"type": "string", "enum": ["a", "bc"]} for number in range(300)}
    return [WEATHER | {"name": f"tool_{step}", "parameters": {"type": "object", "properties": properties}}]


TURNS = {
    "ascii": lambda step: {"input": incompressible_text(step, 100_000)},
    "chinese": lambda step: {"input": f"{step}" + "漢字" * 20_000},
    "one emoji": lambda step: {"input": "\N{GRINNING FACE}" + incompressible_text(step, 40_000)},
    "tiny items": lambda step: {"input": [user(f"{step}."), assistant(f"{step}!")] * 250},
    "declared tools": lambda step: {"input": [{"type": "additional_tools", "tools": wide_schema(step)}, user("a")]},
    "request tools": lambda step: {"input": "a", "tools": wide_schema(step)},
    "a shape": lambda step: {"input": incompressible_text(step, 100_000), "model": "mistral"},
    "current turn": lambda step: {
        "input": incompressible_text(step, 100_000),
        "reasoning": {"context": "current_turn"},
    },
}


@pytest.mark.parametrize("store_kind", ["sqlite"])
@pytest.mark.parametrize("kind", TURNS)
async def test_the_cache_counts_what_it_keeps(start_asgi_gateway, engine, kind):
    gateway, link = await start_asgi_gateway(), {}
    await create_chain(gateway, "warm", "up")
    with traced() as allocated:
        for step in range(8):
            link = after(await gateway.create(**TURNS[kind](step), **link))
            engine.requests.clear()
        cache, before = parts_of(gateway).cache, allocated()
        counted = cache.size
        cache._entries.clear()
        kept = before - allocated()
    assert 0.95 < counted / kept < 2.5


@pytest.mark.parametrize("writes", [1, 120])
async def test_deleting_items_one_by_one_reads_and_writes_a_bounded_part_each_time(
    start_asgi_gateway, store_url, writes
):
    one, two = await start_asgi_gateway(), await start_asgi_gateway()
    texts, talk = [incompressible_text(step, 1000) for step in range(240)], await Conversation.start(one)
    for start in range(0, 240, 240 // writes):
        await talk.add(*map(user, texts[start : start + 240 // writes]))
    views, items, rng = [talk, Conversation(two, talk.fields)], await talk.items(), random.Random(0)
    await views[1].remove(items.pop(0))
    traffic = [record_store_traffic(gateway) for gateway in (one, two)]
    for step in range(20):
        for each in traffic:
            each.clear()
        await views[step % 2].remove(gone := items.pop(rng.randrange(len(items))))
        page = await one.ok("GET", f"{talk.path}/items", params={"limit": 2})
        assert page["data"] == items[:-3:-1] and (await two.get(f"{talk.path}/items/{gone['id']}")).status_code == 404
        assert sum(traffic, start=type(traffic[0])())["bytes"] < 110_000
    assert not raw_store.copies(store_url, gone["content"][0]["text"])
    assert await Conversation(await start_asgi_gateway(), talk.fields).items() == items


@pytest.mark.parametrize("writes", [1, 60])
async def test_a_turn_after_a_deletion_reads_only_the_row_that_changed(start_asgi_gateway, engine, writes):
    gateway, rng = await start_asgi_gateway(), random.Random(0)
    talk, items = await Conversation.start(gateway), []
    for step in range(60):
        items += [user(incompressible_text(step, 2000)), function_call(f"c{step}"), function_output(f"c{step}")]
        if writes == 60 or step == 59:
            await talk.add(*items)
            items = []
    items, traffic = await talk.items(), record_store_traffic(gateway)
    await gateway.create(input="a", conversation=talk.id)
    for step in range(12):
        await talk.remove(items.pop(rng.randrange(len(items))))
        traffic.clear()
        await gateway.create(input="b", conversation=talk.id, store=bool(step % 2))
        assert traffic["rows"] <= 5 or not step
    for replica in (gateway, await start_asgi_gateway()):
        await replica.create(input="c", conversation=talk.id, store=False)
    assert engine.requests[-1] == engine.requests[-2]


async def test_a_row_in_pieces_is_referred_to_followed_inspected_and_deleted(start_asgi_gateway, engine, store_url):
    gateway, texts = await start_asgi_gateway(), [incompressible_text(step, 1000) for step in range(80)]
    talk = await Conversation.start(gateway)
    await gateway.create(input=list(map(user, texts)), conversation=talk.id)
    first, *items = await talk.items()
    await talk.remove(first)
    last = await gateway.create(input="b", conversation=talk.id)
    assert [text for _, text in engine.said] == ["\n\n".join(texts[1:]), "ok", "b"]
    step, _ = (await gateway.ok("GET", f"/inspect/responses/{last['id']}"))["steps"]
    assert (step["kind"], len(step["input"]), len(step["output"])) == ("turn", 80, 1)
    added = await talk.add(*map(user, texts))
    await talk.remove(added[40])
    await gateway.create(input=[{"id": added[1]["id"]}, {"id": items[0]["id"]}], store=False)
    assert engine.said == [("user", f"{texts[1]}\n\n{texts[1]}")]
    await gateway.ok("DELETE", talk.path)
    assert raw_store.copies(store_url, texts[1]) == 1  # The response's own.


DECLARING = [
    {"type": "additional_tools", "tools": [WEATHER]},
    {"type": "tool_search_output", "execution": "server", "tools": [WEATHER]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": {"replace": [{"definition": WEATHER}]}},
]


def test_a_chain_that_declares_tools_in_every_turn_pays_for_each_once():
    cache = Cache(10_000_000)
    toolsets, chain = ToolsetCache(HOSTED_TOOLS, cache), SimpleNamespace(transcript=Transcript())

    def turn():
        chain.transcript = chain.transcript.extend(entries_of([assistant("a"), *DECLARING, user("q")]))
        assert len(toolsets.parse("tenant", b"[]", chain.transcript.control_items).client.tools) == 1
        assert len(list(chain.transcript.control_items)) == 1

    costs = [calls_made(turn) for _ in range(200)]
    assert costs[-1] < 1.2 * costs[5] and len(cache._entries) <= 3


def test_many_changes_to_many_tools_cost_their_sum():
    def cost(count):
        tools = [{"type": "namespace", "name": "n", "tools": [WEATHER | {"name": f"t{n}"} for n in range(count)]}]
        whole = {"type": "namespace", "name": "n"}
        update = {"type": "configuration_update", "tools": {"remove": [whole], "add": [{"reference": whole}]}}
        return calls_made(toolset_of, tools, [update] * count)

    assert cost(400) < 4.5 * cost(100)
