"""/metrics, from a gateway with two workers."""

import asyncio
import os
import signal
import threading

import pytest

from tests.support.client import user
from tests.support.engine import PADDING, RESET, Answer, Refusal
from tests.support.processes import until

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}


def tokens(samples):
    return [samples["rg_tokens_total", kind, "m", "team"] for kind in ("input", "cached", "output")]


async def counted(observed_gateway, turns):
    """A stream is counted after its last event, one metric at a time. Its log line follows them all."""
    await until(lambda: len(observed_gateway.lines(observed_gateway.headers["x-request-id"])) == turns)


async def test_every_scrape_adds_up_all_workers(observed_gateway, engine):
    engine.default = Answer(["a", 0.01, "b", 0.01], usage=USAGE)
    observed_gateway.headers["x-request-id"] = "added-up"
    before = await observed_gateway.samples()
    await asyncio.gather(*(ask(input="a") for ask in (observed_gateway.create, observed_gateway.stream_to_end) * 20))
    await counted(observed_gateway, 40)
    for samples in await asyncio.gather(*(observed_gateway.samples() for _ in range(8))):
        added = samples - before
        assert [added["rg_turns_total", "m", "completed", transport] for transport in ("json", "sse")] == [20, 20]
        assert tokens(added) == [400, 160, 200]
        assert added["rg_added_latency_seconds_count",] == added["rg_turn_duration_seconds_count", "m"] == 40
        assert added["rg_time_to_first_token_seconds_count", "m"] == 20
        assert 0 < added["rg_time_between_tokens_seconds_count", "m"] <= 20
        assert added["rg_engine_requests_total", "hit", engine.url] == 40
        assert added["rg_store_seconds_count", "apply"] >= 40
        assert (samples["rg_engine_up", engine.url], samples["rg_store_up",]) == (1, 1)


async def test_each_way_to_end_has_its_status(observed_gateway, engine):
    observed_gateway.headers["x-request-id"] = "endings"
    before = await observed_gateway.samples()
    engine.will(Answer(["a"], "length"), Answer(["a", PADDING, RESET]), Refusal(400), Answer(["a", threading.Event()]))
    await observed_gateway.create(input="a")
    await observed_gateway.stream_to_end(input="a")
    await observed_gateway.refused(input="a")
    events = observed_gateway.events(input="a")
    await anext(events)
    await events.aclose()
    await counted(observed_gateway, 4)
    added = await observed_gateway.samples() - before
    assert {sample[2:]: count for sample, count in added.items() if sample[0] == "rg_turns_total"} == {
        ("incomplete", "json"): 1,
        ("failed", "sse"): 1,
        ("refused", "json"): 1,
        ("cancelled", "sse"): 1,
    }


@pytest.mark.parametrize("stream", [False, True])
async def test_passthrough_is_counted_and_timed(observed_gateway, engine, stream):
    engine.will(Answer(["a"], usage=USAGE))
    before = await observed_gateway.samples()
    await observed_gateway.post("/v1/chat/completions", json={"model": "m", "messages": [user("a")], "stream": stream})
    added = await observed_gateway.samples() - before
    assert (added["rg_turns_total", "m", "completed", "passthrough"], tokens(added)) == (1, [10, 4, 5])
    assert added["rg_turn_duration_seconds_count", "m"] == 1


async def test_callers_cannot_add_series(observed_gateway, engine):
    async def call_with(word):
        await observed_gateway.create(input=word, model=word, user=word, prompt_cache_key=word, metadata={word: word})
        await observed_gateway.post("/v1/chat/completions", json={"model": word, "messages": [user(word)]})
        engine.will(Refusal(400, {"error": {"message": word, "code": word, "type": word}}))
        await observed_gateway.refused(input=word, model=word)
        await observed_gateway.with_key(word).refused(401, input=word)
        await observed_gateway.get(f"/v1/responses/{word}", headers={"x-request-id": word})
        await observed_gateway.get(f"/{word}")

    await call_with("invented-0")
    series = (await observed_gateway.samples()).keys()
    for number in range(1, 4):
        await call_with(f"invented-{number}")
    assert {
        name for name in (await observed_gateway.samples()).keys() - series if not name[0].startswith("rg_store")
    } == set()
    assert "invented" not in await observed_gateway.scrape()


async def test_the_metrics_key_is_the_only_one_that_opens_them(observed_gateway):
    assert [
        (await client.get("/metrics")).status_code for client in (observed_gateway, observed_gateway.with_key(None))
    ] == [401, 401]


async def test_gauges_add_up_and_a_dead_worker_leaves_its_counts_but_not_its_load(observed_gateway, engine):
    async def load_is(count):
        samples = await observed_gateway.samples()
        return samples["rg_engine_load", engine.url] == samples["rg_background_turns", "running"] == count

    await observed_gateway.create(input="a")
    engine.default = Answer([threading.Event()])
    running = await asyncio.gather(*(observed_gateway.create(input="a", background=True) for _ in range(6)))
    await until(lambda: load_is(6))
    finished = ("rg_turns_total", "m", "completed", "json")
    before = (await observed_gateway.samples())[finished]

    workers = {int(file.stem.rpartition("_")[2]) for file in observed_gateway.server.folder.glob("*/gauge_live*.db")}
    assert len(workers) == 2
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    engine.default = Answer(["ok"])
    await until(lambda: load_is(0))
    assert (await observed_gateway.samples())[finished] == before > 0
    for response in running:
        await observed_gateway.delete(f"/v1/responses/{response['id']}")
    await until(lambda: observed_gateway.server.log.count("is up") >= 4)
