"""What a worker keeps in memory, and for how long."""

import gc
import threading

from proxy.bounds import cache
from proxy.translation.entries import Message
from tests.support.api_calls import create_chain, incompressible_text
from tests.support.client import after, text_of, user
from tests.support.engine import Answer
from tests.support.processes import until
from tests.support.store_spies import record_store_calls, record_store_traffic


async def texts_listed(gateway, response, limit=2):
    texts, query = [], {"order": "asc", "limit": limit}
    while True:
        page = await gateway.ok("GET", f"/v1/responses/{response['id']}/input_items", params=query)
        texts += [item["content"][0]["text"] for item in page["data"]]
        if not page["has_more"]:
            return texts
        query["after"] = page["last_id"]


def rows_walked(trips):
    return sum(rows for name, rows in trips if name == "walk")


async def test_a_listing_whose_items_are_larger_than_the_cache_is_walked_once_for_all_its_pages(start_asgi_gateway):
    gateway, asked = await start_asgi_gateway(cache_size=8000), [incompressible_text(step, 2000) for step in range(6)]
    turns = await create_chain(gateway, *asked)
    trips = record_store_calls(gateway)
    assert ((await texts_listed(gateway, turns[-1]))[::2], rows_walked(trips)) == (asked, 6)


async def test_one_large_write_is_read_twice_however_many_pages_it_fills(start_asgi_gateway):
    gateway, asked = await start_asgi_gateway(), [incompressible_text(step, 1000) for step in range(200)]
    response = await gateway.create(input=list(map(user, asked)))
    traffic = record_store_traffic(gateway)
    assert await texts_listed(gateway, response, 10) == asked
    assert traffic["bytes"] < 2.2 * len("".join(asked))


async def test_a_running_turn_is_read_once_for_all_its_pages_and_again_once_it_has_an_output(
    start_asgi_gateway, engine
):
    gateway, resume = await start_asgi_gateway(), threading.Event()
    turns = await create_chain(gateway, "a", "b")
    engine.will(Answer([resume, "late"]))
    running = await gateway.create(input="c", background=True, **after(turns[-1]))
    trips = record_store_calls(gateway)
    assert (await texts_listed(gateway, running), rows_walked(trips)) == (["a", "ok", "b", "ok", "c"], 3)
    resume.set()

    async def has_finished():
        return (response := await gateway.retrieve(running))["status"] == "completed" and text_of(response)

    await until(has_finished)
    assert (await texts_listed(gateway, await gateway.create(input="d", **after(running))))[-3:] == ["c", "late", "d"]


async def test_an_idle_worker_forgets_prompts(start_asgi_gateway, monkeypatch):
    def holds(text):
        return any(type(thing) is Message and thing.pieces == [text] for thing in gc.get_objects())

    monkeypatch.setattr(cache, "CACHE_SECONDS", 0.5)
    gateway, replayed, chained = (
        await start_asgi_gateway(),
        incompressible_text("replayed", 9000),
        incompressible_text("chained", 100),
    )
    await gateway.create(input=[user(replayed)], store=False)
    await create_chain(gateway, chained, "b")
    await until(lambda: gc.collect() >= 0 and not (holds(replayed) or holds(chained)))
