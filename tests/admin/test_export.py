"""GET /admin/data."""

import json
import random
from collections import Counter

import httpx
import pytest

from proxy.store.backend import StoreError
from tests.admin.operator import on_one_store
from tests.admin.test_erasure import ADA, PICTURE, leave_traces
from tests.support import raw_store
from tests.support.client import user
from tests.support.conversations import Conversation
from tests.support.processes import until
from tests.support.streams import stream_path


def of_kind(records, kind):
    return [record for record in records if record["object"] == kind]


async def test_it_has_all_that_is_hers_and_nothing_of_others(gateway, engine):
    shared = await leave_traces(gateway, engine)
    records = await gateway.admin.export(user=ADA)
    assert {(record["tenant"], record["user"]) for record in records} == {("team", ADA)}
    assert "Bo's words" not in str(records) and '"bo"' not in json.dumps(records)
    _, background, replay, first = responses = of_kind(records, "response")
    assert [each["response"] for each in responses] == [await gateway.retrieve(each) for each in responses]
    assert (first["input"][0]["content"], replay["input"][1]["content"]) == ("SECRET one", [PICTURE])
    events = [record["event"] for record in of_kind(records, "response.event")]
    assert events == await gateway.all_events(stream_path(background))
    _, own = of_kind(records, "conversation")
    assert own["conversation"]["metadata"] == {"topic": "SECRET"}
    items = [(record["conversation_id"], record["item"]["id"]) for record in of_kind(records, "conversation.item")]
    own_items = await Conversation(gateway, own).items()
    expected = [(shared.id, item["id"]) for item in (await shared.items())[:3]]
    assert items == expected + [(own["id"], item["id"]) for item in own_items]
    assert [record["turns"] for record in of_kind(records, "usage")] == [5]


async def test_a_tenants_has_every_user(gateway, engine):
    await leave_traces(gateway, engine)
    records = await gateway.admin.export()
    assert Counter(record["user"] for record in of_kind(records, "response")) == {ADA: 4, "bo": 1}
    assert Counter(record["user"] for record in of_kind(records, "conversation.item")) == {ADA: 5, "bo": 2, None: 1}


@on_one_store
async def test_a_record_is_one_line_however_it_was_sent(gateway):
    text = "a\u2028b\x85c\nd"
    body = {"model": "m", "input": [user(text)], "user": text, "tools": [{"type": "function", "name": "f"}]}
    await gateway.ok("POST", "/v1/responses", content=json.dumps(body, indent="\t", ensure_ascii=False))
    response, _ = await gateway.admin.export(user=text)
    assert response["input"][0]["content"] == text


async def test_items_behind_a_lost_row_are_exported_and_erased(gateway, store_url):
    talk = await Conversation.start(gateway)
    turns = [await gateway.create(input=text, user=ADA, conversation=talk.id) for text in "abc"]
    raw_store.lose(store_url, f"i{raw_store.turn_of(turns[1])}")
    items = of_kind(await gateway.admin.export(user=ADA), "conversation.item")
    assert sorted(record["item"]["content"][0]["text"] for record in items) == ["a", "c", "ok", "ok"]
    assert (await gateway.admin.erase(user=ADA))["conversation_items"] == 4


@on_one_store
async def test_it_holds_far_less_than_it_sends(gateway):
    chance, limit, most = random.Random(0), gateway.inside.memory.limit, 0
    for _ in range(50):
        await gateway.create(input=chance.randbytes(400_000).hex(), user=ADA)
    async with gateway.admin.stream("GET", "/admin/data?tenant=team") as reply:
        async for _ in reply.aiter_bytes():
            most = max(most, limit.used)
    assert 0 < most < reply.num_bytes_downloaded / 3
    await until(lambda: not limit.used)


@on_one_store
@pytest.mark.parametrize("size", [10, 100_000])
async def test_a_failure_never_looks_like_the_end(gateway, size):
    for _ in range(2):
        await gateway.create(input="a" * size)
    open_turn, received = gateway.store.turns.open, b""

    async def fail(*_):
        raise StoreError("down")

    async def only_once(*arguments):
        gateway.store.turns.open = fail
        return await open_turn(*arguments)

    gateway.store.turns.open = only_once
    with pytest.raises((httpx.HTTPStatusError, httpx.RemoteProtocolError)):
        async with gateway.admin.stream("GET", "/admin/data?tenant=team") as reply:
            async for data in reply.aiter_bytes():
                received += data
            reply.raise_for_status()
    assert json.loads(received.splitlines()[-1])["error"]["code"] == "store_unavailable"
