"""Several tool loops on one conversation."""

import asyncio
from itertools import pairwise

import pytest

from tests.support.client import WEATHER, after, function_call, function_output, items_of
from tests.support.conversations import Conversation
from tests.support.engine import Answer, call
from tests.support.processes import until
from tests.support.shapes import portable_messages


def calls(*call_ids):
    return Answer([call("weather", "{}", name, index) for index, name in enumerate(call_ids)], "tool_calls")


def results(engine):
    messages = portable_messages(engine.last["messages"])
    return [(message["tool_call_id"], message["content"]) for message in messages if message["role"] == "tool"]


@pytest.fixture
async def shared(replica_a):
    return {"conversation": (await Conversation.start(replica_a)).id, "tools": [WEATHER]}


@pytest.mark.parametrize("ids", [("c1", "c2"), ("same", "same")])
async def test_two_loops_at_once_both_go_on(replica_a, replica_b, engine, shared, resume_event, ids):
    engine.will(*(Answer([resume_event, call("weather", "{}", name)], "tool_calls") for name in ids))
    asking = asyncio.gather(replica_a.create(input="a", **shared), replica_b.create(input="b", **shared))
    await until(lambda: len(engine.requests) == 2)
    resume_event.set()
    answered = []
    for response, text in zip(await asking, "xy", strict=True):
        answered.append((items_of(response, "function_call")[0]["call_id"], text))
        last = await replica_b.create(input=[function_output(*answered[-1])], **shared)
        assert (results(engine), engine.said[-1]) == (answered, ("tool", text))
    await replica_a.create(input="c", **after(last))
    assert results(engine) == answered


async def test_a_call_that_is_never_answered_is_left_out_and_each_prompt_extends_the_last(
    replica_a, replica_b, engine, shared
):
    engine.will(calls("same"), Answer(["ok"]), calls("same"))
    for asked in ("a", "b", "c", [function_output("same")], "d"):
        last = await replica_a.create(input=asked, **shared)
    assert [text for _, text in engine.said] == ["a\n\nb", "ok", "c", "", "sunny", "ok", "d"]
    prompts = [request["messages"] for request in engine.requests[1:]]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    view = await replica_b.ok("GET", f"/inspect/responses/{last['id']}/prompt")
    assert view["request"]["messages"] == prompts[-1]


@pytest.mark.parametrize("overtaken", [False, True])
async def test_a_turn_answers_all_of_one_turns_calls_or_none(replica_a, engine, shared, overtaken):
    engine.will(calls("c1", "c2"))
    first = await replica_a.create(input="a", **shared)
    if overtaken:
        await replica_a.create(input="b", **shared)
    assert "c2" in (await replica_a.refused(input=[function_output("c1")], **shared))["message"]
    assert "own" in (await replica_a.refused(input=[function_call("own")], **shared))["message"]
    assert "c1" in (await replica_a.refused(input="chained", **after(first)))["message"]
    await replica_a.create(input=[function_output("c1"), function_output("c2")], **shared)
    assert [role for role, _ in engine.said[-3:]] == ["assistant", "tool", "tool"]


async def test_a_call_outlasts_another_turns_compaction(replica_a, replica_b, engine, shared):
    engine.will(calls("c1"))
    for asked in ("a", [{"type": "compaction_trigger"}], "b", [{"type": "compaction_trigger"}]):
        await replica_a.create(input=asked, **shared)
    await replica_b.create(input=[function_output("c1")], **shared)
    assert results(engine) == [("c1", "sunny")]
