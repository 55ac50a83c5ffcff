"""Reasoning survives clients that keep no state on the gateway."""

import base64

import pytest

from proxy.translation.channels import SUMMARY
from proxy.translation.events import EventBuffer
from proxy.translation.output import OutputBuilder
from proxy.wire.ids import new_locator
from tests.support.client import assistant, function_call, function_output, user
from tests.support.engine import Answer, thought

SECRET = "a private thought"


@pytest.fixture
async def sealed_reasoning(gateway, engine):
    """The `encrypted_content` of a reasoning item whose text is SECRET."""
    engine.will(Answer([thought(SECRET), "A"]))
    item = (await gateway.create(input="a", store=False))["output"][0]
    assert item["summary"][0]["text"] == SECRET and "content" not in item
    return item["encrypted_content"]


async def replayed(client, engine, blob):
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "gist"}], "encrypted_content": blob}
    await client.create(input=[user("long " * 1000), item, assistant("A"), user("b")], store=False)
    return engine.last["messages"][1]["reasoning_content"]


async def test_sealed_reasoning_opens_for_its_tenant_alone(gateway, engine, sealed_reasoning):
    assert SECRET.encode() not in base64.b64decode(sealed_reasoning.rpartition(".")[2])
    assert await replayed(gateway, engine, sealed_reasoning) == SECRET
    assert await replayed(gateway.with_key("another"), engine, sealed_reasoning) == "gist"


async def test_a_damaged_seal_falls_back_to_the_readable_text(gateway, engine, sealed_reasoning):
    head = sealed_reasoning.rpartition(".")[0]
    flipped = sealed_reasoning[:-9] + ("A" if sealed_reasoning[-9] != "A" else "B") + sealed_reasoning[-8:]
    for blob in (flipped, sealed_reasoning[:-8], f"{head}.", f"{head}.é", "rg1.0123456789abcdef.AAAA", "gAAAAforeign"):
        assert await replayed(gateway, engine, blob) == "gist"


async def test_sealed_reasoning_cannot_pass_for_a_compaction(gateway, sealed_reasoning):
    error = await gateway.refused(input=[{"type": "compaction", "encrypted_content": sealed_reasoning}, user("b")])
    assert error["code"] == "invalid_encrypted_content"


@pytest.mark.parametrize(("context", "old"), [(None, "old"), ("all_turns", "old"), ("current_turn", None)])
async def test_context_picks_what_is_replayed(gateway, engine, context, old):
    earlier = [user("a"), {"summary": [{"text": "old"}]}, assistant("A")]
    current = [user("b"), {"summary": [{"text": "new"}]}, function_call("1"), function_output("1")]
    await gateway.create(input=earlier + current, reasoning={"context": context})
    assert [message.get("reasoning") for message in engine.last["messages"][1::2]] == [old, "new"]


def test_an_item_stored_with_its_text_twice_replays_as_it_streamed():
    item = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": SECRET}]}
    item["content"] = [{"type": "reasoning_text", "text": SECRET}]
    events = EventBuffer()
    OutputBuilder(new_locator(), events, lambda *_: None, {}).replay(item)
    assert [event.type for event in events.pending if "delta" in event.type] == [SUMMARY.delta_event]
    assert events.pending[-1].item == item
