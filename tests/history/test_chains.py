"""What a history costs to keep and to load, and what happens when a part of it is deleted or lost."""

import asyncio
import gc
import random
import threading
import tracemalloc

import pytest

from tests.support import raw_store
from tests.support.api_calls import create_chain, delete_response, incompressible_text
from tests.support.client import WEATHER, after, function_output, items_of, user
from tests.support.engine import Answer, call, thought
from tests.support.processes import until
from tests.support.shapes import portable_messages
from tests.support.store_spies import intercept_store, record_store_calls


async def test_storage_is_linear_with_a_fork_at_every_turn(start_asgi_gateway, store_url):
    gateway, link, sizes = await start_asgi_gateway(), {}, []
    echoed = {
        "instructions": incompressible_text(0, 20_000),
        "tools": [WEATHER | {"description": incompressible_text(1, 20_000)}],
    }
    for half in range(2):
        for step in range(40):
            await gateway.create(input="fork", **echoed, **link)
            link = after(await gateway.create(input=incompressible_text(f"{half} {step}", 1000), **echoed, **link))
        sizes.append(raw_store.size(store_url))
    assert sizes[1] - sizes[0] < min(sizes[0], 80 * 2500)
    assert raw_store.copies(store_url, echoed["instructions"]) == 1


async def test_a_conversations_storage_is_linear_too(start_asgi_gateway, store_url):
    gateway, instructions = await start_asgi_gateway(), incompressible_text(0, 20_000)
    conversation = await gateway.ok("POST", "/v1/conversations")
    for step in range(60):
        asked = {"instructions": instructions, "conversation": conversation["id"], "enable_response_messages": True}
        await gateway.create(input=incompressible_text(step, 1000), **asked)
    assert raw_store.size(store_url) < 20_000 + 60 * 4000


@pytest.mark.parametrize("kind", ["chain", "conversation"])
async def test_any_depth_takes_the_same_round_trips_and_a_warm_replica_reads_only_what_is_new(
    start_asgi_gateway, engine, kind
):
    writer, costs = await start_asgi_gateway(), []
    link = {"conversation": (await writer.ok("POST", "/v1/conversations"))["id"]} if kind == "conversation" else {}

    async def turn(gateway):
        response = await gateway.create(input="a", **link)
        link.update(after(response) if kind == "chain" else {})

    for depth in (2, 100):
        for _ in range(depth):
            await turn(writer)
        trips = record_store_calls(cold := await start_asgi_gateway())
        await turn(cold)
        costs.append([name for name, _ in trips])
        trips.clear()
        await turn(cold)
        assert ("walk", int(kind == "conversation")) in trips  # A chain's own last turn was kept as it was stored.
    assert costs[0] == costs[1] == ["read"] * (kind == "conversation") + ["walk", "apply"]
    assert len(engine.said) == 2 * 106 - 1


@pytest.mark.parametrize("seed", range(3))
async def test_the_replica_that_stored_a_chain_and_one_that_reads_it_send_the_same(start_asgi_gateway, engine, seed):
    writer, reader, rng = await start_asgi_gateway(), await start_asgi_gateway(), random.Random(seed)
    answers = [["said"], [thought("hm"), "said"], [thought("hm"), call("weather")], []]  # `stop` lets the last stand.
    turns = [await writer.create(input="a")]
    for step in range(30):
        parent = rng.choice(turns[-2:])
        asked = [function_output(item["call_id"]) for item in items_of(parent, "function_call")]
        asked += [user(f"step {step}")] * rng.randint(0, 2)
        await reader.create(input=asked, tools=[WEATHER], store=False, **after(parent))
        engine.will(Answer(rng.choice(answers)))
        turns.append(await writer.create(input=asked, tools=[WEATHER], stop=["."], **after(parent)))
        assert engine.requests[-1]["messages"] == engine.requests[-2]["messages"]


async def memory_kept_by(gateway, engine, requests):
    tracemalloc.start()
    try:
        for request in requests:
            await gateway.create(**request)
            engine.requests.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("store_kind", ["sqlite"])
@pytest.mark.parametrize("differing", [False, True], ids=["one style", "a style each"])
async def test_forks_in_a_style_do_not_each_keep_a_copy_of_the_history(start_asgi_gateway, engine, differing):
    *_, parent = await create_chain(await start_asgi_gateway(), incompressible_text(0, 300_000), "b")
    gateway = await start_asgi_gateway(message_shape={"m": "mistral"})

    def clashing_tools(name):
        return [
            WEATHER | {"name": f"a__{name}"},
            {"type": "namespace", "name": "a", "tools": [WEATHER | {"name": name}]},
        ]

    forks = [{"input": "d", "tools": clashing_tools(f"t{fork * differing}"), **after(parent)} for fork in range(40)]
    assert await memory_kept_by(gateway, engine, forks) < 15 * 300_000


@pytest.mark.parametrize("store_kind", ["sqlite"])
async def test_forks_of_a_large_turn_stay_within_the_cache(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway(cache_size=5_000_000)
    *_, parent = await create_chain(gateway, "a", incompressible_text(0, 300_000))
    assert await memory_kept_by(gateway, engine, [{"input": "b", **after(parent)}] * 40) < 5_000_000


@pytest.mark.parametrize("background", [False, True])
async def test_replays_that_grow_and_are_edited_are_each_kept_whole(start_asgi_gateway, background):
    gateway, reader, rng, texts = await start_asgi_gateway(), await start_asgi_gateway(), random.Random(0), []
    for step in range(40):
        del texts[len(texts) - rng.choice([0, 0, 0, 1, 3]) :]
        texts += [
            incompressible_text(f"{step} {each}", rng.choice([10, 3000, 70_000]))
            for each in range(rng.randint(not texts, 2))
        ]
        response = await gateway.stream_to_end(input=list(map(user, texts)), background=background)
        page = await reader.ok("GET", f"/v1/responses/{response['id']}/input_items?order=asc&limit=100")
        assert [item["content"][0]["text"] for item in page["data"]] == texts


async def test_a_large_replay_is_kept_whole_and_compressed(start_asgi_gateway, engine, store_url):
    text = "The same words again. " * 100_000
    response = await (await start_asgi_gateway()).create(input=[user(text)])
    assert raw_store.size(store_url) < len(text) / 20
    await (await start_asgi_gateway()).create(input="b", **after(response))
    assert engine.said[0] == ("user", text)


async def test_an_unstored_turn_writes_nothing_and_no_key_holds_what_a_caller_sent(start_asgi_gateway, store_url):
    gateway = await start_asgi_gateway()
    unstored = await gateway.stream_to_end(input="a", instructions="rule " * 200, store=False)
    assert raw_store.contents(store_url) == {}
    assert (await gateway.refused(input="b", **after(unstored)))["code"] == "previous_response_not_found"
    await gateway.create(input="prompt", instructions="rule " * 200)
    assert not any(word in str(list(raw_store.contents(store_url))) for word in (gateway.key, "team", "prompt", "rule"))


@pytest.mark.parametrize("position", [0, 1])
async def test_descendants_go_on_without_a_deleted_turn_on_a_replica_that_had_it_cached(
    start_asgi_gateway, engine, store_url, position
):
    one, two = await start_asgi_gateway(), await start_asgi_gateway()
    turns = await create_chain(one, "word0", "word1", "word2")
    await one.ok("GET", items := f"/v1/responses/{turns[2]['id']}/input_items")
    await one.create(input="cached", **after(turns[2]))
    assert [await delete_response(two, turns[position]) for _ in range(2)] == [200, 404]
    await one.create(input="next", **after(turns[2]))
    assert [text for role, text in engine.said if role == "user"] == [f"word{1 - position}", "word2", "next"]
    assert f"word{position}" not in (await one.get(items)).text
    assert not raw_store.copies(store_url, f"word{position}")
    assert (await one.refused(input="b", **after(turns[position])))["code"] == "previous_response_not_found"
    assert (await one.refused(input=[{"id": turns[position]["output"][0]["id"]}]))["code"] == "item_not_found"


@pytest.mark.parametrize("position", [0, 1])
async def test_a_deletion_takes_the_tool_half_that_it_orphans(start_asgi_gateway, engine, position):
    gateway = await start_asgi_gateway()
    engine.will(Answer([call("weather")], "tool_calls"))
    turns = await create_chain(gateway, "a", [function_output("call_1")], "b", tools=[WEATHER])
    await delete_response(gateway, turns[position])
    await gateway.create(input="c", **after(turns[2]))
    assert "call_1" not in str(portable_messages(engine.last["messages"]))


async def test_a_copy_that_another_turn_took_is_its_own(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway()
    engine.will(Answer(["quoted"]))
    source = await gateway.create(input="a")
    taker = await gateway.create(input=[user("b"), {"id": source["output"][0]["id"]}, user("c")])
    await delete_response(gateway, source)
    await gateway.create(input="d", **after(taker))
    assert ("assistant", "quoted") in engine.said


@pytest.mark.parametrize("background", [False, True])
async def test_a_reference_to_a_replays_output_does_not_read_the_replay(
    start_asgi_gateway, engine, store_url, background
):
    gateway, text, read = await start_asgi_gateway(), incompressible_text(0, 100_000), []
    engine.will(Answer(["quoted"]))
    source = await gateway.stream_to_end(input=text, background=background)
    (asked,) = (await gateway.ok("GET", f"/v1/responses/{source['id']}/input_items"))["data"]

    def wrap(_, operation):
        async def weighed(keys):
            read.extend(rows := await operation(keys))
            return rows

        return weighed

    intercept_store(gateway, wrap, "read")
    await gateway.create(input=[user("b"), {"id": source["output"][0]["id"]}, user("c")], store=False)
    assert (engine.said[1], sum(len(row.data) for row in read if row) < 2000) == (("assistant", "quoted"), True)
    await gateway.create(input=[{"id": asked["id"]}], store=False)
    assert engine.said == [("user", text)]
    await delete_response(gateway, source)
    assert not raw_store.copies(store_url, "quoted")


@pytest.mark.parametrize("background", [False, True])
async def test_shared_text_goes_with_the_last_turn_that_uses_it(start_asgi_gateway, store_url, background):
    gateway, rules, link, turns = await start_asgi_gateway(), incompressible_text(0, 2000), {}, []
    for _ in range(3):
        turns.append(await gateway.stream_to_end(input="a", instructions=rules, background=background, **link))
        link = after(turns[-1])
    await asyncio.gather(*(delete_response(gateway, turn) for turn in turns[::2] * 3))
    assert await gateway.retrieve(turns[1]) == turns[1]
    await delete_response(gateway, turns[1])
    assert not raw_store.copies(store_url, rules)


async def test_a_turn_whose_parent_is_deleted_meanwhile_keeps_the_text_that_they_shared(start_asgi_gateway, engine):
    gateway, rules, resume = await start_asgi_gateway(), incompressible_text(0, 2000), threading.Event()
    parent = await gateway.create(input="a", instructions=rules)
    engine.will(Answer([resume, "ok"]))
    running = asyncio.create_task(gateway.create(input="b", instructions=rules, **after(parent)))
    await until(lambda: len(engine.requests) == 2)
    await delete_response(gateway, parent)
    resume.set()
    child = await running
    assert await gateway.retrieve(child) == child
    await gateway.create(input="c", **after(child))
    assert engine.said == [("user", "b"), ("assistant", "ok"), ("user", "c")]


async def test_no_late_write_replaces_a_tombstone(start_asgi_gateway, store_url):
    gateway, writes = await start_asgi_gateway(), []

    def wrap(_, apply):
        return lambda *write: (writes.append(write), apply(*write))[1]

    intercept_store(gateway, wrap, "apply")
    responses = [
        await gateway.stream_to_end(input="erased", instructions="erased " * 99, background=kind)
        for kind in (False, True)
    ]
    earlier = writes.copy()
    for response in responses:
        await delete_response(gateway, response)
    for write in earlier:
        await gateway.store.backend.apply(*write)
    assert not raw_store.copies(store_url, "erased")


async def test_every_write_can_be_made_twice(start_asgi_gateway, store_url):
    """A Redis client sends a write again when the reply to it was lost."""
    gateway, rules, seen = await start_asgi_gateway(), incompressible_text(0, 2000), []

    def wrap(_, apply):
        async def twice(partition, transaction):
            if (shape := [(type(step), step.key) for step in (*transaction.guards, *transaction.writes)]) not in seen:
                seen.append(shape)
                await apply(partition, transaction)
            return await apply(partition, transaction)

        return twice

    intercept_store(gateway, wrap, "apply")
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("a")]})
    path = f"/v1/conversations/{conversation['id']}"
    (added,) = (await gateway.ok("POST", f"{path}/items", json={"items": [user("b")]}))["data"]
    asked = {"input": "c", "instructions": rules, "conversation": conversation["id"]}
    turns = [await gateway.stream_to_end(**asked, background=kind) for kind in (False, True)]
    await gateway.ok("DELETE", f"{path}/items/{added['id']}")
    listed = (await gateway.ok("GET", f"{path}/items?order=asc"))["data"]
    assert [item["content"][0]["text"] for item in listed] == ["a", "c", "ok", "c", "ok"]
    assert [await delete_response(gateway, turn) for turn in turns] == [200, 200]
    await gateway.ok("DELETE", path)
    assert raw_store.size(store_url) == 0


@pytest.mark.parametrize("position", [0, 1, 2])
async def test_a_lost_ancestor_is_an_error_and_never_a_shorter_history(start_asgi_gateway, store_url, position):
    turns = await create_chain(await start_asgi_gateway(), "a", "b", "c")
    raw_store.lose(store_url, f"r{raw_store.turn_of(turns[position])}")
    cold = await start_asgi_gateway()
    assert (await cold.refused(input="d", **after(turns[2])))["code"] == "previous_response_not_found"
    assert (await cold.get(f"/v1/responses/{turns[2]['id']}/input_items")).status_code == 404


async def test_a_conversation_that_lost_items_says_so_and_can_still_be_deleted(start_asgi_gateway, store_url):
    gateway = await start_asgi_gateway()
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("before the gap")]})
    turns = [await gateway.create(input=text, conversation=conversation["id"]) for text in "ab"]
    raw_store.lose(store_url, f"i{raw_store.turn_of(turns[0])}")
    error = await (await start_asgi_gateway()).refused(404, input="c", conversation=conversation["id"])
    assert "lost" in error["message"]
    await gateway.ok("DELETE", f"/v1/conversations/{conversation['id']}")


async def test_a_turn_whose_parent_is_lost_meanwhile_fails(start_asgi_gateway, engine, store_url):
    gateway = await start_asgi_gateway()
    parent = await gateway.create(input="a")
    engine.will(lambda _: raw_store.lose(store_url, f"r{raw_store.turn_of(parent)}") or Answer(["ok"]))
    assert (await gateway.stream_to_end(input="b", **after(parent)))["error"]["code"] == "previous_response_not_found"
