"""The backends mean the same by every operation."""

import asyncio
import contextlib
import random

import pytest

from proxy.store.backend import (
    ANY,
    NEVER,
    NOBODY,
    ROW_OVERHEAD,
    SHARED_SIZE,
    VERSION,
    AddMember,
    Append,
    Delete,
    Guard,
    Head,
    Increment,
    Key,
    Publish,
    Put,
    Release,
    RemoveMember,
    Renew,
    Row,
    SetState,
    Share,
    Step,
    Transaction,
    holder_number,
    now_ms,
)
from proxy.store.store import open_backend
from tests.support.processes import until
from tests.support.redis_deployments import ClusterGroup
from tests.support.store_contents import everything

HOUR = 3_600_000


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


async def test_a_log_that_has_expired_starts_afresh(backend):
    await apply(backend, [Append("log", 5, now_ms() + 100, b"old")])

    async def has_expired():
        return await backend.log_expiry("t", "log") is None

    await until(has_expired)
    await apply(backend, [Append("log", 1, later := now_ms() + HOUR, b"new")])
    assert await backend.read_log("t", "log", 0, 9) == [(1, b"new")]
    assert await backend.log_expiry("t", "log") == pytest.approx(later, abs=5000)


async def test_every_lease_is_read_as_its_number(backend):
    await backend.set_lease("held", "f" * 12)
    await backend.set_lease("later", NOBODY, seconds=60)
    lapses = pytest.approx(now_ms() + 60_000, abs=5000)
    assert await backend.read_leases() == {"held": holder_number("f" * 12), "later": lapses}


async def test_a_head_has_the_size_and_the_expiry(backend):
    later = now_ms() + HOUR
    await apply(backend, [Put("a", "s", "p", "u v", b"12345"), Renew("a", later), Put("b"), Renew("b", NEVER)])
    await apply(backend, [SetState("absent", "s"), Renew("b", later)])
    keys = [("t", "a"), ("t", "absent"), ("t", "b"), ("t", "a")]
    assert await backend.heads(keys) == [head := Head("s", "u v", 5, later), None, Head("", "", 0, NEVER), head]
    assert (await backend.sizes(keys), await backend.heads([])) == ([5, 0, 0, 5], [])


async def test_a_walk_ends_early_at_a_size_or_a_checkpoint(backend):
    await apply(backend, [*row("a"), *row("b", "a", state="mark", data=b"12345"), *row("c", "b", data=b"123")])

    async def walk(**limits):
        found = await backend.walk("t", "c", (), **limits)
        return "".join(key for key, _ in found.rows), found.rest

    assert [await walk(max_bytes=3), await walk(max_bytes=4)] == [("c", "b"), ("cb", "a")]
    assert [await walk(max_row=4), await walk(max_row=5)] == [("c", "b"), ("cba", "")]
    assert await walk(checkpoint="mark") == ("cb", "a")


async def test_a_shared_row_is_kept_once_and_goes_with_the_last_that_uses_it(backend):
    pieces = [Share("x", data=b"first"), Share("y", data=b"yy"), Share("list", "", "x y x")]
    await apply(backend, [*pieces, Share("one", uses="list")])
    await apply(backend, [Share("x", data=b"second"), *pieces, Share("two", uses="x"), Share("one", uses="list y")])
    keys = [("t", key) for key in ("x", "y", "list", "one", SHARED_SIZE)]
    assert await backend.read(keys) == [
        Row(data=b"first", number=2),
        Row(data=b"yy", number=2),
        Row(uses="x y", number=1),
        Row(uses="list y"),
        Row(number=7 + 5 * ROW_OVERHEAD),
    ]
    assert {head.expires for head in await backend.heads(keys)} == {NEVER}
    await apply(backend, [Release("x"), Release("absent"), Release("one"), Release("one")])
    assert await present(backend, "x", "y", "list", "one", "two") == ["x", "two"]
    assert await backend.read([("t", SHARED_SIZE)]) == [Row(number=5 + 2 * ROW_OVERHEAD)]
    await apply(backend, [Release("two")])
    assert await everything(backend) == {}


async def test_an_index_is_in_the_order_of_its_bytes(backend):
    members = ["0", "A", "B-", "Ba", "_", "a", "a b", "b"]
    await apply(backend, [AddMember(member, ["all"]) for member in members[::-1] * 2])
    await apply(backend, [AddMember("a", ["some", "none"]), RemoveMember("a", ["none", "absent"])])
    keys = [("t", "all"), ("t", "none"), ("t", "some"), ("other", "all")]
    assert await backend.read_indexes(keys, 99) == [members, [], ["a"], []]
    assert await backend.read_indexes(keys, 2, above="A", below="b") == [["B-", "Ba"], [], ["a"], []]
    assert await backend.read_indexes(keys, 2, above="a", below="b", reverse=True) == [["a b"], [], [], []]
    assert await backend.read_indexes(keys[:1], 3, reverse=True) == [["b", "a b", "a"]]


async def check_first_steps(backend):
    await backend.apply("one", Transaction(row("there")))
    skipped = Step("one", row("skipped"), [Guard("there", None)], optional=True)
    made = Step("two", row("made", data=b"its own"), [Guard("there", None)])
    assert await backend.apply("t", Transaction(row("a", data=b"mine"), first=[skipped, made]))
    assert not await backend.apply("t", Transaction(row("b"), first=[Step("one", row("b"), [Guard("there", None)])]))
    keys = [("one", "skipped"), ("two", "made"), ("t", "a"), ("one", "b"), ("t", "b")]
    assert await backend.read(keys) == [None, Row("s", b"its own"), Row("s", b"mine"), None, None]


async def check_scan(backend):
    keys = {Key(f"p{n % 7}.x", f"k{n}.{n}", ("row", "log", "index")[n % 3]) for n in range(1800)}
    later = now_ms() + HOUR
    writes = {
        "row": row,
        "log": lambda key: [Append(key, end, later, b"") for end in (1, 2)],
        "index": lambda key: [AddMember(member, [key]) for member in "ab"],
    }
    for partition in {at.partition for at in keys}:
        own = [write for at in keys if at.partition == partition for write in writes[at.kind](at.key)]
        await backend.apply(partition, Transaction(own))
    await backend.set_lease("no key", NOBODY)
    pages = [page async for page in backend.scan()]
    assert {key for page in pages for key in page} == keys and max(map(len, pages)) <= 500


async def test_first_steps_are_made_unless_their_guards_fail(backend):
    await check_first_steps(backend)


async def test_on_one_server_no_step_is_made_unless_the_transaction_is(backend):
    assert not await backend.apply("t", Transaction(row("a"), [Guard("a", ANY)], first=[Step("one", row("a"))]))
    assert await everything(backend) == {}


async def test_a_scan_finds_every_row_log_and_index(backend):
    await check_scan(backend)


async def test_a_cluster_scans_every_node_and_makes_first_steps(tmp_path, certificate):
    with ClusterGroup(tmp_path, certificate) as cluster:
        async with contextlib.aclosing(open_backend(cluster.url)) as backend:
            await check_scan(backend)
            await check_first_steps(backend)
            assert list(await backend.read_leases()) == ["no key"]


def random_transaction(chance, start):
    """It keeps to the rules: a new row is renewed, and a shared row uses only those that are there."""

    def key():
        return chance.choice("abcdef")

    def later():
        return chance.choice([start + HOUR * chance.randint(1, 50), NEVER])

    def data():
        return chance.randbytes(chance.choice([0, 3, 3000]))

    def some_writes():
        name, indexes = key(), chance.sample(["i", "j", "k"], 2)
        pieces = chance.sample(["s1", "s2", "s3", "s4"], 2)
        parent = chance.choice(["", chr(ord(name) + 1)])  # So that no walk goes round in a circle.
        put = Put(name, chance.choice(["", "x", "é\"'"]), parent, f" {key()}", data())
        return chance.choice(
            [
                [put, Renew(name, later())],
                [put, SetState(name, "y"), Renew(name, later())],
                [Increment(name, 1), Increment(name, 1), put, Renew(name, later())],
                [SetState(name, "x")],
                [Renew(name, later())],
                [Delete(name)],
                [Increment(name, chance.randint(-3, 3), data()), Renew(name, later())],
                [*(Share(piece, data=data()) for piece in pieces), Share(f"h{name}", "p", " ".join(pieces))],
                [Release(chance.choice([f"h{name}", pieces[0]]))],
                [AddMember(name, indexes)],
                [RemoveMember(name, indexes)],
                [Append("log", chance.randint(1, 30), start + HOUR, data())],
                [Delete("log")],
            ]
        )

    def writes():
        return [write for _ in range(chance.randint(0, 3)) for write in some_writes()]

    def guards():
        return [Guard(key(), chance.choice([None, ANY, ANY, "x"]))] if chance.random() < 0.4 else []

    first = [Step(chance.choice("tu"), writes(), guards(), chance.random() < 0.5) for _ in range(chance.randint(0, 2))]
    return Transaction(writes(), guards(), first=first)


@pytest.mark.parametrize("seed", range(2))
async def test_the_backends_agree_on_random_transactions(volatile_redis, sqlite_url, postgres_url, seed):
    chance, start = random.Random(seed), now_ms()
    async with contextlib.AsyncExitStack() as stack:
        urls = volatile_redis.url, sqlite_url, postgres_url
        backends = [await stack.enter_async_context(contextlib.aclosing(open_backend(url))) for url in urls]

        async def outcome(backend, transactions):
            applied = [await backend.apply("t", transaction) for transaction in transactions]
            walk = await backend.walk("t", "a", ["f"], max_bytes=5000, max_row=2000, checkpoint="x")
            return applied, await everything(backend), [key for key, _ in walk.rows], walk.stop, walk.rest

        for _ in range(40):
            transactions = [random_transaction(chance, start) for _ in range(5)]
            first, *others = [await outcome(backend, transactions) for backend in backends]
            assert others == [first, first], transactions
