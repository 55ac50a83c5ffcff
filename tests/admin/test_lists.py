"""The lists of responses, conversations and usage."""

import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.admin.operator import ids_of, on_one_store, signed_on
from tests.support.client import OTHER_KEY
from tests.support.conversations import Conversation
from tests.support.engine import Answer, script_paused_answer
from tests.support.processes import until


async def test_a_row_says_whose_it_is_and_has_no_content(gateway):
    talk = await Conversation.start(gateway)
    response = await gateway.create(input="secret", user="app", safety_identifier="ada", conversation=talk.id)
    await gateway.create(input="secret", user="bo", conversation=talk.id)
    await signed_on(gateway, "zoë").create(input="secret", user="ignored")
    page = await gateway.admin.ok("GET", "/admin/responses?user=ada")
    assert page["data"][0].pop("bytes") > 0
    row = {"object": "response", "tenant": "team", "user": "ada", "model": "m", "status": "completed"}
    assert page["data"] == [row | {"id": response["id"], "created_at": response["created_at"]}]
    assert (page["object"], page["has_more"], {page["first_id"], page["last_id"]}) == ("list", False, {response["id"]})
    assert [row["user"] for row in await gateway.admin.rows(tenant="portal")] == ["zoë"]
    (row,) = await gateway.admin.rows("conversations", user="bo", model="m")
    assert (row["id"], row["users"], row["models"]) == (talk.id, ["ada", "bo"], ["m"])
    assert await gateway.admin.rows("conversations", status="completed") == []


async def test_any_filters_page_through_just_what_they_admit_while_rows_are_deleted(gateway, engine):
    chance, made = random.Random(0), []
    clients = {"team": gateway, "others": gateway.with_key(OTHER_KEY)}
    for _ in range(30):
        facts = {"tenant": chance.choice([*clients]), "user": chance.choice("abc"), "status": "completed"}
        if chance.random() < 0.3:
            facts["status"] = "incomplete"
            engine.will(Answer(["cut"], "length"))
        made.insert(0, ((await clients[facts["tenant"]].create(input="a", user=facts["user"]))["id"], facts))
    for _ in range(12):
        query = dict(chance.sample(sorted(chance.choice(made)[1].items()), chance.randrange(4)))
        expected, listed = [name for name, facts in made if facts.items() >= query.items()], []
        page = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = await gateway.admin.ok(
                "GET", "/admin/responses", params=query | {"limit": 3, "after": page["last_id"]}
            )
            listed += ids_of(*page["data"])
            if chance.random() < 0.3:
                await clients[page["data"][-1]["tenant"]].ok("DELETE", f"/v1/responses/{page['last_id']}")
                made = [each for each in made if each[0] != page["last_id"]]
        assert listed == expected


async def test_a_background_turn_is_listed_under_its_status_of_the_moment(gateway, engine):
    resume = script_paused_answer(engine, "half")
    response = await gateway.create(input="a", background=True)
    assert await until(lambda: gateway.admin.ids(status="in_progress")) == ids_of(response)
    resume.set()
    assert await until(lambda: gateway.admin.ids(status="completed")) == ids_of(response)


@on_one_store
async def test_a_period_is_given_in_seconds_dates_or_times(gateway):
    await gateway.create(input="a")
    between = time.time()
    second = await gateway.create(input="b")
    assert await gateway.admin.ids(since=between) == ids_of(second)
    assert second["id"] not in await gateway.admin.ids(until=between)
    moment = datetime.fromtimestamp(between, UTC)
    for text in (moment.isoformat(), f"{moment + timedelta(hours=2):%FT%T.%f}+02:00", f"{moment:%F %T.%f}"):
        assert ids_of(*(await gateway.admin.ok("GET", f"/admin/responses?since={text}"))["data"]) == ids_of(second)
    day = timedelta(days=1)
    for route in ("responses", "usage"):
        assert await gateway.admin.rows(route, since=moment.date(), until=moment.date())
        assert await gateway.admin.rows(route, since="0001-01-01", until="9999-12-31")
        assert not await gateway.admin.rows(route, since=moment.date() + 2 * day)
        assert not await gateway.admin.rows(route, until=f"{moment.date() - day}T00:00:00Z")


@on_one_store
@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("usr=ada", "usr"),
        ("user=a&user=b", "user"),
        ("status=done", "status"),
        ("since=yesterday", "since"),
        ("until=1800000000000", "until"),
        ("limit=0", "limit"),
        ("order=asc", "order"),
        ("after=nonsense", "after"),
        (f"after=resp_{'0' * 48}", "after"),
    ],
)
async def test_a_wrong_parameter_is_named(gateway, query, param):
    reply = await gateway.admin.get(f"/admin/responses?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


async def test_usage_has_a_row_for_each_user_at_once(gateway):
    for name, store in (("ada", True), ("ada", False), ("bo", True)):
        await gateway.create(input="a", user=name, store=store)
    (row,) = await gateway.admin.rows("usage", tenant="team", user="ada", model="m")
    assert row.pop("day") <= f"{datetime.now(UTC):%F}"
    counts = {"turns": 2, "input_tokens": 20, "cached_tokens": 0, "output_tokens": 10}
    assert row == {"tenant": "team", "user": "ada", "model": "m"} | counts
    assert len(await gateway.admin.rows("usage")) == 2 and not await gateway.admin.rows("usage", tenant="others")
