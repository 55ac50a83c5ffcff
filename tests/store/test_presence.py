"""When one worker takes another for lost. The tests move the clock, and make each look themselves."""

import contextlib
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from proxy.store import presence
from proxy.store.backend import StoreError
from proxy.store.presence import BEAT_SECONDS, LOST_AFTER_SECONDS, Presence
from tests.support.processes import until

LOOKS = LOST_AFTER_SECONDS // BEAT_SECONDS


@pytest.fixture
async def pair(backend, monkeypatch):
    """A worker that has beaten once, its observer, and `look`, which lets time pass and asks the observer."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(presence, "time", clock)
    async with contextlib.aclosing(Presence(backend)) as worker, contextlib.aclosing(Presence(backend)) as observer:

        async def look(after=BEAT_SECONDS):
            clock.now += after
            return await observer.is_lost(worker.worker)

        async with worker.shown():
            assert not await look()
        yield SimpleNamespace(worker=worker, observer=observer, look=look)


async def test_a_silent_worker_is_lost_until_it_beats_again(pair):
    assert [await pair.look() for _ in range(LOOKS + 1)] == [False] * (LOOKS - 1) + [True] * 2
    async with pair.worker.shown():
        assert not await pair.look()
    assert not await pair.worker.is_lost(pair.worker.worker)


async def test_neither_a_pause_nor_many_quick_looks_make_a_loss(pair):
    assert not any([await pair.look(3600), *[await pair.look(0.01) for _ in range(50)]])


@pytest.mark.parametrize("operation", ["read", "apply"])
async def test_silence_counts_for_nothing_while_the_store_fails(pair, backend, monkeypatch, operation):
    with monkeypatch.context() as patch:
        patch.setattr(backend, operation, AsyncMock(side_effect=StoreError("down", in_doubt=True)))
        for _ in range(3 * LOOKS):
            with contextlib.suppress(StoreError):
                assert not await pair.look()
    assert not any([await pair.look() for _ in range(LOOKS - 2)])


async def test_a_worker_that_has_left_is_lost_at_once(pair):
    await pair.worker.aclose()
    assert await pair.look(0)


async def test_a_worker_beats_only_while_it_holds_something(backend, monkeypatch):
    monkeypatch.setattr(presence, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(backend, "apply", writes := AsyncMock(wraps=backend.apply))
    await Presence(backend).aclose()
    assert not writes.call_count
    async with contextlib.aclosing(Presence(backend)) as worker:
        worker.stay_while(lambda: writes.call_count < 4)
        async with worker.shown():
            pass
        await until(lambda: worker._beating is None)
        assert writes.call_count == 4
