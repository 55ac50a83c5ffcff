"""Gateways whose teams have limits, and what their store says of them."""

from proxy import Settings, create_app
from proxy.settings import Budget
from proxy.store import quota, turn_counts
from tests.support.client import KEY, OTHER_KEY
from tests.support.processes import until


def teams(**policy):
    """`team`, which has these limits, and `others`, which has none."""
    return {"team": {"keys": [KEY], **policy}, "others": {"keys": [OTHER_KEY]}}


async def serve_teams(serve_app, engine, store_url, tenant, **settings):
    """Serves a gateway in this process. Its client has the `Gateway` as `inside`, and its `store`."""
    settings |= {"store": store_url, "upstream": [engine.url], "drain_timeout": 0}
    app = create_app(Settings(tenant=tenant, **settings))
    client = await serve_app(app)
    client.inside, client.store = app.gateway, app.gateway.store
    client.change_teams = lambda changed: app.gateway.settings.update(Settings(tenant=changed, **settings))
    await until(app.gateway.fleet.is_discovered)
    return client


async def tokens_charged(gateway):
    """The tokens that count against `team` now."""
    budget = Budget(tokens_per_minute=1)
    uses = await quota.read_use(gateway.store.backend, "team", {quota.TEAM: budget}, quota.clock())
    least, most = 0, 2**24
    while least < most:
        middle = (least + most + 1) // 2
        is_reached = await quota.seconds_to_wait(gateway.store.backend, "team", quota.TEAM, uses[quota.TEAM], middle)
        least, most = (middle, most) if is_reached else (least, middle - 1)
    return least


async def turns_counted(gateway):
    """The turns of `team` that the store counts."""
    (counts,) = await turn_counts.read(gateway.store.backend, ["team"])
    return sum(counts.values())
