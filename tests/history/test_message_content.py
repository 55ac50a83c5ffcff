"""A message that lacks its content is refused, unless it is an echo or was stored."""

import pytest

from proxy.history import input as input_module
from tests.support.client import after, user


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user"},
        {"role": "user", "text": "hi"},
        user(None),
        {"role": "system"},
        {"role": "assistant", "text": "A"},
    ],
)
async def test_a_message_with_no_content_is_refused(gateway, message):
    reference = {"type": "item_reference", "id": (await gateway.create(input="a"))["output"][0]["id"]}
    for before in (user("a"), reference):
        error = await gateway.refused(input=[before, message])
        assert (error["code"], error["param"]) == ("missing_required_parameter", "input[1].content")
    reply = await gateway.post("/v1/conversations", json={"items": [message]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "items[0].content")


@pytest.mark.parametrize("fields", [{"content": None}, {"content": ""}, {"content": []}, {"id": "msg_1"}])
async def test_an_empty_answer_can_be_echoed(gateway, engine, fields):
    await gateway.create(input=[user("a"), {"role": "assistant", **fields}, user("b")])
    assert engine.said == [("user", "a\n\nb")]


async def test_one_that_was_stored_still_opens(start_asgi_gateway, engine, monkeypatch):
    writer, reader = await start_asgi_gateway(), await start_asgi_gateway()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(input_module, "lacks_content", lambda _: False)
        first = await writer.create(input=[{"role": "user"}, user("a")])
    await reader.create(input="b", **after(first))
    assert engine.said == [("user", "a"), ("assistant", "ok"), ("user", "b")]
    listed = await reader.ok("GET", f"/v1/responses/{first['id']}/input_items?order=asc")
    await reader.create(input=[{"type": "item_reference", "id": listed["data"][0]["id"]}, user("c")])
    assert engine.said == [("user", "c")]
