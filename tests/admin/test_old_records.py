"""What a release without a catalog has stored is listed, exported and erased like the rest."""

import asyncio
import base64
import json
from pathlib import Path

import pytest
from redis import Redis

from proxy.admin import indexer
from proxy.admin.indexer import Pass
from proxy.admin.old_rows import OldRows
from proxy.admin.subject import sign_on_digest
from proxy.store.backend import Key, Put, Renew, Transaction, now_ms
from proxy.store.turns import Address
from tests.admin.operator import TEAMS, ids_of, on_one_store, signed_on, traces
from tests.store.test_format import into_redis, into_sqlite
from tests.support import raw_store
from tests.support.client import user
from tests.support.conversations import Conversation
from tests.support.polling import wait_until_finished
from tests.support.postgres import sql
from tests.support.processes import until
from tests.support.store_spies import intercept_store, record_store_calls


def forget_catalog(url):
    """Leaves the store as an older release would have: it writes small records just as this one does."""
    if url.startswith("sqlite:"):
        with raw_store.database(url) as db:
            db.executescript(
                "PRAGMA secure_delete = ON; BEGIN IMMEDIATE; DELETE FROM rows WHERE tree LIKE 'catalog%';"
                "DELETE FROM members WHERE tree LIKE 'catalog%'; COMMIT"
            )
    elif url.startswith("postgres"):
        gone = "DELETE FROM {} WHERE partition LIKE 'catalog%'"
        sql(url, f"WITH members AS ({gone.format('rg_members')}) {gone.format('rg_rows')}")
    else:
        with Redis.from_url(url) as redis:
            redis.delete(*redis.keys("rg:{catalog*"))


def hold_scans(backend_class, monkeypatch):
    """Makes every pass a long one, which waits after its first page. Returns what lets it go on, and who scans."""
    for name, seconds in (("SHORT", 0), ("WAIT", 0.2), ("LEAST_PAUSE", 0.01), ("_POLL", 0.01)):
        monkeypatch.setattr(indexer, f"{name}_SECONDS", seconds)
    resume, scan, scanners = asyncio.Event(), backend_class.scan, []

    async def held(backend):
        async for keys in scan(backend):
            yield keys
            scanners.append(backend)
            await resume.wait()

    monkeypatch.setattr(backend_class, "scan", held)
    return resume, scanners


@pytest.mark.parametrize("store_kind", ["redis", "sqlite"])
@pytest.mark.parametrize("version", [1, 2])
async def test_the_samples_of_earlier_formats(start, store_url, version):
    sample = json.loads((Path(__file__).parents[1] / f"store/samples/format_{version}.json").read_text())
    for record in (*sample["rows"], *sample["logs"]):
        record["data"] = base64.b64decode(record["data"])
    (into_sqlite if store_url.startswith("sqlite") else into_redis)(store_url, sample, now_ms() + 3_600_000)
    gateway, held = await start(), sample["held"]
    await wait_until_finished(gateway, {"id": held["unfinished"]})
    texts = ["Weather?", "Kept.", "Hello.", "Referred to.", "A rule that is long", "Long enough", "Orphan.", "samples"]
    exported = str(await gateway.admin.export())
    assert [text for text in texts if text in exported] == traces(store_url, *texts) == texts
    expected = [*ids_of(*held["responses"], held["replay"], held["events"][0]["response"]), held["unfinished"]]
    assert sorted(await gateway.admin.ids(tenant="team")) == sorted(expected)
    assert held["conversation"]["id"] in await gateway.admin.ids("conversations", model="m")
    erased = await gateway.admin.erase()
    assert (erased["responses"], erased["conversations"]) == (5, version)
    assert traces(store_url, *texts, "39 39 39") == [] and await gateway.store.catalog.bytes_of("team") == 0


async def test_what_an_old_replica_wrote_a_moment_ago_is_erased_too(gateway, store_url):
    await gateway.admin.erase()
    own, shared = await Conversation.start(gateway, user("SECRET")), await Conversation.start(gateway)
    for talk, name, text in ((own, "ada.l", "SECRET"), (shared, "ada.l", "SECRET"), (shared, "bo", "His")):
        await gateway.create(input=text, user=name, conversation=talk.id)
    forget_catalog(store_url)
    erased = await gateway.admin.erase(user="ada.l")
    assert (erased["responses"], erased["conversations"], erased["shared_conversations"]) == (2, 1, 1)
    await gateway.admin.export()  # Another pass, which must not bring back an entry.
    assert traces(store_url, "SECRET", "ada.l") == [] and await shared.texts() == ["His", "ok"]
    assert [row["users"] for row in await gateway.admin.rows("conversations")] == [["bo"]]


@on_one_store
async def test_later_passes_list_it_without_being_asked(start, store_url, monkeypatch):
    monkeypatch.setattr(indexer, "LEAST_PAUSE_SECONDS", 0.05)
    gateway = await start()
    response = await gateway.create(input="a")
    forget_catalog(store_url)
    assert await until(gateway.admin.ids) == ids_of(response)


async def test_a_sign_on_users_are_found_by_team_and_name_and_the_rest_are_counted(gateway, store_url):
    zoe, bo, cy = (signed_on(gateway, name) for name in ("zoë", "bo", "cy.long"))
    talk = await Conversation.start(zoe, user("SECRET"))
    hers, his = await zoe.create(input="SECRET", conversation=talk.id), await bo.create(input="a", user="zoë")
    continued = await Conversation.start(cy, user("LATER"))
    forget_catalog(store_url)
    assert "SECRET" in str(await gateway.admin.export("portal", user="zoë"))
    await cy.create(input="LATER", conversation=continued.id)
    (row,) = await gateway.admin.rows(tenant="portal", user="zoë")
    assert (row["id"], row["tenant"], row["user"]) == (hers["id"], "portal", "zoë")
    assert (await gateway.admin.get("/admin/data?tenant=portal")).headers["x-unattributed-records"] == "3"
    assert (await gateway.admin.erase("portal"))["unattributed"] == 3 and traces(store_url, "LATER", "cy.long") == []
    assert await gateway.admin.erase("team") == {}
    assert await gateway.admin.erase("portal", user="zoë") == {
        "responses": 1,
        "conversations": 1,
        "conversation_items": 3,
    }
    assert traces(store_url, "SECRET") == [] and await bo.retrieve(his)
    assert await gateway.admin.erase("portal") == {"unattributed": 1}


@on_one_store
async def test_those_of_a_team_that_has_left_the_settings_are_found_by_its_name(gateway, store_url):
    response = await gateway.create(input="a", user="ada")
    gateway.reload(tenant={"others": TEAMS["others"]})
    forget_catalog(store_url)
    assert (
        ids_of(*(await gateway.admin.export(user="ada"))[:1])
        == await gateway.admin.ids(tenant="team")
        == ids_of(response)
    )
    assert await gateway.admin.erase() == {"responses": 1, "usage_rows": 1}


@on_one_store
async def test_a_record_that_cannot_be_read_is_listed_and_erased(gateway):
    key, expires = "r" + "0" * 32, now_ms() + 60_000
    damaged = Transaction([Put(key, "done", data=b"\1\0{"), Renew(key, expires)])
    await gateway.store.backend.apply(f"{sign_on_digest('others', '')}.{'0' * 16}", damaged)
    assert await gateway.admin.erase() == {}
    assert await gateway.admin.ids(tenant="others") == [f"resp_{'0' * 48}"]
    assert await gateway.admin.erase("others") == {"responses": 1}


async def test_a_row_that_is_deleted_while_it_is_indexed_gets_no_entry(gateway, store_url):
    response, store = await gateway.create(input="a", user="ada.l"), gateway.store
    address = Address(f"{sign_on_digest('team', '')}.{response['id'][5:21]}", raw_store.turn_of(response))
    forget_catalog(store_url)

    def wrap(_, heads):
        async def then_delete(keys):
            found = await heads(keys)
            await store.turns.delete(address)
            return found

        return then_delete

    intercept_store(gateway, wrap, "heads")
    assert await OldRows(store).index([Key(address.partition, address.response, "row")]) == 0
    assert await store.catalog.get([(address.partition, address.response)]) == [None]


async def test_a_store_that_is_small_and_new_is_only_looked_over(gateway):
    await gateway.create(input="a")
    await gateway.admin.rows("usage")
    trips = record_store_calls(gateway)
    await gateway.inside.admin.indexer.catch_up()
    assert ("apply", None) not in trips and not (await gateway.admin.ok("GET", "/admin/responses"))["indexing"]


async def test_a_long_pass_is_made_by_one_worker_and_until_then_an_erasure_is_a_503(start, store_url, monkeypatch):
    old = await start()
    response = await old.create(input="a")
    await old.stop()
    forget_catalog(store_url)
    resume, scanners = hold_scans(type(old.store.backend), monkeypatch)
    first = await start()
    await until(lambda: scanners)
    for method in ("GET", "DELETE"):
        reply = await first.admin.request(method, "/admin/data?tenant=team")
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "10")
    assert (await first.admin.ok("GET", "/admin/responses"))["indexing"] and await first.retrieve(response)
    second = await start()
    assert (await second.admin.delete("/admin/data?tenant=team")).status_code == 503
    assert scanners == [first.store.backend]
    resume.set()

    async def erased():
        return (await second.admin.delete("/admin/data?tenant=team")).is_success

    await until(erased)
    assert (await first.get(f"/v1/responses/{response['id']}")).status_code == 404


@pytest.mark.parametrize("store_kind", ["redis"])
async def test_a_full_store_is_indexed_only_for_an_erasure_and_not_far_past_its_limit(start, store_url, monkeypatch):
    old = await start()
    await old.create(input="a")
    await old.stop()
    forget_catalog(store_url)
    monkeypatch.setattr(indexer, "_POLL_SECONDS", 0.01)
    with Redis.from_url(store_url) as redis:
        redis.setrange("ballast", 40_000_000, "x")
        redis.config_set("maxmemory", int((used := redis.info("memory")["used_memory"]) / 0.95))
        gateway = await start()
        await until(lambda: gateway.inside.admin.indexer._is_full)
        assert await gateway.admin.ids() == []
        redis.config_set("maxmemory", used // 2)
        with monkeypatch.context() as patch:
            patch.setattr(indexer, "WAIT_SECONDS", 0.1)
            assert "no room" in (await gateway.admin.delete("/admin/data?tenant=team")).text
        redis.config_set("maxmemory", int(used / 1.01))
        assert await gateway.admin.erase() == {"responses": 1}


@pytest.mark.parametrize(
    ("made", "is_enough"),
    [
        (Pass(10_000, 10_001, 5), True),
        (Pass(9_999.9, 9_999.95, 0), False),
        (Pass(9_900, 9_910, 0), True),
        (Pass(9_900, 9_910, 1), False),
        (Pass(8_000, 8_010, 0), False),
        (Pass(5_000, 6_000, 0), False),
    ],
)
def test_an_earlier_pass_is_trusted_only_if_it_was_long_and_recent_and_found_nothing(made, is_enough):
    assert made.covers(10_000) is is_enough
