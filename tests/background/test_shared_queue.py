"""Background turns that wait are in the store's queue, and any replica with a free slot takes them."""

import pytest

from proxy.background import recovery
from proxy.observe import metrics
from proxy.store.backend import StoreError
from proxy.store.catalog import Owner
from proxy.store.jobs import QUEUE, Claim
from tests.support.api_calls import cancel_response
from tests.support.client import OTHER_KEY, text_of
from tests.support.engine import Answer, script_paused_answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.shapes import final_response
from tests.support.streams import stream_path


@pytest.fixture
async def busy(start_asgi_gateway, engine, monkeypatch):
    """A replica whose one slot is taken until `busy.resume` is set."""
    monkeypatch.setattr(recovery, "TICK_SECONDS", 0.02)
    gateway = await start_asgi_gateway(max_background=1)
    gateway.resume = script_paused_answer(engine)
    await gateway.create(input="first", background=True)
    await until(lambda: engine.requests)
    yield gateway
    gateway.resume.set()


async def enqueue(gateway, texts, offered=None):
    responses = [await gateway.create(input=text, background=True) for text in texts]

    async def are_offered():
        return (await gateway.store.backend.count_leases()).get(QUEUE) == (offered or len(texts))

    await until(are_offered)
    return responses


def ended(status):
    labels = {"model": "m", "status": status, "transport": "background"}
    return metrics.REGISTRY.get_sample_value("rg_turns_total", labels) or 0


def said(engine):
    return [request["messages"][0]["content"] for request in engine.requests]


async def test_a_replica_with_room_runs_what_another_has_queued(busy, start_asgi_gateway, engine):
    responses, cancelled, handed_over = await enqueue(busy, "abcdef"), ended("cancelled"), ended("handed_over")
    await start_asgi_gateway(max_background=2)
    for response in responses:
        assert text_of(done := await wait_until_finished(busy, response)) == "ok"
        assert final_response(await busy.all_events(stream_path(response))) == done
    assert sorted(said(engine)[1:]) == list("abcdef")
    await until(lambda: ended("handed_over") == handed_over + 6)
    assert ended("cancelled") == cancelled


async def test_each_turn_runs_once_while_replicas_compete_for_it(busy, start_asgi_gateway, engine):
    engine.default = Answer([0.01, "ok"])
    texts = [str(number) for number in range(40)]
    responses = await enqueue(busy, texts)
    for _ in range(2):
        await start_asgi_gateway(max_background=3)
    busy.resume.set()
    assert {(await wait_until_finished(busy, response))["status"] for response in responses} == {"completed"}
    assert sorted(said(engine)[1:]) == sorted(texts)


async def test_a_lost_claim_leaves_the_new_owners_offer_alone(busy, monkeypatch):
    await enqueue(busy, "a")
    jobs, moved = busy.store.jobs, []
    (address,) = await jobs.leased_to(QUEUE, 1)

    async def take_lease(*lease, real=jobs.take_lease):
        moved.append(lease)
        return await real(*lease)

    monkeypatch.setattr(jobs, "take_lease", take_lease)
    assert not await jobs.withdraw(Claim(address, "queued stale", Owner("team"))) and not moved


async def test_a_cancelled_turn_leaves_the_queue(busy):
    (response,), before = await enqueue(busy, "a"), ended("cancelled")
    assert (await cancel_response(busy, response))["status"] == "cancelled"
    await until(lambda: ended("cancelled") == before + 1)
    assert list((await busy.store.backend.count_leases()).values()) == [1]


async def test_a_replica_that_has_yet_to_learn_a_key_leaves_its_turn(busy, start_asgi_gateway):
    (response,) = await enqueue(busy, "a")
    own_key, busy.headers["authorization"] = busy.headers["authorization"], f"Bearer {OTHER_KEY}"
    theirs = await busy.create(input="b", background=True)
    await start_asgi_gateway(api_key=[f"others:{OTHER_KEY}"])
    await wait_until_finished(busy, theirs)
    busy.headers["authorization"] = own_key
    busy.resume.set()
    assert text_of(await wait_until_finished(busy, response)) == "ok"


async def test_a_turn_whose_key_has_been_withdrawn_fails_on_the_replica_that_takes_it(
    busy, start_asgi_gateway, engine, monkeypatch
):
    monkeypatch.setattr(recovery, "DECLINE_SECONDS", 0.1)
    (response,) = await enqueue(busy, "a")
    await start_asgi_gateway(api_key=["team:new", f"others:{OTHER_KEY}"])
    assert (await wait_until_finished(busy, response))["error"]["code"] == "invalid_api_key"
    assert said(engine) == ["first"]


async def test_a_turn_that_its_own_replica_comes_to_first_needs_the_store_to_start(busy, engine, monkeypatch):
    (response,) = await enqueue(busy, "a")
    jobs, failures = busy.store.jobs, [StoreError("away")]

    async def withdraw(claim, real=jobs.withdraw):
        if failures:
            raise failures.pop()
        return await real(claim)

    monkeypatch.setattr(jobs, "withdraw", withdraw)
    busy.resume.set()
    assert text_of(await wait_until_finished(busy, response)) == "ok" and not failures


async def test_a_turn_that_needs_the_callers_key_stays_with_its_replica(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway(max_background=1, api_key=[])
    resume = script_paused_answer(engine)
    _, queued = [await gateway.create(input=text, background=True) for text in "ab"]
    await until(lambda: engine.requests)
    assert await gateway.store.backend.count_leases() == {gateway.store.presence.worker: 2}
    resume.set()
    assert text_of(await wait_until_finished(gateway, queued)) == "ok"
