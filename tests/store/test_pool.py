"""What turns have in common is stored once for a tenant, and goes with the last of them."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

from proxy.store.backend import Delete, StoreError, Transaction
from proxy.store.cutting import replay_cuts
from tests.history.gateways import Conversation
from tests.store.holdings import is_clean, pooled_copies, rows, stored_bytes
from tests.support.api_calls import incompressible_text
from tests.support.client import KEY, OTHER_KEY, after, assistant, user
from tests.support.engine import Answer
from tests.support.processes import until
from tests.support.redis_deployments import ClusterGroup
from tests.support.store_spies import intercept_store

PICTURE = incompressible_text("picture", 40_000)


def picture(data=PICTURE, caption="Look."):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    return user([{"type": "input_text", "text": caption}, image])


async def delete(gateway, *responses):
    for response in responses:
        await gateway.ok("DELETE", f"/v1/responses/{response['id']}")


async def texts_of(gateway, response):
    page = await gateway.ok("GET", f"/v1/responses/{response['id']}/input_items?order=asc&limit=100")
    return [part.get("text") or part["image_url"] for item in page["data"] for part in item["content"]]


def texts_in(items):
    contents = [[{"text": item["content"]}] if isinstance(item["content"], str) else item["content"] for item in items]
    return [part.get("text") or part["image_url"] for content in contents for part in content]


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_is_cut_alike_from_its_start_and_from_any_earlier_cut(seed):
    chance = random.Random(seed)
    items = [
        picture(incompressible_text(step, 3000)) if chance.random() < 0.1 else user("é}, {" * chance.randrange(400))
        for step in range(60)
    ]
    sent = json.dumps(items, indent=chance.choice([None, 2])).encode()
    cuts = list(replay_cuts(sent))
    assert len(cuts) > 5 and all(0 < end - start < 24_000 for start, end in pairwise([0, *cuts, len(sent)]))
    for index, cut in enumerate(cuts, 1):
        if not sent.startswith(b"data:", cut):  # A replay never ends just before a picture.
            assert list(replay_cuts(sent, cut)) == cuts[index:]


REPLAYS = {
    "whole": lambda items, step: items,
    "window": lambda items, step: items[-40:],
    "new opening": lambda items, step: [user(f"It is {step} o'clock."), *items],
    "references": lambda items, step: [{"id": item["id"]} if "id" in item else item for item in items],
}


@pytest.mark.parametrize("way", REPLAYS)
@pytest.mark.parametrize("store_kind", ["sqlite"])
async def test_a_replay_costs_at_most_three_times_its_chain_on_any_replica(start_asgi_gateway, way):
    replicas, items, link = [await start_asgi_gateway() for _ in range(3)], [], {}
    asked = [user(incompressible_text(step, 2500)) for step in range(60)]
    for item in asked:
        link = after(await replicas[0].create(input=[item], **link))
    chain = await stored_bytes(replicas[0])
    for step, item in enumerate(asked):
        items.append(item)
        items += (await replicas[step % 3].create(input=REPLAYS[way](items, step)))["output"]
    assert await stored_bytes(replicas[0]) - chain < 3 * chain


async def test_a_picture_is_kept_once_for_a_tenant_wherever_it_is_sent(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway()
    first = await gateway.create(input=[picture(caption="One.")])
    chained = await gateway.create(input=[picture(caption="Two.")], **after(first))
    talk = await Conversation.start(gateway, picture(caption="Three."), user("Kept."))
    joined = await gateway.stream_to_end(input=[picture(caption="Four.")], conversation=talk.id, background=True)
    assert await pooled_copies(gateway, PICTURE) == 1 and await stored_bytes(gateway) < len(PICTURE)

    cold = await start_asgi_gateway()
    await cold.create(input="More.", store=False, **after(chained))
    assert str(engine.last).count(PICTURE) == 2
    await delete(cold, first, chained, joined)
    await talk.remove((await talk.items())[0])
    assert str(await talk.items()).count(PICTURE) == await pooled_copies(gateway, PICTURE) == 1
    await talk.remove((await talk.items())[1])
    assert not await rows(gateway, "pool")
    await gateway.ok("DELETE", talk.path)
    assert not await stored_bytes(gateway)


async def test_tenants_share_nothing_even_within_one_team(start_asgi_gateway):
    tenant = {"team": {"keys": [KEY], "sign_on_proxy": True}, "others": {"keys": [OTHER_KEY]}}
    gateway = await start_asgi_gateway(api_key=[], tenant=tenant, tenant_header="x-user")
    for headers in ({"x-user": "ada"}, {"x-user": "bo"}, {"authorization": f"Bearer {OTHER_KEY}"}):
        gateway.headers.update(headers)
        await gateway.create(input="a", instructions=PICTURE)
    assert await pooled_copies(gateway, PICTURE) == 3


async def test_another_tenants_deletion_takes_nothing(start_asgi_gateway):
    gateway = await start_asgi_gateway()
    response = await gateway.create(input=[picture()], instructions=PICTURE[1:])
    before, others = await stored_bytes(gateway), {"authorization": f"Bearer {OTHER_KEY}"}
    for _ in range(2):
        assert (await gateway.delete(f"/v1/responses/{response['id']}", headers=others)).status_code == 404
    assert (await gateway.retrieve(response), await stored_bytes(gateway)) == (response, before)
    assert await texts_of(gateway, response) == texts_in([picture()])


async def test_a_replica_sends_again_what_another_has_erased(start_asgi_gateway):
    one, two = await start_asgi_gateway(), await start_asgi_gateway()
    asked = {"input": [user(incompressible_text(0, 9000))], "instructions": PICTURE}
    await delete(two, await one.create(**asked))
    assert not await rows(one, "pool")
    asked["input"] += [assistant("ok"), user("b")]
    again = await one.create(**asked)
    assert (await two.retrieve(again), await texts_of(two, again)) == (again, texts_in(asked["input"]))


async def test_expiry_erases_what_only_the_expired_used(start_asgi_gateway):
    brief, lasting = await start_asgi_gateway(retention=1), await start_asgi_gateway()
    shared, own = user(incompressible_text(0, 9000)), incompressible_text(1, 9000)
    await brief.create(input=[shared, user(own)], instructions=own)
    renewed = await brief.create(input="a", instructions=PICTURE)
    child, kept = await lasting.create(input="b", **after(renewed)), await lasting.create(input=[shared])

    async def is_erased():
        return not await pooled_copies(lasting, own)

    await until(is_erased)
    assert (await lasting.retrieve(renewed), await texts_of(lasting, kept)) == (renewed, [shared["content"]])
    await delete(lasting, renewed, child, kept)
    assert await is_clean(lasting)


async def test_a_deletion_that_is_not_followed_up_is_finished_by_the_janitor(start_asgi_gateway, monkeypatch):
    monkeypatch.setattr("proxy.store.catalog.Reminder.of.__func__.__defaults__", (0.1,))
    gateway = await start_asgi_gateway()
    response, talk = await gateway.create(input=[picture()]), await Conversation.start(gateway, picture())

    async def away(*_):
        raise StoreError("down")

    gateway.store.catalog.remove = away
    await delete(gateway, response)
    await gateway.ok("DELETE", talk.path)
    await until(lambda: is_clean(gateway))


@pytest.mark.parametrize("kind", "tgn")
@pytest.mark.parametrize("store_kind", ["redis"])
async def test_a_replay_that_has_lost_a_blob_is_never_served_shorter(start_asgi_gateway, kind):
    gateway = await start_asgi_gateway()
    response = await gateway.create(input=[user(incompressible_text(step, 2500)) for step in range(40)])
    child = await gateway.create(input="b", store=False, **after(response))
    pool, key = next(place for place in await rows(gateway, "pool") if place[1][0] == kind)
    await gateway.store.backend.apply(pool, Transaction([Delete(key)]))
    cold = await start_asgi_gateway()
    assert child and (await cold.refused(input="b", **after(response)))["code"] == "previous_response_not_found"
    await delete(cold, response)


def after_the_first_walk(gateway, work):
    waiting = [work]

    def wrap(_, walk):
        async def then_work(*arguments, **options):
            found = await walk(*arguments, **options)
            if waiting:
                await waiting.pop()()
            return found

        return then_work

    intercept_store(gateway, wrap, "walk")


async def test_a_conversation_is_whole_though_its_row_is_cut_up_while_it_loads(start_asgi_gateway, engine):
    writer, reader = await start_asgi_gateway(), await start_asgi_gateway()
    talk, texts = await Conversation.start(writer, user("First.")), [incompressible_text(n, 1000) for n in range(80)]
    added = await talk.add(picture(), *map(user, texts))
    after_the_first_walk(reader, lambda: talk.remove(added[-1]))
    await reader.create(input="b", conversation=talk.id, store=False)
    assert all(text in str(engine.last) for text in ("First.", PICTURE, *texts[:-1]))


async def test_a_chain_loads_past_a_turn_that_is_deleted_between_its_row_and_its_blobs(start_asgi_gateway, engine):
    writer, reader = await start_asgi_gateway(), await start_asgi_gateway()
    first = await writer.create(input=[picture()])
    second = await writer.create(input="b", **after(first))
    after_the_first_walk(reader, lambda: delete(writer, first))
    await reader.create(input="c", **after(second))
    assert [text for _, text in engine.said] == ["b", "ok", "c"]


async def shuffle_and_delete(replicas, seed):
    """Replays, edits, chains and deletes at random. What is left must stay whole, and in the end nothing is left."""
    chance, alive = random.Random(seed), []
    stock = [user(incompressible_text(step, chance.choice([40, 900, 6000]))) for step in range(12)]
    stock += [picture(), picture(PICTURE[::-1])]

    async def step():
        gateway = chance.choice(replicas)
        if alive and chance.random() < 0.3:
            return await delete(gateway, alive.pop(chance.randrange(len(alive)))[0])
        items = [*(chance.choice(alive)[1][chance.choice([0, 0, 1]) :] if alive else ()), *chance.sample(stock, 3)]
        asked = {"input": items[-30:], "instructions": chance.choice([None, PICTURE, PICTURE[1:]])}
        alive.append((await gateway.stream_to_end(**asked, background=chance.random() < 0.2), asked["input"]))
        return None

    for _ in range(12):
        await asyncio.gather(*(step() for _ in range(4)))
    assert alive
    for response, items in alive:
        assert (await replicas[0].retrieve(response), await texts_of(replicas[0], response)) == (
            response,
            texts_in(items),
        )
    await asyncio.gather(*(delete(chance.choice(replicas), response) for response, _ in alive))
    await until(lambda: is_clean(replicas[0]))


@pytest.mark.parametrize("seed", range(2))
async def test_any_order_of_writes_and_deletions_leaves_the_rest_whole(start_asgi_gateway, seed):
    await shuffle_and_delete([await start_asgi_gateway() for _ in range(2)], seed)


async def test_the_same_holds_on_a_cluster(serve_gateway, engine, resume_event, tmp_path, certificate):
    with ClusterGroup(tmp_path, certificate) as group:
        replicas = [await serve_gateway(engine, store=group.url) for _ in range(2)]
        await shuffle_and_delete(replicas, 2)

        talk = await Conversation.start(replicas[0], user("a"))
        engine.reset()
        engine.will(Answer([resume_event, "late"]))
        running = asyncio.create_task(replicas[0].ask(input=[picture()], conversation=talk.id))
        await until(lambda: engine.requests)
        await replicas[1].ok("DELETE", talk.path)
        resume_event.set()
        assert (await running).status_code == 404
        await until(lambda: is_clean(replicas[0]))
        for gateway in replicas:
            await gateway.stop()
