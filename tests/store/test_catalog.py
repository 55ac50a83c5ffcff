"""The catalog finds what is stored, at the cost of the page, and stays true to it."""

import random
from contextlib import aclosing

import pytest

from proxy import Settings
from proxy.settings import LiveSettings
from proxy.store.backend import NEVER, Transaction
from proxy.store.catalog import Catalog, Entry, Filter, Owner, adding
from tests.history.gateways import Conversation
from tests.store.holdings import is_clean
from tests.support.client import KEY, OTHER_KEY, user
from tests.support.engine import Answer
from tests.support.processes import until


async def found(catalog, wanted, after=None):
    return [entry async for page in catalog.find(wanted, after) for entry in page]


async def filled(backend, count):
    """A catalog of entries at random, and those entries, newest first. Only the oldest has `failed`."""
    chance, entries = random.Random(0), []
    for number in range(count):
        partition, key = f"tenant.{chance.randbytes(8).hex()}", f"r{chance.randbytes(16).hex()}"
        owner = Owner(chance.choice("ab"), chance.choice(["", "ada", "x" * 300, "x" * 301]))
        about = {"model": chance.choice("mn"), "status": "completed" if number else "failed"}
        entries.append(Entry.new(partition, key, owner, 0, NEVER, created=1000 + number, **about))
    await backend.apply("none", Transaction(first=list(map(adding, entries))))
    return Catalog(backend, LiveSettings(Settings())), entries[::-1]


async def test_any_filter_gives_what_a_search_of_every_entry_would(backend):
    (catalog, entries), chance = await filled(backend, 700), random.Random(1)
    choices = (["a", "b", "c"], ["ada", "x" * 300], ["m"], ["completed", "failed"], [1100, 0], [1600, 2**60])
    for _ in range(40):
        wanted = Filter("r", *(chance.choice(values) if chance.random() < 0.4 else None for values in choices))
        start = chance.choice([0, chance.randrange(700)])
        since, until_ = (wanted.since or 0) * 1e6, (wanted.until or 2**60) * 1e6
        expected = [entry for entry in entries[start:] if wanted.admits(entry) and since <= entry.created < until_]
        assert await found(catalog, wanted, entries[start - 1].position if start else None) == expected


async def test_a_page_reads_few_entries_however_many_there_are(backend):
    catalog, entries = await filled(backend, 3000)
    read, counts = backend.read, []
    backend.read = lambda keys: (counts.append(len(keys)), read(keys))[1]
    async with aclosing(catalog.find(Filter("r"))) as pages:
        assert (await anext(pages))[:20] == entries[:20]
    assert await found(catalog, Filter("r", team=entries[-1].team, status="failed")) == entries[-1:]
    assert sum(counts) <= 101


async def test_a_background_turns_status_follows_it(start_asgi_gateway, engine, resume_event):
    gateway = await start_asgi_gateway()
    engine.will(Answer([resume_event, "ok"]))
    response = await gateway.create(input="a", background=True, user="ada")
    await until(lambda: found(gateway.store.catalog, Filter("r", status="in_progress")))
    await gateway.ok("POST", f"/v1/responses/{response['id']}/cancel")
    resume_event.set()
    await until(lambda: found(gateway.store.catalog, Filter("r", user="ada", status="cancelled")))
    assert len(await found(gateway.store.catalog, Filter("r"))) == 1


async def test_a_conversation_is_found_by_whoever_took_part(start_asgi_gateway):
    gateway = await start_asgi_gateway(retention=1)
    talk, catalog = await Conversation.start(gateway, user("a")), gateway.store.catalog
    for who in ({"user": "ada"}, {"user": "ada", "safety_identifier": "bo"}, {}):
        await gateway.create(input="b", conversation=talk.id, **who)

    async def have_expired():
        return not await found(catalog, Filter("r"))

    await until(have_expired)
    (entry,) = await found(catalog, Filter("c", "team", "bo", "m"))
    assert entry.users == ("ada", "bo")
    assert [entry.users for entry in await found(catalog, Filter("i"))] == [(), ("bo",), ("ada",), ()]
    await gateway.ok("DELETE", talk.path)
    assert await is_clean(gateway)


@pytest.mark.parametrize("background", [False, True])
async def test_a_team_may_have_its_own_retention(start_asgi_gateway, background):
    tenant = {"team": {"keys": [KEY], "retention": 1, "conversation_retention": 1}, "others": {"keys": [OTHER_KEY]}}
    gateway, others = [await start_asgi_gateway(api_key=[], tenant=tenant) for _ in range(2)]
    others.headers["authorization"] = f"Bearer {OTHER_KEY}"
    kept, talk = await others.create(input="a"), await Conversation.start(gateway)
    response = await gateway.stream_to_end(input="a", conversation=talk.id, background=background)

    async def is_empty():
        return not await gateway.store.catalog.bytes_of("team")

    await until(is_empty)
    assert [(await gateway.get(path)).status_code for path in (talk.path, f"/v1/responses/{response['id']}")] == [
        404
    ] * 2
    assert await others.retrieve(kept) == kept
