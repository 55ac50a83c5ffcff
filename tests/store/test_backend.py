"""The two backends mean the same by every operation."""

import asyncio
import contextlib
import random

import pytest

from proxy.store.backend import (
    ANY,
    NOBODY,
    VERSION,
    Append,
    Delete,
    Guard,
    Increment,
    Publish,
    Put,
    Renew,
    Row,
    SetState,
    Transaction,
    now_ms,
)
from proxy.store.store import open_backend
from tests.support.processes import until

HOUR = 3_600_000


@pytest.fixture(params=["redis", "sqlite", "postgres"])
def store_kind(request):
    return request.param


def row(key, parent="", uses="", state="s", data=b"", life=HOUR):
    return [Put(key, state, parent, uses, data), Renew(key, now_ms() + life)]


async def apply(backend, writes, *guards):
    return await backend.apply("t", Transaction(writes, guards))


async def present(backend, *keys):
    return [key for key, found in zip(keys, await backend.read([("t", key) for key in keys]), strict=True) if found]


async def gone(backend, *keys):
    async def none_left():
        return not await present(backend, *keys)

    await until(none_left)


async def test_a_row_comes_back_as_it_was_put_and_only_in_its_partition(backend):
    data = bytes(range(256))
    await apply(backend, [*row("a", "p", "u v", "state 1", data), *row("empty", state="")])
    found = await backend.read([("t", "a"), ("other", "a"), ("t", "empty")])
    assert found == [Row("state 1", data, "p", "u v"), None, Row()]


async def test_a_transaction_is_applied_whole_or_not_at_all(backend):
    await apply(backend, row("a", state=""))
    for guard in (Guard("a", None), Guard("a", "other"), Guard("b", ANY), Guard("b", "")):
        assert not await apply(backend, [Delete("a"), *row("b")], Guard("a", ANY), guard)
    assert await present(backend, "a", "b") == ["a"]
    assert await apply(backend, [Delete("a"), *row("b")], Guard("a", ""), Guard("b", None))
    assert await present(backend, "a", "b") == ["b"]


@pytest.mark.parametrize("order", [1, -1])
async def test_joined_transactions_test_every_guard_before_any_write(backend, order):
    first, second = [Transaction(row("a")), Transaction(row("b"), [Guard("a", ANY)])][::order]
    assert not await backend.apply("t", first + second)
    assert not await present(backend, "a", "b")


async def test_of_many_writers_on_two_connections_one_wins(backend, store_url):
    await apply(backend, row("a"))
    async with contextlib.aclosing(open_backend(store_url)) as other:
        writers = [
            apply(each, [SetState("a", str(n))], Guard("a", "s")) for n, each in enumerate([backend, other] * 150)
        ]
        won = await asyncio.gather(*writers)
    assert won.count(True) == 1
    assert (await backend.read([("t", "a")]))[0].state == str(won.index(True))


async def test_a_counted_row_keeps_its_first_data_and_goes_at_zero(backend):
    await apply(backend, [Increment("n", 1, b"first"), Renew("n", now_ms() + HOUR)])
    await apply(backend, [Increment("n", 2, b"second"), Increment("never", -1)])
    assert await backend.read([("t", "n"), ("t", "never")]) == [Row(data=b"first", number=3), None]
    await apply(backend, [Increment("n", -3)])
    assert not await present(backend, "n")


async def test_a_walk_ends_at_the_root_a_stop_or_a_lost_row(backend):
    await apply(backend, [*row("a"), *row("b", "a"), *row("c", "b"), *row("fork", "a"), *row(VERSION, state="v")])

    async def walk(start, *stops):
        found = await backend.walk("t", start, stops)
        return found.version, [key for key, _ in found.rows], found.stop

    assert await walk("c", "fork") == ("v", ["c", "b", "a"], "")
    assert await walk("c", "a", "b") == ("v", ["c"], "b")
    assert await walk("c", "c") == ("v", [], "c")
    await apply(backend, [Delete("b"), Delete(VERSION)])
    assert await walk("c", "b") == await walk("c") == ("", ["c"], "")
    assert await walk("b") == await walk("") == ("", [], "")


async def test_renewal_reaches_ancestors_and_what_they_use_and_never_shortens(backend):
    short = {"life": 3000}
    family = [
        *row("text", **short),
        *row("a", uses="text", **short),
        *row("b", "a", **short),
        *row("fork", "a", **short),
    ]
    await apply(
        backend, [*family, Renew("b", now_ms() + HOUR), Renew("a", now_ms() + 1), Renew("absent", now_ms() + HOUR)]
    )
    await gone(backend, "fork")
    await apply(backend, [Renew("fork", now_ms() + HOUR)])
    assert await present(backend, "text", "a", "b", "fork", "absent") == ["text", "a", "b"]


async def test_an_expired_row_is_absent_to_every_operation(backend):
    await apply(backend, [*row("a", life=100), Increment("n", 5, b"old"), Renew("n", now_ms() + 100)])
    await gone(backend, "a", "n")
    assert not (await backend.walk("t", "a", ["a"])).stop
    assert await apply(backend, [*row("a"), Increment("n", 1, b"new"), Renew("n", now_ms() + HOUR)], Guard("a", None))
    assert await backend.read([("t", "a"), ("t", "n")]) == [Row("s"), Row(data=b"new", number=1)]


async def test_a_log_ignores_a_repeated_write_and_expires_as_one(backend):
    soon, later = now_ms() + 3000, now_ms() + HOUR
    appends = [(2, soon, b"a"), (2, soon, b"again"), (10, soon, b"b"), (9, soon, b"late"), (11, later, b"c")]
    await apply(backend, [*(Append("log", *entry) for entry in appends), Append("brief", 1, soon, b"a")])
    assert await backend.read_log("t", "log", 2, 1) == [(10, b"b")]

    async def expired():
        return not await backend.read_log("t", "brief", 0, 9)

    await until(expired)
    assert await backend.read_log("t", "log", 0, 9) == [(2, b"a"), (10, b"b"), (11, b"c")]
    await apply(backend, [Delete("log")])
    assert await backend.read_log("t", "log", 0, 9) == []


async def test_a_notice_reaches_another_connection_unless_its_transaction_failed(backend, store_url):
    async with contextlib.aclosing(open_backend(store_url)) as other, contextlib.aclosing(other.subscribe()) as notices:
        assert await anext(notices) is None
        await apply(backend, [Publish("unsent")], Guard("a", ANY))
        await apply(backend, [Publish("first"), Publish("second")])
        assert [await anext(notices), await anext(notices)] == ["first", "second"]


async def test_a_lease_goes_to_one_taker_and_only_from_the_holder_that_it_names(backend):
    first, last = "0" * 12, "f" * 12
    for name, holder in {"a": first, "b": first, "c": last, "lapsed": NOBODY, "ended": last}.items():
        assert await backend.set_lease(name, holder, held_by=None)
    await backend.set_lease("later", NOBODY, seconds=60)
    await backend.end_lease("ended")
    assert await backend.count_leases() == {first: 2, last: 1, NOBODY: 1}
    assert [await backend.list_leases(holder, 1) for holder in (first, last, NOBODY)] == [["a"], ["c"], ["lapsed"]]
    for name, held_by in [("a", last), ("a", NOBODY), ("a", None), ("later", NOBODY), ("ended", last)]:
        assert not await backend.set_lease(name, last, held_by=held_by)
    for name, held_by in [("lapsed", NOBODY), ("a", first)]:
        taken = await asyncio.gather(*(backend.set_lease(name, f"{n + 1:012}", held_by=held_by) for n in range(5)))
        assert taken.count(True) == 1
        assert name in await backend.list_leases(f"{taken.index(True) + 1:012}", 9)


async def test_random_transactions_agree_with_a_dictionary(backend):
    chance, model = random.Random(1), {}
    for step in range(400):
        guarded, key = chance.choices("abcd", k=2)
        expected, state = chance.choice([None, ANY, "x", "y"]), chance.choice("xy")
        holds = guarded in model if expected == ANY else getattr(model.get(guarded), "state", None) == expected
        put = Row(state, b"%d" % step) if chance.random() < 0.7 else None
        changes = row(key, state=state, data=put.data) if put else [Delete(key)]
        assert await apply(backend, changes, Guard(guarded, expected)) == holds
        if holds:
            model = {name: kept for name, kept in (model | {key: put}).items() if kept}
        assert await backend.read([("t", name) for name in "abcd"]) == [model.get(name) for name in "abcd"]
