"""DELETE /admin/data."""

import asyncio
import logging
import random

import pytest

from proxy.admin.subject import sign_on_digest
from proxy.bounds.memory import current_reservation
from proxy.store.backend import Delete, StoreError, Transaction
from tests.admin.operator import TEAMS, ids_of, on_one_store, signed_on, traces
from tests.support import raw_store
from tests.support.client import OTHER_KEY, after, items_of, user
from tests.support.conversations import Conversation
from tests.support.engine import Answer, script_paused_answer
from tests.support.mcp_server import approval_of, mcp_calls
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.store_spies import intercept_store

ADA = "ada.lovelace"
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64," + "SECRETPICTURE000" * 400}


async def leave_traces(gateway, engine):
    """Stores one of each kind of record of Ada's. Returns a conversation that she shares with Bo."""
    engine.will(Answer(["SECRET answer"]))
    first = await gateway.create(input="SECRET one", instructions="SECRET rule. " * 100, user=ADA)
    await gateway.create(input=[user("SECRET replay. " * 500), user([PICTURE])], safety_identifier=ADA)
    await wait_until_finished(gateway, await gateway.create(input="SECRET", background=True, user=ADA, **after(first)))
    own = await Conversation.start(gateway, user("SECRET opening"), metadata={"topic": "SECRET"})
    await gateway.create(input="SECRET own", user=ADA, conversation=own.id)
    shared = await Conversation.start(gateway)
    hers = await gateway.create(input=[user("SECRET shared"), user([PICTURE])], user=ADA, conversation=shared.id)
    await gateway.create(input="Bo's words", user="bo", conversation=shared.id)
    await gateway.ok("DELETE", f"/v1/responses/{hers['id']}")
    return shared


async def test_no_byte_of_her_text_or_name_is_left_and_the_rest_stays(gateway, engine, store_url, caplog):
    shared = await leave_traces(gateway, engine)
    namesake = await gateway.with_key(OTHER_KEY).create(input="a", user="bo")
    assert traces(store_url, "SECRET", ADA) == ["SECRET", ADA]
    with caplog.at_level(logging.INFO, "responses_gateway"):
        erased = await gateway.admin.erase(user=ADA)
    counts = {"conversations": 1, "conversation_items": 6, "shared_conversations": 1, "usage_rows": 1}
    assert erased == {"responses": 4, "event_logs": 1} | counts
    assert "erased" in caplog.text and "responses=4" in caplog.text and ADA not in caplog.text
    assert traces(store_url, "SECRET", ADA) == []
    assert await shared.texts() == ["Bo's words", "ok"]
    await gateway.create(input="More", user="bo", conversation=shared.id)
    assert [text for _, text in engine.said] == ["Bo's words", "ok", "More"]
    usage = await gateway.admin.rows("usage", tenant="team")
    assert {row["user"]: row["turns"] for row in usage} == {None: 5, "bo": 2}
    assert await gateway.admin.erase(user=ADA) == {} and await gateway.admin.export(user=ADA) == []
    assert (await gateway.admin.erase(user="bo"))["conversations"] == 1
    assert await gateway.admin.ids() == ids_of(namesake) and await gateway.admin.ids("conversations") == []


async def test_a_whole_tenant_goes_and_others_stay(gateway, engine, store_url):
    await leave_traces(gateway, engine)
    await Conversation.start(gateway, user("SECRET of nobody"))
    theirs = await gateway.with_key(OTHER_KEY).create(input="a")
    erased = await gateway.admin.erase()
    assert (erased["responses"], erased["conversations"], erased["conversation_items"]) == (5, 3, 9)
    assert traces(store_url, "SECRET", ADA, "Bo's words") == []
    assert await gateway.admin.ids() == ids_of(theirs) and await gateway.store.catalog.bytes_of("team") == 0


async def test_an_anonymous_turn_keeps_a_conversation_even_when_its_response_has_gone(gateway):
    talk = await Conversation.start(gateway, user("Opening"))
    anonymous = await gateway.create(input="Anonymous", conversation=talk.id)
    await gateway.ok("DELETE", f"/v1/responses/{anonymous['id']}")
    await gateway.create(input=[user(f"{number} " * 700) for number in range(70)], user=ADA, conversation=talk.id)
    await talk.remove((await talk.items())[10])  # It cuts her write into pieces.
    assert (await gateway.admin.erase(user=ADA))["conversation_items"] == 70
    assert await talk.texts() == ["Opening", "Anonymous", "ok"]


async def test_a_sign_on_user_goes_with_what_she_made_without_a_turn(gateway, store_url):
    ada, bo = signed_on(gateway, ADA), signed_on(gateway, "bo")
    await (await Conversation.start(ada, user("SECRET"))).add(user("SECRET too"))
    his = await bo.create(input="a", user="other")
    assert await gateway.admin.erase("portal", user=ADA) == {"conversations": 1, "conversation_items": 2}
    assert traces(store_url, "SECRET", ADA) == [] and await bo.retrieve(his)


async def test_her_running_background_turn_stops(gateway, engine, store_url):
    resume = script_paused_answer(engine, "SECRET half")
    await gateway.create(input="SECRET", background=True, user=ADA)
    await until(lambda: engine.requests)
    assert (await gateway.admin.erase(user=ADA))["responses"] == 1
    await gateway.inside.in_flight.wait_until_empty(30)
    resume.set()
    assert {row["user"] for row in await gateway.admin.rows("usage")} <= {None}
    assert traces(store_url, "SECRET", ADA) == []


@pytest.mark.parametrize("is_shared", [False, True])
async def test_the_results_of_her_approvals_go(start, engine, mcp_server, store_url, is_shared):
    gateway = await start(mcp_allow=[mcp_server.allowed])
    talk = await Conversation.start(gateway)
    turn = {"tools": [mcp_server.tool(require_approval="always")], "user": ADA, "conversation": talk.id}
    engine.will(mcp_calls(("pay", {"to": "SECRET"})))
    asked = await gateway.create(input="a", **turn)
    done = await gateway.create(input=[approval_of(*items_of(asked, "mcp_approval_request"))], **turn)
    assert "SECRET" in items_of(done, "mcp_call")[0]["output"]
    if is_shared:
        await gateway.create(input="b", user="bo", conversation=talk.id)
    expiry = Transaction([Delete(f"r{raw_store.turn_of(response)}") for response in (asked, done)])
    await gateway.store.backend.apply(f"{sign_on_digest('team', '')}.{talk.id[5:21]}", expiry)
    assert (await gateway.get(f"/v1/responses/{done['id']}")).status_code == 404
    await gateway.admin.erase(user=ADA)
    assert traces(store_url, "SECRET", ADA) == []


@on_one_store
@pytest.mark.parametrize(
    "query",
    [
        "",
        "user=ada",
        "tenant=",
        "tenant=team&user=",
        "tenant=team&user",
        "tenant=team&usr=ada",
        "tenant=team&user=bo&user=ada",
        "tenant=others&tenant=team",
        "tenant=team&until=2020-01-01",
    ],
)
async def test_a_mistake_never_widens_it(gateway, query):
    response = await gateway.create(input="a", user="ada")
    for method in ("GET", "DELETE"):
        assert (await gateway.admin.request(method, f"/admin/data?{query}")).status_code == 400
    assert (await gateway.admin.request("DELETE", "/admin/data?tenant=team", json={"user": "bo"})).status_code == 400
    assert await gateway.retrieve(response)


@on_one_store
async def test_a_misspelt_team_is_not_found_but_a_removed_one_is_erased(gateway):
    await Conversation.start(gateway)
    gateway.reload(tenant={"others": TEAMS["others"]})
    assert (await gateway.admin.delete("/admin/data?tenant=taem")).json()["error"]["code"] == "tenant_not_found"
    assert [await gateway.admin.erase(), await gateway.admin.erase()] == [{"conversations": 1}, {}]


@pytest.mark.parametrize("seed", range(2))
async def test_one_that_the_store_cuts_off_is_finished_by_repeating_it(gateway, engine, store_url, seed):
    shared, chance, is_failing = await leave_traces(gateway, engine), random.Random(seed), True

    def wrap(_, apply):
        async def unreliable(*arguments):
            if is_failing and chance.random() < 0.25:
                raise StoreError("down")
            return await apply(*arguments)

        return unreliable

    intercept_store(gateway, wrap, "apply")
    while (reply := await gateway.admin.delete(f"/admin/data?tenant=team&user={ADA}")).status_code != 200:
        assert reply.json()["error"]["code"] == "store_unavailable"
    is_failing = False
    assert traces(store_url, "SECRET", ADA) == []
    assert await shared.texts() == ["Bo's words", "ok"]


@on_one_store
async def test_it_goes_on_when_its_client_leaves(gateway):
    await gateway.create(input="a", user=ADA)
    reached, resume, delete = asyncio.Event(), asyncio.Event(), gateway.store.turns.delete

    async def held_up(address):
        reached.set()
        await resume.wait()
        return await delete(address)

    gateway.store.turns.delete = held_up
    request = asyncio.create_task(gateway.admin.erase(user=ADA))
    await reached.wait()
    request.cancel()
    await asyncio.wait([request])
    assert await gateway.admin.ids()
    resume.set()

    async def is_gone():
        return not await gateway.admin.rows("usage", user=ADA)

    await until(is_gone)
    assert not await gateway.admin.ids()


@on_one_store
async def test_records_that_do_not_fit_in_memory_together_go_one_by_one(gateway):
    for _ in range(3):
        await gateway.create(input="a", user=ADA)
    delete, limit = gateway.store.turns.delete, gateway.inside.memory.limit

    async def large(address):
        await current_reservation().grow(size := limit.most_for_one * 2 // 3)
        try:
            return await delete(address)
        finally:
            current_reservation().shrink(size)

    gateway.store.turns.delete = large
    assert (await gateway.admin.erase(user=ADA))["responses"] == 3
