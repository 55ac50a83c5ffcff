"""What a history costs to keep and to load, and what happens when a part of it is deleted or lost."""

import asyncio
import gc
import random
import threading
import tracemalloc

import pytest

from tests.support import raw_store
from tests.support.api_calls import chain, delete, noise
from tests.support.client import WEATHER, after, function_output, items_of, user
from tests.support.engine import Answer, call, thought
from tests.support.processes import until
from tests.support.shapes import portable_messages
from tests.support.store_spies import intercept, record_trips


async def test_storage_is_linear_with_a_fork_at_every_turn(replica, store_url):
    gateway, link, sizes = await replica(), {}, []
    echoed = {"instructions": noise(0, 20_000), "tools": [WEATHER | {"description": noise(1, 20_000)}]}
    for half in range(2):
        for step in range(40):
            await gateway.create(input="fork", **echoed, **link)
            link = after(await gateway.create(input=noise(f"{half} {step}", 1000), **echoed, **link))
        sizes.append(raw_store.size(store_url))
    assert sizes[1] - sizes[0] < min(sizes[0], 80 * 2500)
    assert raw_store.copies(store_url, echoed["instructions"]) == 2  # The first fork is a tree of its own.


async def test_a_conversations_storage_is_linear_too(replica, store_url):
    gateway, instructions = await replica(), noise(0, 20_000)
    conversation = await gateway.ok("POST", "/v1/conversations")
    for step in range(60):
        asked = {"instructions": instructions, "conversation": conversation["id"], "enable_response_messages": True}
        await gateway.create(input=noise(step, 1000), **asked)
    assert raw_store.size(store_url) < 20_000 + 60 * 4000


@pytest.mark.parametrize("kind", ["chain", "conversation"])
async def test_any_depth_takes_the_same_round_trips_and_a_warm_replica_reads_only_what_is_new(replica, engine, kind):
    writer, costs = await replica(), []
    link = {"conversation": (await writer.ok("POST", "/v1/conversations"))["id"]} if kind == "conversation" else {}

    async def turn(gateway):
        response = await gateway.create(input="a", **link)
        link.update(after(response) if kind == "chain" else {})

    for depth in (2, 100):
        for _ in range(depth):
            await turn(writer)
        trips = record_trips(cold := await replica())
        await turn(cold)
        costs.append([name for name, _ in trips])
        trips.clear()
        await turn(cold)
        assert ("walk", int(kind == "conversation")) in trips  # A chain's own last turn was kept as it was stored.
    assert costs[0] == costs[1] == ["read"] * (kind == "conversation") + ["walk", "apply"]
    assert len(engine.said) == 2 * 106 - 1


@pytest.mark.parametrize("seed", range(3))
async def test_the_replica_that_stored_a_chain_and_one_that_reads_it_send_the_same(replica, engine, seed):
    writer, reader, rng = await replica(), await replica(), random.Random(seed)
    answers = [["said"], [thought("hm"), "said"], [thought("hm"), call("weather")], []]
    turns = [await writer.create(input="a")]
    for step in range(30):
        parent = rng.choice(turns[-2:])
        asked = [function_output(item["call_id"]) for item in items_of(parent, "function_call")]
        asked += [user(f"step {step}")] * rng.randint(0, 2)
        await reader.create(input=asked, tools=[WEATHER], store=False, **after(parent))
        engine.will(Answer(rng.choice(answers)))
        turns.append(await writer.create(input=asked, tools=[WEATHER], **after(parent)))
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
async def test_forks_in_a_style_do_not_each_keep_a_copy_of_the_history(replica, engine, differing):
    *_, parent = await chain(await replica(), noise(0, 300_000), "b")
    gateway = await replica(message_shape={"m": "mistral"})

    def clashing_tools(name):
        return [
            WEATHER | {"name": f"a__{name}"},
            {"type": "namespace", "name": "a", "tools": [WEATHER | {"name": name}]},
        ]

    forks = [{"input": "d", "tools": clashing_tools(f"t{fork * differing}"), **after(parent)} for fork in range(40)]
    assert await memory_kept_by(gateway, engine, forks) < 15 * 300_000


@pytest.mark.parametrize("store_kind", ["sqlite"])
async def test_forks_of_a_large_turn_stay_within_the_cache(replica, engine):
    gateway = await replica(cache_size=5_000_000)
    *_, parent = await chain(gateway, "a", noise(0, 300_000))
    assert await memory_kept_by(gateway, engine, [{"input": "b", **after(parent)}] * 40) < 5_000_000


@pytest.mark.parametrize("background", [False, True])
async def test_replays_that_grow_and_are_edited_are_each_kept_whole(replica, background):
    gateway, reader, rng, texts = await replica(), await replica(), random.Random(0), []
    for step in range(40):
        del texts[len(texts) - rng.choice([0, 0, 0, 1, 3]) :]
        texts += [noise(f"{step} {each}", rng.choice([10, 3000, 70_000])) for each in range(rng.randint(not texts, 2))]
        response = await gateway.stream_to_end(input=list(map(user, texts)), background=background)
        page = await reader.ok("GET", f"/v1/responses/{response['id']}/input_items?order=asc&limit=100")
        assert [item["content"][0]["text"] for item in page["data"]] == texts


async def test_a_large_replay_is_kept_whole_and_compressed(replica, engine, store_url):
    text = "The same words again. " * 100_000
    response = await (await replica()).create(input=[user(text)])
    assert raw_store.size(store_url) < len(text) / 20
    await (await replica()).create(input="b", **after(response))
    assert engine.said[0] == ("user", text)


async def test_an_unstored_turn_writes_nothing_and_no_key_holds_what_a_caller_sent(replica, store_url):
    gateway = await replica()
    unstored = await gateway.stream_to_end(input="a", instructions="rule " * 200, store=False)
    assert raw_store.contents(store_url) == {}
    assert (await gateway.refused(input="b", **after(unstored)))["code"] == "previous_response_not_found"
    await gateway.create(input="prompt", instructions="rule " * 200)
    assert not any(word in str(list(raw_store.contents(store_url))) for word in (gateway.key, "team", "prompt", "rule"))


@pytest.mark.parametrize("position", [0, 1])
async def test_descendants_go_on_without_a_deleted_turn_on_a_replica_that_had_it_cached(
    replica, engine, store_url, position
):
    one, two = await replica(), await replica()
    turns = await chain(one, "word0", "word1", "word2")
    await one.ok("GET", items := f"/v1/responses/{turns[2]['id']}/input_items")
    await one.create(input="cached", **after(turns[2]))
    assert [await delete(two, turns[position]) for _ in range(2)] == [200, 404]
    await one.create(input="next", **after(turns[2]))
    assert [text for role, text in engine.said if role == "user"] == [f"word{1 - position}", "word2", "next"]
    assert f"word{position}" not in (await one.get(items)).text
    assert not raw_store.copies(store_url, f"word{position}")
    assert (await one.refused(input="b", **after(turns[position])))["code"] == "previous_response_not_found"
    assert (await one.refused(input=[{"id": turns[position]["output"][0]["id"]}]))["code"] == "item_not_found"


@pytest.mark.parametrize("position", [0, 1])
async def test_a_deletion_takes_the_tool_half_that_it_orphans(replica, engine, position):
    gateway = await replica()
    engine.will(Answer([call("weather")], "tool_calls"))
    turns = await chain(gateway, "a", [function_output("call_1")], "b", tools=[WEATHER])
    await delete(gateway, turns[position])
    await gateway.create(input="c", **after(turns[2]))
    assert "call_1" not in str(portable_messages(engine.last["messages"]))


async def test_a_copy_that_another_turn_took_is_its_own(replica, engine):
    gateway = await replica()
    engine.will(Answer(["quoted"]))
    source = await gateway.create(input="a")
    taker = await gateway.create(input=[user("b"), {"id": source["output"][0]["id"]}, user("c")])
    await delete(gateway, source)
    await gateway.create(input="d", **after(taker))
    assert ("assistant", "quoted") in engine.said


@pytest.mark.parametrize("background", [False, True])
async def test_a_reference_to_a_replays_output_does_not_read_the_replay(replica, engine, store_url, background):
    gateway, text, read = await replica(), noise(0, 100_000), []
    engine.will(Answer(["quoted"]))
    source = await gateway.stream_to_end(input=text, background=background)
    (asked,) = (await gateway.ok("GET", f"/v1/responses/{source['id']}/input_items"))["data"]

    def wrap(_, operation):
        async def weighed(keys):
            read.extend(rows := await operation(keys))
            return rows

        return weighed

    intercept(gateway, wrap, "read")
    await gateway.create(input=[user("b"), {"id": source["output"][0]["id"]}, user("c")], store=False)
    assert (engine.said[1], sum(len(row.data) for row in read if row) < 2000) == (("assistant", "quoted"), True)
    await gateway.create(input=[{"id": asked["id"]}], store=False)
    assert engine.said == [("user", text)]
    await delete(gateway, source)
    assert not raw_store.copies(store_url, "quoted")


@pytest.mark.parametrize("background", [False, True])
async def test_shared_text_goes_with_the_last_turn_that_uses_it(replica, store_url, background):
    gateway, rules, link, turns = await replica(), noise(0, 2000), {}, []
    for _ in range(3):
        turns.append(await gateway.stream_to_end(input="a", instructions=rules, background=background, **link))
        link = after(turns[-1])
    await asyncio.gather(*(delete(gateway, turn) for turn in turns[::2] * 3))
    assert await gateway.retrieve(turns[1]) == turns[1]
    await delete(gateway, turns[1])
    assert not raw_store.copies(store_url, rules)


async def test_a_turn_whose_parent_is_deleted_meanwhile_keeps_the_text_that_they_shared(replica, engine):
    gateway, rules, gate = await replica(), noise(0, 2000), threading.Event()
    parent = await gateway.create(input="a", instructions=rules)
    engine.will(Answer([gate, "ok"]))
    running = asyncio.create_task(gateway.create(input="b", instructions=rules, **after(parent)))
    await until(lambda: len(engine.requests) == 2)
    await delete(gateway, parent)
    gate.set()
    child = await running
    assert await gateway.retrieve(child) == child
    await gateway.create(input="c", **after(child))
    assert engine.said == [("user", "b"), ("assistant", "ok"), ("user", "c")]


async def test_no_late_write_replaces_a_tombstone(replica, store_url):
    gateway, writes = await replica(), []

    def wrap(_, apply):
        return lambda *write: (writes.append(write), apply(*write))[1]

    intercept(gateway, wrap, "apply")
    responses = [
        await gateway.stream_to_end(input="erased", instructions="erased " * 99, background=kind)
        for kind in (False, True)
    ]
    earlier = writes.copy()
    for response in responses:
        await delete(gateway, response)
    for write in earlier:
        await gateway.store.backend.apply(*write)
    assert not raw_store.copies(store_url, "erased")


async def test_every_write_can_be_made_twice(replica, store_url):
    """A Redis client sends a write again when the reply to it was lost."""
    gateway, rules, seen = await replica(), noise(0, 2000), []

    def wrap(_, apply):
        async def twice(tree, changes):
            if (shape := [(type(change), change.key) for change in changes]) not in seen:
                seen.append(shape)
                await apply(tree, changes)
            return await apply(tree, changes)

        return twice

    intercept(gateway, wrap, "apply")
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("a")]})
    path = f"/v1/conversations/{conversation['id']}"
    (added,) = (await gateway.ok("POST", f"{path}/items", json={"items": [user("b")]}))["data"]
    asked = {"input": "c", "instructions": rules, "conversation": conversation["id"]}
    turns = [await gateway.stream_to_end(**asked, background=kind) for kind in (False, True)]
    await gateway.ok("DELETE", f"{path}/items/{added['id']}")
    listed = (await gateway.ok("GET", f"{path}/items?order=asc"))["data"]
    assert [item["content"][0]["text"] for item in listed] == ["a", "c", "ok", "c", "ok"]
    assert [await delete(gateway, turn) for turn in turns] == [200, 200]
    await gateway.ok("DELETE", path)
    assert raw_store.size(store_url) == 0


@pytest.mark.parametrize("position", [0, 1, 2])
async def test_a_lost_ancestor_is_an_error_and_never_a_shorter_history(replica, store_url, position):
    turns = await chain(await replica(), "a", "b", "c")
    raw_store.lose(store_url, f"r{raw_store.turn_of(turns[position])}")
    cold = await replica()
    assert (await cold.refused(input="d", **after(turns[2])))["code"] == "previous_response_not_found"
    assert (await cold.get(f"/v1/responses/{turns[2]['id']}/input_items")).status_code == 404


async def test_a_conversation_that_lost_items_says_so_and_can_still_be_deleted(replica, store_url):
    gateway = await replica()
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("before the gap")]})
    turns = [await gateway.create(input=text, conversation=conversation["id"]) for text in "ab"]
    raw_store.lose(store_url, f"i{raw_store.turn_of(turns[0])}")
    error = await (await replica()).refused(404, input="c", conversation=conversation["id"])
    assert "lost" in error["message"]
    await gateway.ok("DELETE", f"/v1/conversations/{conversation['id']}")


async def test_a_turn_whose_parent_is_lost_meanwhile_fails(replica, engine, store_url):
    gateway = await replica()
    parent = await gateway.create(input="a")
    engine.will(lambda _: raw_store.lose(store_url, f"r{raw_store.turn_of(parent)}") or Answer(["ok"]))
    assert (await gateway.stream_to_end(input="b", **after(parent)))["error"]["code"] == "previous_response_not_found"
