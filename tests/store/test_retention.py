"""How long things live. The clock is Redis's own too, so these tests wait for real."""

import asyncio

import pytest

from proxy.store import records
from proxy.store.backend import now_ms
from tests.support import raw_store
from tests.support.client import after, user
from tests.support.processes import until


async def expired(gateway, path):
    async def is_gone():
        return (await gateway.get(path)).status_code == 404

    await until(is_gone)


@pytest.mark.parametrize("retention", [1, 2.5, 3600, 30 * 86400])
def test_expiry_rounds_up_to_a_tenth_of_the_retention(retention):
    before, expires, later = now_ms(), records.expiry(retention), now_ms()
    assert before + retention * 1000 <= expires <= later + retention * 1100
    assert expires % (retention * 100) == 0


async def test_a_descendant_renews_its_ancestors_and_their_text_but_reading_renews_nothing(start_asgi_gateway, engine):
    brief, lasting = await start_asgi_gateway(retention=4), await start_asgi_gateway(retention=3600)
    root = await brief.create(input="a", instructions="Rule. " * 200)
    middle, fork = [await brief.create(input=text, **after(root)) for text in "bx"]
    leaf = await lasting.create(input="c", **after(middle))
    await lasting.create(input="y", store=False, **after(fork))
    await expired(lasting, f"/v1/responses/{fork['id']}")
    assert (await lasting.refused(input="y", **after(fork)))["code"] == "previous_response_not_found"
    assert await brief.retrieve(root) == root
    await brief.create(input="d", **after(leaf))
    assert [text for _, text in engine.said[::2]] == list("abcd")


async def test_a_deletion_holds_for_as_long_as_a_descendant_lives(start_asgi_gateway, engine):
    idle, busy = await start_asgi_gateway(retention=4), await start_asgi_gateway(retention=4)
    root = await idle.create(input="erased")
    child = await idle.create(input="b", **after(root))
    await idle.create(input="cached", **after(child))
    await busy.ok("DELETE", f"/v1/responses/{root['id']}")
    for _ in range(20):
        await busy.create(input="renews", **after(child))
        await asyncio.sleep(0.25)
    await idle.create(input="c", **after(child))
    assert engine.said == [("user", "b"), ("assistant", "ok"), ("user", "c")]


async def test_a_conversation_outlives_its_responses_unless_it_has_a_retention_of_its_own(start_asgi_gateway, engine):
    gateway, forgetful = await start_asgi_gateway(retention=1), await start_asgi_gateway(conversation_retention=2)
    kept, idle = [
        await each.ok("POST", "/v1/conversations", json={"items": [user("a")]}) for each in (gateway, forgetful)
    ]
    response = await gateway.create(input="b", conversation=kept["id"])
    await expired(gateway, f"/v1/responses/{response['id']}")
    await expired(gateway, f"/v1/conversations/{idle['id']}")
    await gateway.create(input=[{"id": response["output"][0]["id"]}, user("c")], conversation=kept["id"])
    assert engine.said == [("user", "a\n\nb"), ("assistant", "ok\n\nok"), ("user", "c")]


async def test_in_the_end_nothing_is_left(start_asgi_gateway, store_url, engine):
    gateway = await start_asgi_gateway(retention=4)
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("a")]})
    first = await gateway.stream_to_end(
        input="a", instructions="Rule. " * 200, conversation=conversation["id"], background=True
    )
    second = await gateway.create(input="b", instructions="Rule. " * 200, **after(first))
    await gateway.create(input="c", **after(second))
    for background in (False, True):
        await gateway.stream_to_end(input="A replay. " * 1000, background=background)
    await gateway.ok("DELETE", f"/v1/responses/{second['id']}")
    await gateway.ok("DELETE", f"/v1/conversations/{conversation['id']}")
    await gateway.delete(f"/v1/responses/resp_{'0' * 48}")
    await until(lambda: not raw_store.contents(store_url))
    assert await gateway.store.backend.count_leases() == {}
