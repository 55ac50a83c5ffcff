"""Every release opens what the earlier ones stored. `samples/` has the rows of each format version, as written."""

import base64
import json
from pathlib import Path

import pytest
from redis import Redis

from proxy.store.backend import Put, Renew, Transaction, now_ms
from proxy.store.records import FORMAT_VERSION
from tests.store.write_sample import LONG_INPUT, PICTURE, SECRET
from tests.support import raw_store
from tests.support.client import after, function_output, text_of, user
from tests.support.polling import wait_until_finished
from tests.support.streams import stream_path


def into_sqlite(url, sample, expires):
    with raw_store.database(url) as db:
        db.executescript(";".join([*sample["schema"], f"PRAGMA user_version = {sample['schema_version']}"]))
        for table in ("rows", "logs"):
            for record in (record | {"expires": expires} for record in sample[table]):
                db.execute(f"INSERT INTO {table} ({','.join(record)}) VALUES (:{',:'.join(record)})", record)
        for member in sample.get("members", ()):
            db.execute("INSERT INTO members VALUES (:tree, :key, :member)", member)
        db.executemany("INSERT INTO leases VALUES (?, 0)", [(name,) for name in sample["leases"]])


def into_redis(url, sample, expires):
    with Redis.from_url(url) as redis:
        for row in sample["rows"]:
            fields = {name[0]: row[name] for name in ("state", "parent", "uses", "number", "data")}
            redis.hset(f"rg:{{{row['tree']}}}:{row['key']}", mapping=fields | {"e": expires})
        for entry in sample["logs"]:
            redis.xadd(f"rg:{{{entry['tree']}}}:{entry['key']}", {"d": entry["data"]}, f"{entry['reach']}-0")
        for member in sample.get("members", ()):
            redis.zadd(f"rg:{{{member['tree']}}}:{member['key']}", {member["member"]: 0})
        redis.zadd("rg:{leases}", dict.fromkeys(sample["leases"], 0))


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored_sample(request, store_url):
    """Fills the store, without the gateway's own code. Returns what clients were given at the time."""
    sample = json.loads((Path(__file__).parent / "samples" / f"format_{request.param}.json").read_text())
    for record in (*sample["rows"], *sample["logs"]):
        record["data"] = base64.b64decode(record["data"])
    (into_sqlite if store_url.startswith("sqlite") else into_redis)(store_url, sample, now_ms() + 3_600_000)
    return sample["held"]


async def test_its_chains_are_retrieved_and_continued(stored_sample, start_asgi_gateway, engine):
    gateway, (root, leaf) = await start_asgi_gateway(), stored_sample["responses"]
    for response in (root, leaf):
        assert (await gateway.retrieve(response)).items() >= response.items()
    assert (await gateway.get(f"/v1/responses/{stored_sample['erased']}")).status_code == 404
    await gateway.create(input=[function_output("call_1", "rain")], **after(root))
    opening, called, result = engine.last["messages"]
    assert opening["content"].endswith("Shared summary.\n\nWeather?")
    assert (called["reasoning"], result["content"]) == ("Look it up.", "rain")
    await gateway.create(input="More.", **after(leaf))
    assert engine.said[-3:] == [("user", "Thanks."), ("assistant", "ok"), ("user", "More.")]


async def test_its_replays_are_continued_and_referred_to(stored_sample, start_asgi_gateway, engine):
    gateway, replay = await start_asgi_gateway(), stored_sample["replay"]
    await gateway.create(input=[user("More."), {"id": replay["output"][0]["id"]}, user("End.")], **after(replay))
    assert [text for _, text in engine.said] == [LONG_INPUT, "Referred to.", "More.", "Referred to.", "End."]


async def test_its_conversations_are_listed_and_continued(stored_sample, start_asgi_gateway, engine):
    gateway, path = await start_asgi_gateway(), f"/v1/conversations/{stored_sample['conversation']['id']}"
    assert await gateway.ok("GET", path) == stored_sample["conversation"]
    assert (await gateway.ok("GET", f"{path}/items?order=asc"))["data"] == stored_sample["items"]
    await gateway.create(input="More.", conversation=stored_sample["conversation"]["id"])
    assert engine.said == [("user", "Kept.\n\nHello."), ("assistant", "ok"), ("user", "More.")]


@pytest.mark.parametrize("stored_sample", range(2, FORMAT_VERSION + 1), indirect=True)
async def test_its_rows_in_pieces_keep_their_items_and_ids(stored_sample, start_asgi_gateway, engine, store_url):
    gateway, cut = await start_asgi_gateway(), stored_sample["cut"]
    listed = await gateway.ok("GET", f"/v1/conversations/{cut['id']}/items?order=asc&limit=100")
    assert [item["id"] for item in listed["data"]] == cut["items"]
    await gateway.create(input="More.", conversation=cut["id"])
    assert set(engine.said[0][1].split()) == {"More.", *map(str, range(40))} - {"35"}


@pytest.mark.parametrize("stored_sample", range(3, FORMAT_VERSION + 1), indirect=True)
async def test_its_pooled_items_are_whole_until_their_last_row_goes(stored_sample, start_asgi_gateway, store_url):
    gateway, pooled = await start_asgi_gateway(), stored_sample["pooled"]
    response, conversation = f"/v1/responses/{pooled['response']}", f"/v1/conversations/{pooled['conversation']}"
    listed = (await gateway.ok("GET", f"{response}/input_items?order=asc"))["data"]
    assert [item["content"][0].get("text", PICTURE) for item in listed] == [
        item["content"] if isinstance(item["content"], str) else PICTURE for item in pooled["input"]
    ]
    await gateway.ok("DELETE", response)
    assert (raw_store.copies(store_url, "Replayed 2."), raw_store.copies(store_url, "Replayed 3.")) == (1, 0)
    assert PICTURE in (await gateway.get(f"{conversation}/items")).text


async def test_its_logs_are_streamed_and_its_orphans_restarted(stored_sample, start_asgi_gateway, engine):
    gateway = await start_asgi_gateway()
    assert await gateway.all_events(stream_path(stored_sample["events"][0]["response"])) == stored_sample["events"]
    assert text_of(await wait_until_finished(gateway, {"id": stored_sample["unfinished"]})) == "ok"
    assert engine.said == [("user", "Orphan.")]


async def test_the_compaction_items_that_clients_hold_still_open(stored_sample, start_asgi_gateway, engine):
    gateway = await start_asgi_gateway(secret=[SECRET])
    for summary, items in stored_sample["compactions"].items():
        await gateway.create(input=[*items, user("More.")], store=False)
        assert summary in engine.said[0][1]


async def test_a_record_from_a_later_release_is_an_error_that_says_so(start_asgi_gateway, backend, store_url):
    gateway = await start_asgi_gateway()
    response = await gateway.create(input="a")
    ((tree, key),) = [place for place in raw_store.contents(store_url) if "." in place[0]]
    later = bytes([FORMAT_VERSION + 1, 0]) + b"{}"
    await backend.apply(tree, Transaction([Put(key, "done", "", "", later), Renew(key, now_ms() + 60_000)]))
    assert (await gateway.refused(500, input="b", **after(response)))["code"] == "unknown_record_format"
