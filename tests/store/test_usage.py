"""The usage ledger, and the counter that writes to it."""

import asyncio
import random
import time
from collections import Counter
from datetime import date, timedelta
from types import SimpleNamespace

import pytest

from proxy.settings import Budget
from proxy.store import quota, usage
from proxy.store.backend import StoreError
from proxy.store.usage import Batch, Count, add_usage, erase_usage, read_usage
from proxy.turn import usage_counter
from proxy.turn.usage_counter import UsageCounter
from tests.support.store_spies import intercept_store

FIRST_DAY = date(2026, 12, 28)


def count_turn(counter, user, tenant="team", began=None):
    row = counter.row(tenant, user, "m", began or time.time())
    row.turns += 1
    row.uncharged += 10


async def turns_by_user(backend, **filters):
    turns = Counter()
    async for row in read_usage(backend, **filters):
        turns[row.user] += row.turns
    return turns


def intercept(backend, wrap, *operations):
    intercept_store(SimpleNamespace(store=SimpleNamespace(backend=backend)), wrap, *operations)


async def test_every_filter_finds_what_a_plain_search_finds(backend, monkeypatch):
    monkeypatch.setattr(usage, "_PAGE", 3)
    chance, days = random.Random(0), [FIRST_DAY + timedelta(n) for n in range(8)]
    names = {"tenant": ["a", "b", "c"], "user": ["ada", "bo", "é\x00~ \n"], "model": ["m", "n"]}
    counts = [
        Count(str(chance.choice(days)), *map(chance.choice, names.values()), 1, 5, 3, 2, began=1) for _ in range(150)
    ]
    for number in range(5):
        await add_usage(backend, Batch("writer", number, counts[number::5]))
    for _ in range(60):
        wanted = {name: chance.choice([*values, "nobody"]) for name, values in names.items() if chance.random() < 0.5}
        since, until = chance.choice([None, *days[:4]]), chance.choice([None, *days[2:]])
        rows = [row async for row in read_usage(backend, since=since, until=until, **wanted)]
        expected = Counter(
            (each.day, each.tenant, each.user, each.model)
            for each in counts
            if wanted.items() <= {name: getattr(each, name) for name in names}.items()
            and str(since or "") <= each.day <= str(until or "9")
        )
        assert rows == sorted(rows, key=lambda row: row.day)
        assert sorted(rows, key=repr) == sorted(
            (usage.UsageRow(*key, n, 5 * n, 3 * n, 2 * n) for key, n in expected.items()), key=repr
        )


async def test_one_user_is_found_without_reading_the_others(backend, monkeypatch):
    monkeypatch.setattr(usage, "_PAGE", 10)
    await add_usage(backend, Batch("w", 1, [Count("2027-01-01", "team", f"u{n}", "m", 1, began=1) for n in range(500)]))
    pages = []
    intercept(backend, lambda _, read: lambda *given, **more: pages.append(1) or read(*given, **more), "read_indexes")
    assert await turns_by_user(backend, tenant="team", user="u7") == {"u7": 1}
    assert len(pages) <= 3


async def test_workers_that_write_at_once_lose_nothing_and_erasure_keeps_the_total(backend):
    async def work():
        counter = UsageCounter(backend)
        for _ in range(10):
            for name in ("ada", "bo", ""):
                count_turn(counter, name)
            await counter.flush()

    async def erase():
        for _ in range(5):
            await erase_usage(backend, "team", "ada")

    await asyncio.gather(erase(), *(work() for _ in range(4)))
    await erase_usage(backend, "team", "ada")
    assert await turns_by_user(backend) == {"bo": 40, None: 80}


@pytest.mark.parametrize(("erased", "left"), [("ada", {"bo": 2, None: 2}), (None, {None: 4})])
async def test_a_count_from_before_an_erasure_does_not_bring_the_name_back(backend, erased, left):
    counter = UsageCounter(backend)
    for is_flushed in (True, False):
        count_turn(counter, "ada"), count_turn(counter, "bo"), count_turn(counter, "ada", "others")
        if is_flushed:
            await counter.flush()
    assert [await erase_usage(backend, "team", erased) for _ in range(2)] == [1 if erased else 2, 0]
    await counter.flush()
    assert await turns_by_user(backend, tenant="team") == left
    assert await turns_by_user(backend, tenant="others") == {"ada": 2}
    count_turn(counter, "ada", began=time.time() + 0.002)
    await counter.flush()
    assert await turns_by_user(backend, tenant="team", user="ada") == {"ada": 1}


async def test_an_erasure_between_a_flushs_read_and_its_write_holds(backend):
    count_turn(counter := UsageCounter(backend), "ada")
    apply = backend.apply

    async def erase_first(*arguments):
        backend.apply = apply
        await erase_usage(backend, "team", "ada")
        return await apply(*arguments)

    backend.apply = erase_first
    await counter.flush()
    assert await turns_by_user(backend) == {None: 1}


async def test_writes_that_fail_or_are_repeated_count_once(backend):
    chance, counter, apply = random.Random(1), UsageCounter(backend), backend.apply

    async def unreliable(*arguments):
        answers = [await apply(*arguments) for _ in range(chance.randrange(3))]
        if not answers or chance.random() < 0.5:
            raise StoreError("timed out", in_doubt=True)
        return answers[-1]

    backend.apply = unreliable
    for _ in range(40):
        count_turn(counter, "ada")
        await counter.flush()
    backend.apply = apply
    await counter.aclose()
    assert await turns_by_user(backend) == {"ada": 40}
    budgets = dict.fromkeys([quota.TEAM, quota.scope_of("ada")], Budget(tokens_per_month=1))
    assert [use.month for use in (await quota.read_use(backend, "team", budgets, time.time())).values()] == [400, 400]


async def test_a_long_outage_costs_names_before_it_costs_totals(backend, monkeypatch, caplog):
    monkeypatch.setattr(usage_counter, "MOST_WAITING", 2)
    counter = UsageCounter(backend)
    for name in "abcde":
        count_turn(counter, name)
    for tenant in "xyz":
        count_turn(counter, "", tenant)
    await counter.flush()
    assert await turns_by_user(backend) == {"a": 1, "b": 1, None: 3 + 1}
    assert caplog.text.count("Usage is being lost") == 1


async def test_a_shutdown_does_not_wait_for_ever_for_the_store(backend, monkeypatch, caplog):
    async def down(*_):
        raise StoreError("down")

    monkeypatch.setattr(usage_counter, "_CLOSE_SECONDS", 0.05)
    backend.read = down
    count_turn(counter := UsageCounter(backend), "ada")
    await counter.aclose()
    assert "usage of 1 turns may be lost" in caplog.text


async def test_names_are_bounded_in_length_and_in_number(backend, monkeypatch):
    monkeypatch.setattr(usage, "MOST_ROWS_A_DAY", 2)
    counter, one, two = UsageCounter(backend), "x" * 10**5 + "1", "x" * 10**5 + "2"
    for name in (one, two, "third", one):
        count_turn(counter, name)
        await counter.flush()
    turns = await turns_by_user(backend)
    assert sorted((len(name or ""), n) for name, n in turns.items()) == [(0, 1), (256, 1), (256, 2)]
    assert not any("xxxx" in key.key for keys in [page async for page in backend.scan()] for key in keys)
    (shown,) = await turns_by_user(backend, user=two)
    assert [await erase_usage(backend, "team", name) for name in (one, shown)] == [1, 1]
