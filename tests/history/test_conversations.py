"""The eight routes, and turns on a conversation."""

import asyncio

import pytest

from tests.support.api_calls import cancel_response
from tests.support.client import OTHER_KEY, WEATHER, after, assistant, function_call, function_output, user
from tests.support.conversations import Conversation
from tests.support.engine import PADDING, RESET, Answer, call, script_paused_answer, thought
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import portable_messages
from tests.support.streams import read_until, wait_until_logged


async def test_the_sdk_drives_all_eight_routes_across_replicas(replica_a, replica_b):
    async with replica_a.sdk() as here, replica_b.sdk() as there:
        made = await here.conversations.create(items=[user("a")], metadata={"old": "1"})
        assert await there.conversations.retrieve(made.id) == made
        updated = await there.conversations.update(made.id, metadata={"new": "2"})
        assert (updated.metadata, updated.created_at) == ({"new": "2"}, made.created_at)
        added = (await here.conversations.items.create(made.id, items=[assistant("b"), user("c")])).data
        assert await there.conversations.items.retrieve(added[0].id, conversation_id=made.id) == added[0]
        assert await here.conversations.items.delete(added[0].id, conversation_id=made.id) == updated
        listed = [item async for item in there.conversations.items.list(made.id, limit=1)]
        assert ([item.content[0].text for item in listed], listed[0]) == (["c", "a"], added[1])
        deleted = await here.conversations.delete(made.id)
    assert deleted.to_dict() == {"id": made.id, "object": "conversation.deleted", "deleted": True}


@pytest.mark.parametrize("why", ["another tenant's", "deleted", "malformed"])
async def test_a_conversation_that_is_not_the_callers_is_unknown_on_every_route(replica_a, replica_b, why):
    talk = await Conversation.start(replica_a, user("a"))
    (item,) = await talk.items()
    await replica_b.create(input="b", conversation=talk.id)
    if why == "deleted":
        await replica_a.ok("DELETE", talk.path)
    name = talk.id + "x" * (why == "malformed")
    routes = {"": "GET POST DELETE", "/items": "GET POST", f"/items/{item['id']}": "GET DELETE"}
    async with replica_b.with_key(OTHER_KEY if why == "another tenant's" else replica_b.key) as caller:
        for path, method in ((path, method) for path, methods in routes.items() for method in methods.split()):
            reply = await caller.request(method, f"/v1/conversations/{name}{path}", json={"items": [], "metadata": {}})
            assert reply.status_code == 404, (method, path)
        assert (await caller.refused(404, input="c", conversation=name))["param"] == "conversation"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"items": "text"}, "items"),
        ({"items": [user("a"), None]}, "items[1]"),
        ({"items": [{"type": "hologram"}]}, "items[0].type"),
        ({"items": [{"type": "item_reference", "id": "msg_1"}]}, "items[0].id"),
        ({"metadata": {"k": 1}}, "metadata.k"),
        ({"metadata": {str(number): "v" for number in range(17)}}, "metadata"),
    ],
)
async def test_bad_input_names_its_field(replica_a, body, param):
    reply = await replica_a.post("/v1/conversations", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


async def test_it_excludes_a_previous_response(replica_a):
    talk, earlier = await Conversation.start(replica_a), await replica_a.create(input="a")
    error = await replica_a.refused(input="b", conversation=talk.id, **after(earlier))
    assert error["code"] == "mutually_exclusive_parameters"


async def test_turns_gather_with_only_the_current_instructions_and_match_a_replay_of_the_items(
    replica_a, replica_b, engine
):
    talk = await Conversation.start(replica_a, {"role": "developer", "content": "Stays."})
    engine.will(Answer([thought("Look."), call("weather")], "tool_calls"))
    first = await replica_a.stream_to_end(input="a", instructions="Old.", tools=[WEATHER], conversation=talk.id)
    assert first["conversation"] == {"id": talk.id}
    await wait_until_finished(
        replica_a, await replica_b.create(input=[function_output("call_1")], conversation=talk.id, background=True)
    )
    items = await talk.items()
    assert [item["id"] for item in items[2:4]] == [item["id"] for item in first["output"]]
    await replica_a.create(input="b", instructions="New.", conversation={"id": talk.id})
    assert [text for _, text in engine.said] == ["New.\n\nStays.", "a", "", "sunny", "ok", "b"]
    await replica_b.create(input=[*items, user("b")], instructions="New.", store=False)
    assert engine.requests[-1]["messages"] == engine.requests[-2]["messages"]


async def test_writers_at_once_never_interleave_or_lose_items(replica_a, replica_b, engine):
    engine.default = lambda request: Answer([0.02, "re " + request["messages"][-1]["content"]])
    talk = await Conversation.start(replica_a)

    async def write(number):
        client, asked = (replica_a, replica_b)[number % 2], {"input": str(number), "conversation": talk.id}
        if number % 5 == 0:
            await talk.add(user(str(number)), assistant(f"re {number}"))
            await client.ok("POST", talk.path, json={"metadata": {"last": str(number)}})
        elif number % 5 == 1:
            await client.stream_to_end(**asked, background=True)
        else:
            await client.create(**asked)

    await asyncio.gather(*map(write, range(60)))
    texts = await talk.texts()
    assert sorted(map(int, texts[::2])) == list(range(60))
    assert texts[1::2] == [f"re {text}" for text in texts[::2]]
    await replica_b.create(input="end", conversation=talk.id)
    assert [text for _, text in engine.said] == [*texts, "end"]


@pytest.mark.parametrize("background", [False, True])
async def test_a_turn_joins_as_a_whole_before_its_terminal_event(replica_a, replica_b, engine, background):
    talk, resume = await Conversation.start(replica_b), script_paused_answer(engine, "half ")
    stream = replica_a.events(input="a", conversation=talk.id, background=background)
    await read_until(stream, "output_text.delta")
    assert await talk.items() == []
    resume.set()
    await read_until(stream, "completed")
    assert await talk.texts() == ["a", "half done"]
    await stream.aclose()
    await stream.aclose()


async def test_a_compaction_never_displaces_a_turn_that_it_did_not_see(replica_a, replica_b, engine):
    talk = await Conversation.start(replica_a, user("long " * 1000), assistant("b"))
    engine.will(Answer(["The summary."]))
    resume, rule = script_paused_answer(engine), {"type": "compaction", "compact_threshold": 100}
    compacting = asyncio.create_task(replica_a.create(input="c", conversation=talk.id, context_management=[rule]))
    await until(lambda: len(engine.requests) == 2)
    await replica_b.create(input="meanwhile", conversation=talk.id)
    resume.set()
    await compacting
    await replica_b.create(input="d", conversation=talk.id)
    assert [text for _, text in engine.said[-5:]] == ["meanwhile", "ok", "c", "done", "d"]


async def test_a_failed_cancelled_or_unstored_turn_adds_nothing(replica_a, engine):
    talk = await Conversation.start(replica_a, user("a"))
    engine.will(Answer(["half", PADDING, RESET]))
    assert (await replica_a.stream_to_end(input="b", conversation=talk.id))["status"] == "failed"
    script_paused_answer(engine, "half")
    await wait_until_logged(
        replica_a, response := await replica_a.create(input="c", conversation=talk.id, background=True)
    )
    await cancel_response(replica_a, response)
    await replica_a.create(input="d", conversation=talk.id, store=False)
    assert (engine.said, await talk.texts()) == ([("user", "a\n\nd")], ["a"])


@pytest.mark.parametrize("background", [False, True])
async def test_a_turn_does_not_bring_back_a_conversation_that_was_deleted_under_it(
    replica_a, replica_b, engine, background
):
    talk, resume = await Conversation.start(replica_b, user("a")), script_paused_answer(engine, "half")
    turn = asyncio.create_task(replica_a.stream_to_end(input="b", conversation=talk.id, background=background))
    await until(lambda: engine.requests)
    await replica_b.ok("DELETE", talk.path)
    resume.set()
    assert (await turn)["status"] == "failed"
    assert (await replica_a.get(talk.path)).status_code == 404


@pytest.mark.parametrize("position", range(5))
async def test_any_item_can_be_deleted_and_every_replica_goes_on_without_it(replica_a, replica_b, engine, position):
    made = function_call("c1", arguments='{"word":1}')
    talk = await Conversation.start(replica_a, user('"word":0'), made, function_output("c1", '"word":2'))
    engine.will(Answer(['"word":4']))
    await replica_b.create(input='"word":3', conversation=talk.id)
    await replica_b.create(input="cached", conversation=talk.id, store=False)
    items = await talk.items()
    await talk.remove(items.pop(position))
    assert await Conversation(replica_b, talk.fields).items() == items
    await replica_b.create(input="next", conversation=talk.id)
    sent = str(portable_messages(engine.last["messages"]))
    gone = {1, 2} if position in (1, 2) else {position}
    assert {number for number in range(5) if f'"word":{number}' not in sent} == gone


async def test_deletions_at_once_in_one_write_all_hold(replica_a, replica_b):
    talk = await Conversation.start(replica_a, *(user(str(number)) for number in range(12)))
    views = (talk, Conversation(replica_b, talk.fields))
    await asyncio.gather(*(views[index % 2].remove(item) for index, item in enumerate((await talk.items())[1:])))
    assert await talk.texts() == ["0"]


async def test_items_sent_with_the_same_id_are_listed_under_ids_of_their_own(replica_a):
    talk = await Conversation.start(replica_a, *(assistant(text) | {"id": "same"} for text in "abc"))
    items = await talk.items()
    assert len({item["id"] for item in items}) == 3
    await talk.remove(items[1])
    assert await talk.items() == items[::2]


async def test_its_responses_outlive_it_without_its_items(replica_a, replica_b, engine):
    talk = await Conversation.start(replica_a, user("private"))
    response = await replica_a.create(input="a", conversation=talk.id)
    await replica_b.create(input="b", **after(response))
    assert engine.said[0] == ("user", "private\n\na")
    assert await talk.texts() == ["private", "a", "ok"]
    await replica_a.ok("DELETE", talk.path)
    await replica_b.create(input="b", **after(response))
    assert engine.said == [("user", "a"), ("assistant", "ok"), ("user", "b")]
