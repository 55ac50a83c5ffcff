"""No team fills the store for the others."""

import pytest
from redis import Redis

from tests.history.gateways import Conversation
from tests.support.api_calls import incompressible_text
from tests.support.client import KEY, OTHER_KEY, user
from tests.support.engine import Answer
from tests.support.processes import until


async def fill(*replicas, size):
    """Stores turns until one is refused. Returns them, and the refusal."""
    made = []
    for step in range(1000):
        reply = await replicas[step % len(replicas)].ask(input=incompressible_text(step, size))
        if reply.status_code != 200:
            return made, reply
        made.append(reply.json())
    raise AssertionError("nothing was refused")


async def test_a_team_at_its_quota_stores_nothing_more_until_it_deletes(start_asgi_gateway, engine):
    tenant = {"team": {"keys": [KEY], "max_storage": 300_000}, "others": {"keys": [OTHER_KEY]}}
    one, two = [await start_asgi_gateway(api_key=[], tenant=tenant) for _ in range(2)]
    talk = await Conversation.start(one)
    made, refusal = await fill(one, two, size=20_000)
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (429, "false")
    assert refusal.json()["error"]["code"] == "storage_quota_exceeded"
    assert len(engine.requests) == len(made) and 250_000 < await one.store.catalog.bytes_of("team") <= 300_000

    large = incompressible_text("large", 30_000)
    for path in (f"{talk.path}/items", "/v1/conversations"):
        assert (await one.post(path, json={"items": [user(large)]})).status_code == 429
    await one.refused(429, input=large, background=True)
    await one.create(input=large, store=False)
    two.headers["authorization"] = f"Bearer {OTHER_KEY}"
    await two.create(input=large)

    for response in made[:3]:
        await one.ok("DELETE", f"/v1/responses/{response['id']}")
    await one.create(input=large)


async def test_a_request_counts_for_all_that_it_would_add_and_no_more(start_asgi_gateway):
    tenant = {"team": {"keys": [KEY], "max_storage": 1_000_000}}
    warm, cold = [await start_asgi_gateway(api_key=[], tenant=tenant) for _ in range(2)]
    items = [user(incompressible_text(step, 10_000)) for step in range(90)]
    await warm.create(input=items)
    await cold.create(input=[*items, user("More.")])
    for step in range(10):
        await warm.ask(input="a", instructions=incompressible_text(f"rules {step}", 300_000))
    assert 800_000 < await warm.store.catalog.bytes_of("team") <= 1_000_000


async def test_a_background_turns_events_count_until_they_expire(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway(event_retention=2)
    engine.will(Answer([incompressible_text(0, 20_000)]))
    await gateway.stream_to_end(input="a", background=True)

    async def holds(least, most):
        return least < await gateway.store.catalog.bytes_of("team") < most

    await until(lambda: holds(20_000, 100_000))
    await until(lambda: holds(10_000, 15_000))


@pytest.mark.parametrize("store_kind", ["redis"])
@pytest.mark.parametrize("keys", [[f"team:{KEY}", f"others:{OTHER_KEY}"], [], [f"team:{KEY}"]])
async def test_by_default_a_team_leaves_room_for_any_others(start_asgi_gateway, store_url, keys):
    with Redis.from_url(store_url) as redis:
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 6_000_000)
    gateway, other = await start_asgi_gateway(api_key=keys), {"authorization": f"Bearer {OTHER_KEY}"}
    if not keys:
        await gateway.ok("POST", "/v1/conversations", headers=other)
    made, refusal = await fill(gateway, size=100_000)
    assert len(made) > 40
    if len(keys) == 1:
        assert refusal.json()["error"]["code"] == "store_full"
    else:
        assert refusal.json()["error"]["code"] == "storage_quota_exceeded"
        gateway.headers.update(other)
        await gateway.create(input=incompressible_text("other", 100_000))
        assert (await gateway.refused(503, input=incompressible_text("more", 6_000_000)))["code"] == "store_full"
