"""A full store fails a turn clearly, still reads and deletes, and recovers by itself."""

import contextlib
import random

from redis import Redis

from tests.support.client import after, user

LARGE = random.Random(0).randbytes(100_000).hex()


@contextlib.asynccontextmanager
async def full(gateway, url):
    if url.startswith("redis"):
        with Redis.from_url(url) as redis:
            redis.config_set("maxmemory", 1)
            yield
            redis.config_set("maxmemory", 0)
    else:
        # The limit belongs to a connection, and SQLite reports it as it reports a full disk.
        writer = gateway.store.backend._writer
        await writer.run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
        yield
        await writer.run(lambda db: db.execute("PRAGMA max_page_count = 1000000").fetchall())


async def test_a_full_store(start_asgi_gateway, store_url):
    gateway = await start_asgi_gateway()
    kept, spare = await gateway.create(input="a"), await gateway.create(input="b", instructions="Rule. " * 200)
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("a"), user("b")]})
    path = f"/v1/conversations/{conversation['id']}"
    async with full(gateway, store_url):
        for more in ({}, {"background": True}, {"conversation": conversation["id"]}):
            assert (await gateway.refused(503, input=LARGE, **more))["code"] == "store_full"
        *_, error, terminal = await gateway.all_events(input=LARGE, **after(kept))
        assert (error["code"], terminal["type"]) == ("store_full", "response.failed")
        await gateway.create(input=LARGE, store=False, **after(kept))
        assert await gateway.retrieve(kept) == kept
        items = (await gateway.ok("GET", f"{path}/items"))["data"]
        assert len(items) == 2
        for doomed in (f"/v1/responses/{spare['id']}", f"{path}/items/{items[0]['id']}", path):
            await gateway.ok("DELETE", doomed)
    await gateway.create(input=LARGE, **after(kept))
