import contextlib

import pytest

from proxy import Settings, create_app
from tests.admin.operator import ADMIN_KEY, TEAMS, Operator
from tests.support.processes import until


@pytest.fixture
async def start(serve_app, engine, store_url):
    """Serves a gateway with an admin key. Its client has the `Gateway` as `inside`, and an `Operator` as `admin`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**changes):
            settings = {"store": store_url, "upstream": [engine.url], "drain_timeout": 0, "tenant": TEAMS}
            settings |= {"admin_key": ADMIN_KEY, "tenant_header": "x-user"} | changes
            app = create_app(Settings(**settings))
            client = await serve_app(app)
            client.inside, client.store = app.gateway, app.gateway.store
            client.admin = await stack.enter_async_context(Operator(client.url))
            client.reload = lambda **more: app.gateway.settings.update(Settings(**settings | more))
            await until(app.gateway.fleet.is_discovered)
            return client

        yield start


@pytest.fixture
async def gateway(start):
    return await start()
