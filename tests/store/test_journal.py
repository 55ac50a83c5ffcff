"""The log through which workers share their threads."""

from types import SimpleNamespace

import pytest

from proxy.store import journal
from proxy.store.backend import Delete, Transaction
from proxy.store.store import open_backend


@pytest.fixture
async def backend(store_url, monkeypatch):
    monkeypatch.setattr(journal, "_SEGMENT", 4)
    yield (backend := open_backend(store_url))
    await backend.aclose()


def reader(backend):
    return journal.Journal(backend, SimpleNamespace(current=SimpleNamespace(retention=60)), "test")


async def test_a_worker_appends_only_after_reading_the_others(backend):
    one, two = reader(backend), reader(backend)
    entries = [b"%d" % number for number in range(10)]
    assert all([await one.append(entry) for entry in entries])
    assert not await two.append(b"early")
    assert await two.read() == entries and await two.append(b"late")
    assert (await one.read(), await two.read()) == ([b"late"], [])


async def test_old_entries_are_dropped(backend):
    one = reader(backend)
    for number in range(1, 42):
        await one.append(b"%d" % number)
    assert await reader(backend).read() == [b"%d" % number for number in range(28, 42)]
    assert await backend.read_log("test", "log0", 0, 9) == []


async def test_it_begins_again_when_the_store_has_lost_it(backend):
    one, two = reader(backend), reader(backend)
    for _ in range(3):
        await one.append(b"old")
    await backend.apply("test", Transaction([Delete("head"), Delete("log0")]))
    assert await two.append(b"new") and not await one.append(b"stale")
    assert await one.read() == [b"new"] and await one.append(b"next")
