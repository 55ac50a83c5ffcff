"""A lease holds for as long as its worker lives, and a failed write leaves no turn without one."""

import asyncio
import signal
import time
from unittest.mock import AsyncMock

import pytest

from proxy.background import recovery
from proxy.store.backend import NOBODY, StoreError
from proxy.store.presence import LOST_AFTER_SECONDS
from tests.support import raw_store
from tests.support.client import TENANT_FLAGS, text_of
from tests.support.engine import Answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.streams import wait_until_logged


@pytest.fixture
def quick_ticks(monkeypatch):
    monkeypatch.setattr(recovery, "TICK_SECONDS", 0.02)


async def test_turns_finish_though_every_worker_was_paused(start_gateway, engine, store_url, resume_event):
    engine.default = Answer(["half", resume_event, " whole"])
    gateways = [start_gateway(*TENANT_FLAGS, store=store_url) for _ in range(2)]
    responses = [await gateway.create(input="a", background=True) for gateway in gateways * 3]
    for response in responses:
        await wait_until_logged(gateways[0], response)
    for gateway in gateways:
        gateway.server.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(LOST_AFTER_SECONDS + 2)
    for gateway in gateways:  # The first has a look at the other before that can beat.
        gateway.server.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(recovery.TICK_SECONDS)
    resume_event.set()
    assert [text_of(await wait_until_finished(gateways[0], each)) for each in responses] == ["half whole"] * 6


async def test_waiting_renews_no_lease_and_outlasts_a_step_of_the_clock(
    quick_ticks, start_asgi_gateway, engine, resume_event, monkeypatch
):
    engine.default = Answer([resume_event, "done"])
    owner, other = await start_asgi_gateway(), await start_asgi_gateway()
    responses = [await owner.create(input="a", background=True) for _ in range(5)]
    for backend in (owner.store.backend, other.store.backend):
        for name in ("set_lease", "count_leases"):
            monkeypatch.setattr(backend, name, AsyncMock(wraps=getattr(backend, name)))
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 15)
    await until(lambda: other.store.backend.count_leases.call_count > 10)
    resume_event.set()
    assert [text_of(await wait_until_finished(owner, each)) for each in responses] == ["done"] * 5
    assert (owner.store.backend.set_lease.call_count, other.store.backend.set_lease.call_count) == (0, 0)


async def test_a_lease_that_the_store_lost_is_written_again(quick_ticks, start_asgi_gateway, engine, resume_event):
    engine.will(Answer([resume_event, "done"]))
    gateway = await start_asgi_gateway()
    backend, worker = gateway.store.backend, gateway.store.presence.worker
    await gateway.create(input="a", background=True)
    (name,) = await backend.list_leases(worker, 9)
    await backend.end_lease(name)
    assert await until(backend.count_leases) == {worker: 1}
    resume_event.set()


async def has_no_leases(gateway):
    return not await gateway.store.backend.count_leases()


async def test_a_lease_that_outlived_its_turn_is_ended(quick_ticks, start_asgi_gateway):
    gateway = await start_asgi_gateway()
    await gateway.store.backend.set_lease("tenant.tree/turn", gateway.store.presence.worker)
    await until(lambda: has_no_leases(gateway))


async def test_a_turn_that_was_stored_though_its_caller_got_an_error_never_runs(
    quick_ticks, start_asgi_gateway, engine, store_url, monkeypatch
):
    gateway = await start_asgi_gateway()

    async def add_unanswered(*arguments, add=gateway.store.turns.add):
        await add(*arguments)
        raise StoreError("no answer", in_doubt=True)

    monkeypatch.setattr(gateway.store.turns, "add", add_unanswered)
    await gateway.refused(503, input="refused", background=True)
    await until(lambda: has_no_leases(gateway))
    assert (engine.requests, raw_store.copies(store_url, "refused")) == ([], 0)


async def test_a_restart_that_meets_a_full_queue_is_tried_again(
    quick_ticks, start_asgi_gateway, engine, resume_event, monkeypatch
):
    monkeypatch.setattr(recovery, "_RETRY_SECONDS", 0.1)
    engine.will(Answer([resume_event, "lost"]), Answer([resume_event, "done"]), Answer(["again"]))
    lost = await start_asgi_gateway()
    orphan = await lost.create(input="a", background=True)
    await until(lambda: engine.requests)
    monkeypatch.setattr(lost.store.backend, "count_leases", AsyncMock(side_effect=StoreError("cut off")))
    other = await start_asgi_gateway(max_background=1, max_queued=0)
    await other.create(input="b", background=True)
    monkeypatch.setattr(other.store.backend, "set_lease", leases := AsyncMock(wraps=other.store.backend.set_lease))
    await lost.store.presence.aclose()
    await until(lambda: any(call.args[1] == NOBODY for call in leases.call_args_list))
    resume_event.set()
    assert text_of(await wait_until_finished(other, orphan)) == "again"
