"""Fixtures for every folder. Those named `shared_` last for the whole run, and the others for one test."""

# ruff: noqa: E402

import asyncio
import contextlib
import gc
import socket
import threading

import httpx
import pytest
import uvicorn

pytest.register_assert_rewrite("tests.support")

from proxy import Settings, create_app
from proxy.store.store import open_backend
from tests.support.certificates import Certificate
from tests.support.client import KEY, OTHER_KEY, TENANT_FLAGS, Client, client_of
from tests.support.engine import ScriptedEngine
from tests.support.mcp_server import RecordingMcpServer
from tests.support.postgres import VOLATILE, PostgresServer
from tests.support.processes import GatewayServer, RedisServer, until

STORE_KINDS = ["redis", "sqlite", "postgres"]
ON_POSTGRES = (
    "tests/store/",
    "tests/admin/",
    "tests/background/test_background.py",
    "tests/edge/test_idempotency.py",
    "tests/history/test_chains.py",
    "tests/history/test_conversations.py",
    "tests/turn/test_tenant_turns.py",
)
"""Of the tests that run on each store, those that run on PostgreSQL too. All of them would take too long."""
NOT_ON_POSTGRES = ("tests/store/test_format.py", "tests/store/test_full_store.py")
"""These work on a store's own files or limits. tests/cli/test_migrate.py and test_postgres.py stand in for them."""


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        is_on_postgres = "postgres" in (chosen.get("store_kind"), chosen.get("shared_replicas"))
        return not is_on_postgres or (
            item.nodeid.startswith(ON_POSTGRES) and not item.nodeid.startswith(NOT_ON_POSTGRES)
        )

    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # What has been imported is not looked at again, which keeps `collect_garbage` quick.


@pytest.fixture(autouse=True)
def collect_garbage():
    """Collects after each test, so that the warning of an unclosed socket fails that test or the next."""
    yield
    gc.collect()


# Engines and other servers that a gateway calls


@pytest.fixture(scope="session")
def shared_engine():
    """The scripted engine behind the shared gateways. Tests ask for `engine`, which resets it."""
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """The shared scripted engine, with no script and no record of earlier requests."""
    shared_engine.reset()
    return shared_engine


@pytest.fixture
def start_engine():
    """Starts a scripted engine of this test's own, which serves the models that are named, or `m`."""
    with contextlib.ExitStack() as stack:
        yield lambda *models, **options: stack.enter_context(ScriptedEngine(models or ("m",), **options))


@pytest.fixture
def three_engines(start_engine):
    """Three scripted engines of this test's own, which all serve `m`."""
    return [start_engine() for _ in range(3)]


@pytest.fixture
def resume_event():
    """An event to put among an Answer's steps. The engine pauses there until the test sets it."""
    return threading.Event()


@pytest.fixture(scope="session")
def shared_mcp_server():
    """The MCP server that the shared replicas may call. Tests ask for `mcp_server`, which resets it."""
    with contextlib.closing(RecordingMcpServer()) as server:
        yield server


@pytest.fixture
def mcp_server(shared_mcp_server):
    """The shared MCP server, with no record of earlier calls."""
    shared_mcp_server.reset()
    return shared_mcp_server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A TLS certificate for the loopback host, and the authority that signed it."""
    return Certificate(tmp_path_factory.mktemp("tls"))


# Stores


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    """The Redis server behind the shared gateways."""
    with RedisServer(tmp_path_factory.mktemp("redis"), "--appendonly", "no") as server:
        yield server


@pytest.fixture
def durable_redis(tmp_path):
    """A Redis server of this test's own, whose data survives a kill and a restart."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def volatile_redis(tmp_path):
    """A Redis server of this test's own, which never waits for the disk and loses its data when it stops."""
    with RedisServer(tmp_path, "--appendonly", "no") as server:
        yield server


@pytest.fixture(scope="session")
def shared_postgres():
    """The PostgreSQL server on which tests get their databases. It never waits for the disk."""
    with PostgresServer(*VOLATILE) as server:
        yield server


@pytest.fixture
def postgres_url(shared_postgres):
    """The URL of this test's own PostgreSQL database."""
    yield (url := shared_postgres.new_database())
    shared_postgres.drop_database(url)


@pytest.fixture
def sqlite_url(tmp_path):
    """The URL of this test's own SQLite store."""
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(params=STORE_KINDS)
def store_kind(request):
    """The name of each kind of store in turn."""
    return request.param


@pytest.fixture
def store_url(request, store_kind):
    """The URL of this test's own store, of each kind in turn."""
    if store_kind == "redis":
        return request.getfixturevalue("volatile_redis").url
    return request.getfixturevalue(f"{store_kind}_url")


@pytest.fixture
async def opened():
    """Opens backends, which are closed when the test ends."""
    async with contextlib.AsyncExitStack() as stack:

        def open_one(url):
            stack.push_async_callback((backend := open_backend(url)).aclose)
            return backend

        yield open_one


# Gateways in processes of their own


@pytest.fixture(scope="session")
def shared_gateways(request, shared_engine, shared_redis, tmp_path_factory):
    """One gateway with default settings for each kind of store, started when first asked for."""
    with contextlib.ExitStack() as stack:
        started = {}

        def on(kind):
            if kind not in started:
                folder = tmp_path_factory.mktemp(kind)
                store = shared_redis.url if kind == "redis" else f"sqlite:///{folder}/store.db"
                if kind == "postgres":
                    store = request.getfixturevalue("shared_postgres").new_database()
                flags = ("--upstream", shared_engine.url, "--store", store)
                started[kind] = stack.enter_context(GatewayServer(folder, *flags))
            return started[kind]

        yield on


@pytest.fixture
async def gateway(engine, shared_gateways):
    """A client of the shared gateway on Redis."""
    async with Client(shared_gateways("redis").url) as client:
        yield client


@pytest.fixture
async def gateway_on_each_store(engine, shared_gateways, store_kind):
    """A client of the shared gateway on each kind of store in turn."""
    async with Client(shared_gateways(store_kind).url) as client:
        yield client


@pytest.fixture(params=["create", "stream_to_end"])
def create_response(gateway, request):
    """Creates a response on the shared gateway and returns it. The test runs with JSON, and then with a stream."""
    return getattr(gateway, request.param)


@pytest.fixture(scope="session", params=STORE_KINDS)
def shared_replicas(request, shared_engine, shared_mcp_server, tmp_path_factory):
    """A store's URL and the two gateways that use it, for each kind of store in turn."""
    folder = tmp_path_factory.mktemp("replicas")
    with contextlib.ExitStack() as stack:
        store = f"sqlite:///{folder}/store.db"
        if request.param == "redis":
            store = stack.enter_context(RedisServer(folder, "--appendonly", "no")).url
        elif request.param == "postgres":
            store = request.getfixturevalue("shared_postgres").new_database()
        flags = ("--upstream", shared_engine.url, "--store", store, "--mcp-allow", shared_mcp_server.allowed)
        flags += (*TENANT_FLAGS, "--log-level", "debug")
        tight = ("--mcp-timeout", 4, "--mcp-max-output", 1000, "--max-tool-calls", 3, "--heartbeat", 1)
        yield store, *(stack.enter_context(GatewayServer(folder, *flags, *more)) for more in ((), tight))


@pytest.fixture
async def replica_a(shared_replicas, engine):
    """A client of the first of two replicas on one store. It has the default limits."""
    async with client_of(shared_replicas[1]) as client:
        yield client


@pytest.fixture
async def replica_b(shared_replicas, engine):
    """A client of the second replica. It has a quick heartbeat and tight limits on tools."""
    async with client_of(shared_replicas[2]) as client:
        yield client


@pytest.fixture
def replica_store_url(shared_replicas):
    """The URL of the store that `replica_a` and `replica_b` share."""
    return shared_replicas[0]


@pytest.fixture
def start_gateway(engine, sqlite_url, tmp_path):
    """Starts a gateway process of this test's own. Returns its client, whose `server` is the process."""
    with contextlib.ExitStack() as stack:

        def start(*flags, engines=(engine,), store=sqlite_url, **options):
            upstreams = [word for each in engines for word in ("--upstream", getattr(each, "url", each))]
            server = stack.enter_context(GatewayServer(tmp_path, "--store", store, *upstreams, *flags, **options))
            return client_of(server)

        yield start


# Gateways in the test's process, which start sooner and can be looked into


@pytest.fixture
async def serve_app():
    """Serves an ASGI app on a socket, in the test's own loop. Returns its client, whose `stop()` shuts it down."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(app):
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", timeout_graceful_shutdown=1))
            server.capture_signals = contextlib.nullcontext
            running = asyncio.create_task(server.serve([listener]))

            async def stop():
                server.should_exit = True
                await running

            stack.push_async_callback(stop)
            await until(lambda: server.started or running.done())
            client = await stack.enter_async_context(Client(f"http://127.0.0.1:{listener.getsockname()[1]}"))
            client.stop = stop
            return client

        yield start


@pytest.fixture
def serve_gateway(serve_app, sqlite_url):
    """Serves a gateway on a socket, in front of the given engines. Returns its client once all have been probed."""

    async def start(*engines, **settings):
        upstream = [getattr(engine, "url", engine) for engine in engines]
        app = create_app(Settings(**{"store": sqlite_url, "drain_timeout": 0, "upstream": upstream} | settings))
        client = await serve_app(app)
        client.fleet, client.memory, client.cache = app.gateway.fleet, app.gateway.memory, app.gateway.cache
        client.scheduler, client.store = app.gateway.scheduler, app.gateway.store
        await until(client.fleet.is_discovered)
        return client

    return start


@pytest.fixture
async def start_asgi_gateway(engine, store_url):
    """Starts a gateway on `store_url`, with no socket. Returns its ASGI client, whose `store` is the gateway's."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            keys = [f"team:{KEY}", f"others:{OTHER_KEY}"]
            app = create_app(Settings(**{"upstream": [engine.url], "store": store_url, "api_key": keys} | settings))
            await stack.enter_async_context(app.lifespan())
            client = await stack.enter_async_context(Client("http://gateway", transport=httpx.ASGITransport(app)))
            client.store = app.gateway.store
            await client.store.checked.wait()
            return client

        yield start
