"""`responses-gateway migrate`: between every two kinds of store, after a break, and where it has to refuse."""

import asyncio
import base64
import contextlib
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from redis import Redis

from proxy.cli.migrate import command, ledger, main, mirror
from proxy.cli.migrate.ledger import Refusal
from proxy.cli.migrate.mirror import HOUSEKEEPING, Mirror
from proxy.settings import SettingsError
from proxy.store.backend import (
    NEVER,
    NOBODY,
    AddMember,
    Append,
    Delete,
    Increment,
    Put,
    Release,
    RemoveMember,
    Renew,
    Share,
    StoreError,
    Transaction,
    now_ms,
)
from tests.store.test_format import into_sqlite
from tests.support.client import KEY, after, user
from tests.support.engine import Answer, thought
from tests.support.postgres import PASSWORD
from tests.support.processes import free_port, until
from tests.support.store_contents import everything
from tests.support.streams import stream_path

HOUR = 3_600_000
WORKER = "0123456789ab"


@pytest.fixture
def url_of(request):
    """Gives the URL of this test's own store of a kind."""
    fixture = request.getfixturevalue
    return lambda kind: fixture("volatile_redis").url if kind == "redis" else fixture(f"{kind}_url")


@pytest.fixture
async def source(opened, tmp_path):
    await fill(backend := opened(f"sqlite:///{tmp_path}/source.db"))
    return backend


@pytest.fixture
def target(opened, sqlite_url):
    return opened(sqlite_url)


@pytest.fixture
def small_pages(monkeypatch):
    for name, value in {"_PAGE_BYTES": 2500, "_MEMBERS": 4, "_LOG_ENTRIES": 2}.items():
        monkeypatch.setattr(mirror, name, value)


async def fill(backend):
    soon, noise = now_ms() + HOUR, random.Random(0).randbytes
    # The parent expires before its child, which copying must not change.
    tree = [Put("parent", "s", data=noise(2000)), Renew("parent", soon), Put("child"), Renew("child", soon + HOUR)]
    tree += [Put("child", "t", "parent", "parent", noise(3000)), Increment("n", 7, b"counted"), Renew("n", NEVER)]
    tree += [Append(log, end, soon, noise(9)) for log in ("log", "gone", "other") for end in (1, 2, 5, 9)]
    await backend.apply("tree", Transaction(tree))
    await backend.apply("pool", Transaction([Share("x", data=b"x"), Share("one", uses="x"), Share("two", "p", "x")]))
    members = [*(AddMember(f"m{n:02}", ["all"]) for n in range(0, 24, 2)), AddMember("m", ["gone"])]
    await backend.apply("catalog", Transaction(members))
    await backend.apply("secrets", Transaction([Put("current", data=b"key"), Renew("current", NEVER)]))
    for name, holder, seconds in [("held", WORKER, 0), ("lapsed", NOBODY, 0), ("later", NOBODY, 600)]:
        await backend.set_lease(name, holder, seconds=seconds)


async def change(backend):
    soon = now_ms() + HOUR
    tree = [Delete("parent"), Put("child", "deleted"), Increment("n", 1), Put("new"), Renew("new", soon)]
    tree += [Delete("gone"), Append("log", 10, soon, b"more"), Delete("other"), Append("other", 1, soon, b"anew")]
    await backend.apply("tree", Transaction(tree))
    await backend.apply("pool", Transaction([Release("one")]))
    members = [*(RemoveMember(f"m{n:02}", ["all"]) for n in range(4, 16)), *(AddMember(m, ["all"]) for m in "az")]
    await backend.apply("catalog", Transaction([*members, RemoveMember("m", ["gone"])]))
    await backend.end_lease("held")
    await backend.set_lease("lapsed", WORKER)


async def holdings(backend):
    found = {key: value for key, value in (await everything(backend)).items() if key.partition != ledger.PARTITION}
    return found, set(await backend.read_leases()), await backend.count_leases()


async def migrate(*words):
    return await asyncio.to_thread(main, list(words))


@pytest.mark.parametrize("kinds", list(itertools.permutations(["redis", "sqlite", "postgres"], 2)), ids="-to-".join)
async def test_the_target_becomes_what_the_source_is_and_follows_its_changes(opened, url_of, small_pages, kinds):
    source, target = (opened(url_of(kind)) for kind in kinds)
    for step in (fill, change):
        await step(source)
        expected = await holdings(source)
        assert (await Mirror(source, target).run()).changes
        assert await holdings(target) == expected == await holdings(source)
        assert await target.log_expiry("tree", "log") == pytest.approx(now_ms() + HOUR, abs=60_000)
    assert (await Mirror(source, target).run()).changes == 0


@pytest.mark.parametrize("lands", [False, True])
async def test_a_break_at_any_write_is_made_good_even_if_the_source_changes(opened, tmp_path, small_pages, lands):
    for writes_left in itertools.count():
        source, target = (opened(f"sqlite:///{tmp_path}/{name}{writes_left}.db") for name in ("source", "target"))
        await fill(source)

        async def breaking(*arguments, real=target.apply, left=itertools.count(writes_left, -1)):  # noqa: B008
            if next(left) > 0:
                return await real(*arguments)
            if lands:
                await real(*arguments)
            raise StoreError("broken", in_doubt=True)

        target.apply = breaking
        with contextlib.suppress(StoreError):
            await Mirror(source, target).run()
            break
        del target.apply
        await change(source)
        await Mirror(source, target).run()
        assert await holdings(target) == await holdings(source)
    assert writes_left > 15


async def test_a_source_that_is_in_use_is_not_called_done(source, target):
    real = source.read_leases

    async def changing_meanwhile():
        source.read_leases = real
        await change(source)
        return await real()

    source.read_leases = changing_meanwhile
    with pytest.raises(Refusal, match="source changed"):
        await Mirror(source, target).run()
    await Mirror(source, target).run()
    assert await holdings(target) == await holdings(source)


async def refused(source, target, why):
    before = await holdings(source), await holdings(target)
    with pytest.raises(Refusal, match=why):
        await Mirror(source, target).run()
    assert (await holdings(source), await holdings(target)) == before


async def test_a_target_with_records_of_its_own_is_left_alone(source, target):
    await target.apply("own", Transaction([Put("a"), Renew("a", NEVER)]))
    await refused(source, target, "not empty")


async def test_a_store_is_not_copied_onto_itself_nor_back_nor_from_another(source, target, opened, tmp_path):
    await refused(source, opened(f"sqlite:///{tmp_path}/../{tmp_path.name}/source.db"), "the source itself")
    await Mirror(source, target).run()
    await refused(target, source, "not empty")
    await refused(opened(f"sqlite:///{tmp_path}/empty.db"), target, "not empty")


async def test_a_source_that_loses_its_data_midway_does_not_empty_the_target(opened, volatile_redis, target):
    await fill(source := opened(volatile_redis.url))
    copy, real = Mirror(source, target), source.read_leases
    await Mirror(source, target).run()
    expected = await everything(target)

    async def losing_all():
        leases = await real()
        with Redis.from_url(volatile_redis.url) as redis:
            redis.flushall()
        return leases

    source.read_leases = losing_all
    with pytest.raises(Refusal, match="lost its data"):
        await copy.run()
    assert (await everything(target)).keys() == expected.keys()


async def test_of_two_runs_at_once_the_earlier_stops(source, target):
    earlier, later = ledger.Ledger(source, target), ledger.Ledger(source, target)
    with contextlib.closing(earlier), contextlib.closing(later):
        for each in (earlier, later):
            await each.load()
            await each.begin()
        with pytest.raises(Refusal, match="another migration"):
            await earlier.add([1])


@pytest.mark.parametrize("store_kind", ["redis"])
async def test_a_gateway_goes_on_from_a_copy(start_asgi_gateway, store_url, postgres_url, engine, capsys, monkeypatch):
    old = await start_asgi_gateway()
    engine.default = Answer([thought("Hidden."), "ok"])
    first = await old.create(input="a", instructions="Rule. " * 200, include=["reasoning.encrypted_content"])
    talk = await old.ok("POST", "/v1/conversations", json={"items": [user("A replay. " * 1000)]})
    events = await old.all_events(input="b", background=True, **after(first))
    monkeypatch.setattr(command, "_REPORT_SECONDS", 0.001)

    async def is_done():  # The old gateway is still tidying up after its turns, which a run may see as a change.
        return await migrate("--from", store_url, "--to", postgres_url) == 0

    await until(is_done)
    printed = capsys.readouterr()
    assert "Copying: " in printed.err and "Done: " in printed.out and PASSWORD not in printed.err

    new = await start_asgi_gateway(store=postgres_url)
    assert await new.retrieve(first) == first
    assert await new.all_events(stream_path(events[0]["response"])) == events
    assert await new.store.catalog.bytes_of("team") > 0
    await new.create(input="c", conversation=talk["id"])
    assert engine.said[0][1].startswith("A replay. " * 1000)
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": first["output"][0]["encrypted_content"]}
    await new.create(input=[user("a"), sealed, first["output"][1], user("d")], store=False)
    assert "Hidden." in json.dumps(engine.last["messages"])


@pytest.mark.parametrize("use", ["a turn", "a deletion"])
async def test_what_a_gateway_did_on_the_target_is_never_undone(start_gateway, opened, tmp_path, sqlite_url, use):
    async with start_gateway(store=(old_url := f"sqlite:///{tmp_path}/old.db")) as old:
        response = await old.create(input="a")
        old.server.kill()
    assert await migrate("--from", old_url, "--to", sqlite_url) == 0
    async with start_gateway() as new:
        await (new.create(input="b") if use == "a turn" else new.ok("DELETE", f"/v1/responses/{response['id']}"))
        new.server.kill()
    await refused(opened(old_url), opened(sqlite_url), "has used the target")


async def test_the_targets_own_secret_is_kept_and_the_sources_seals(source, target):
    for partition in HOUSEKEEPING:
        await target.apply(
            partition, Transaction([Put("current"), Put("own"), *(Renew(k, NEVER) for k in ("current", "own"))])
        )
    await Mirror(source, target).run()
    current, own, beat = await target.read([("secrets", "current"), ("secrets", "own"), ("workers", "own")])
    assert (current.data, bool(own), beat) == (b"key", True, None)


async def test_the_first_format_opens_on_postgres(start_gateway, sqlite_url, postgres_url):
    sample = json.loads((Path(__file__).parents[1] / "store/samples/format_1.json").read_text())
    for record in (*sample["rows"], *sample["logs"]):
        record["data"] = base64.b64decode(record["data"])
    into_sqlite(sqlite_url, sample, now_ms() + HOUR)
    assert await migrate("--from", sqlite_url, "--to", postgres_url) == 0
    async with start_gateway("--api-key", f"team:{KEY}", store=postgres_url) as gateway:
        for response in sample["held"]["responses"]:
            assert (await gateway.retrieve(response)).items() >= response.items()
        assert (
            await gateway.all_events(stream_path(sample["held"]["events"][0]["response"])) == sample["held"]["events"]
        )


async def test_the_command_takes_both_stores_from_variables(source, target, sqlite_url):
    variables = {"RG_STORE": f"sqlite:///{source.path}", "RG_MIGRATE_TO": sqlite_url}
    run = [sys.executable, "-m", "proxy", "migrate"]
    done = await asyncio.to_thread(subprocess.run, run, env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and done.stdout.startswith("Done: 13 keys read")
    assert await holdings(target) == await holdings(source)


async def test_a_store_that_is_away_or_full_is_one_line(source, volatile_redis, capsys):
    with Redis.from_url(volatile_redis.url) as redis:
        redis.config_set("maxmemory", 1)
    for url, words in [(f"postgresql://u:hunter@127.0.0.1:{free_port()}/d", "failed"), (volatile_redis.url, "is full")]:
        assert await migrate("--from", f"sqlite:///{source.path}", "--to", url) == 1
        printed = capsys.readouterr().err
        assert f"the target {words}" in printed.splitlines()[-1] and "hunter" not in printed


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--from sqlite:///{0}/a.db", "name the target"),
        ("--from sqlite:///{0}/a.db --to mysql://u:hunter@h", "--to: give a URL"),
        ("--from sqlite:///{0}/a.db --to sqlite:///{0}/b.db", "there is no store at"),
    ],
)
def test_a_bad_command_line_creates_nothing(tmp_path, words, complaint):
    with pytest.raises(SettingsError, match=complaint):
        main(words.format(tmp_path).split())
    assert not list(tmp_path.iterdir())
