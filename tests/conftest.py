"""Fixtures for every folder. Those named `shared_` last for the whole run, and the others for one test."""

# ruff: noqa: E402

import asyncio
import contextlib
import socket
import threading

import httpx
import pytest
import uvicorn

pytest.register_assert_rewrite("tests.support")

from proxy import Settings, create_app
from tests.support.certificates import Certificate
from tests.support.client import KEY, KEYS, Client, client_of
from tests.support.engine import ScriptedEngine
from tests.support.mcp_server import ToolServer
from tests.support.processes import GatewayServer, RedisServer, until


@pytest.fixture(scope="session")
def shared_engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.reset()
    return shared_engine


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), "--appendonly", "no") as server:
        yield server


@pytest.fixture(scope="session")
def shared_gateways(shared_engine, shared_redis, tmp_path_factory):
    """One gateway with default settings for each kind of store, started when first asked for."""
    with contextlib.ExitStack() as stack:
        started = {}

        def on(kind):
            if kind not in started:
                folder = tmp_path_factory.mktemp(kind)
                store = shared_redis.url if kind == "redis" else f"sqlite:///{folder}/store.db"
                flags = ("--upstream", shared_engine.url, "--store", store)
                started[kind] = stack.enter_context(GatewayServer(folder, *flags))
            return started[kind]

        yield on


@pytest.fixture(params=["redis", "sqlite"])
def store_kind(request):
    return request.param


@pytest.fixture
async def gateway(engine, shared_gateways):
    """A client of the shared gateway on Redis."""
    async with Client(shared_gateways("redis").url) as client:
        yield client


@pytest.fixture
async def gateway_on_each_store(engine, shared_gateways, store_kind):
    async with Client(shared_gateways(store_kind).url) as client:
        yield client


@pytest.fixture
def redis(tmp_path):
    """This test's own Redis."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def store_url(request, store_kind, tmp_path):
    """This test's own store, of each kind in turn."""
    return request.getfixturevalue("volatile_redis").url if store_kind == "redis" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def launch(engine, tmp_path):
    """Starts a gateway of this test's own. Returns its client, whose `server` is the process."""
    with contextlib.ExitStack() as stack:

        def start(*flags, engines=(engine,), store=f"sqlite:///{tmp_path}/store.db", **options):
            upstreams = [word for each in engines for word in ("--upstream", getattr(each, "url", each))]
            server = stack.enter_context(GatewayServer(tmp_path, "--store", store, *upstreams, *flags, **options))
            client = Client(server.url)
            client.server = server
            return client

        yield start


@pytest.fixture(params=["create", "stream_to_end"])
def turn(gateway, request):
    """One turn, as JSON and then as a stream."""
    return getattr(gateway, request.param)


@pytest.fixture
def new_engine():
    with contextlib.ExitStack() as stack:
        yield lambda *models, **options: stack.enter_context(ScriptedEngine(models or ("m",), **options))


@pytest.fixture
def engines(new_engine):
    return [new_engine() for _ in range(3)]


@pytest.fixture
def gate():
    """A step of an Answer that holds the engine until it is set."""
    return threading.Event()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
async def serve():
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
def front(serve, sqlite_url):
    """A gateway in front of `engines`, in this process: quicker to start than `launch`. It has probed them all."""

    async def start(*engines, **settings):
        upstream = [getattr(engine, "url", engine) for engine in engines]
        app = create_app(Settings(**{"store": sqlite_url, "drain_timeout": 0, "upstream": upstream} | settings))
        client = await serve(app)
        client.fleet = app.gateway.services.fleet
        await until(client.fleet.is_settled)
        return client

    return start


@pytest.fixture(scope="session")
def shared_tool_server():
    with contextlib.closing(ToolServer()) as server:
        yield server


@pytest.fixture
def desk(shared_tool_server):
    shared_tool_server.reset()
    return shared_tool_server


@pytest.fixture(scope="session", params=["redis", "sqlite"])
def replicas(request, shared_engine, shared_tool_server, tmp_path_factory):
    """Two gateways on one store. The second has a quick heartbeat and tight limits on tools."""
    folder = tmp_path_factory.mktemp("replicas")
    with contextlib.ExitStack() as stack:
        store = f"sqlite:///{folder}/store.db"
        if request.param == "redis":
            store = stack.enter_context(RedisServer(folder, "--appendonly", "no")).url
        flags = (
            *KEYS,
            "--log-level",
            "debug",
            "--upstream",
            shared_engine.url,
            "--store",
            store,
            "--mcp-allow",
            shared_tool_server.allowed,
        )
        tight = ("--mcp-timeout", 4, "--mcp-max-output", 1000, "--max-tool-calls", 3, "--heartbeat", 1)
        yield store, *(stack.enter_context(GatewayServer(folder, *flags, *more)) for more in ((), tight))


@pytest.fixture
def store(replicas):
    return replicas[0]


@pytest.fixture
async def one(replicas, engine):
    async with client_of(replicas[1]) as client:
        yield client


@pytest.fixture
async def two(replicas, engine):
    async with client_of(replicas[2]) as client:
        yield client


@pytest.fixture
def volatile_redis(tmp_path):
    """These tests write a lot, and none restarts Redis to read it back."""
    with RedisServer(tmp_path, "--appendonly", "no") as server:
        yield server


@pytest.fixture
async def replica(engine, store_url):
    """Starts a gateway in this process, on the test's store. Returns its client, whose `store` is the gateway's."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            keys = [f"team:{KEY}", "others:other-key"]
            app = create_app(Settings(**{"upstream": [engine.url], "store": store_url, "api_key": keys} | settings))
            await stack.enter_async_context(app.lifespan())
            client = await stack.enter_async_context(Client("http://gateway", transport=httpx.ASGITransport(app)))
            client.store = app.gateway.services.store
            await client.store.checked.wait()
            return client

        yield start
