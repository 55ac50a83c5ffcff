"""Starts the servers of one measurement, each in a fresh folder, and stops them all at its end."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from bench.client import Client
from bench.peers import KEY, Peer
from bench.process import ROOT, Process, free_port, running
from bench.script import MODEL

GATEWAY = (Path(sys.executable).with_name("responses-gateway"),)
OWN_MODULES = {"PYTHONPATH": str(ROOT)}


@dataclass(frozen=True)
class Store:
    url: str
    processes: tuple[Process, ...] = ()


@dataclass(frozen=True)
class Server:
    """A Responses API, with the processes that it is charged for: its own, then its store's."""

    name: str
    client: Client
    processes: tuple[Process, ...]


class Lab:
    def __init__(self, stack: AsyncExitStack, http: aiohttp.ClientSession) -> None:
        self._stack = stack
        self.http = http

    def folder(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))

    async def engine(self, model: str = MODEL) -> str:
        url = _url(port := free_port())
        command = [sys.executable, "-m", "bench.engine", port, model]
        await self._start(command, partial(self._answers, f"{url}/v1/models"), OWN_MODULES)
        return url

    async def tool_server(self) -> str:
        port = free_port()
        await self._start([sys.executable, "-m", "bench.tool_server", port], partial(_listens, port), OWN_MODULES)
        return f"{_url(port)}/mcp"

    async def redis(self, *options: object) -> Store:
        """It writes an append-only file, since the peers keep their history on disk too."""
        port = free_port()
        persistence = ["--save", "", "--appendonly", "yes", "--auto-aof-rewrite-percentage", 0]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, *persistence, *options]
        return Store(f"redis://127.0.0.1:{port}", (await self._start(command, partial(_listens, port), {}),))

    async def sqlite(self) -> Store:
        return Store(f"sqlite:///{self.folder() / 'store.db'}")

    async def gateway(
        self, engines: Sequence[str], store: Store, program: Sequence[object] = GATEWAY, **settings: str
    ) -> Server:
        url = _url(port := free_port())
        settings |= {"port": str(port), "upstream": ",".join(engines), "store": store.url}
        env = OWN_MODULES | {f"RG_{name.upper()}": value for name, value in settings.items()}
        # Middleware leaves /ready to the app that it wraps.
        process = await self._start(program, partial(self._answers, url + ("/ready" if engines else "/v1/models")), env)
        return Server("gateway", Client(self.http, url, MODEL), (process, *store.processes))

    async def peer(self, peer: Peer, engine: str, wrapper: Sequence[str] = ()) -> Server:
        url, folder = _url(port := free_port()), self.folder()
        command = [*wrapper, peer.program, *peer.arguments(folder, port, engine)]
        process = await self._start(command, partial(self._answers, url + peer.ready_path), peer.env, folder)
        return Server(peer.name, Client(self.http, url, peer.model), (process,))

    async def _start(
        self,
        command: Sequence[object],
        is_ready: Callable[[], Awaitable[bool]],
        env: Mapping[str, str],
        folder: Path | None = None,
    ) -> Process:
        return await self._stack.enter_async_context(running(command, folder or self.folder(), is_ready, env))

    async def _answers(self, url: str) -> bool:
        try:
            async with self.http.get(url) as reply:
                return reply.ok
        except aiohttp.ClientError:
            return False


@asynccontextmanager
async def open_lab() -> AsyncIterator[Lab]:
    http = aiohttp.ClientSession(
        # Idle connections are let go before the 5 seconds after which most servers close them.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"},
        skip_auto_headers=["Accept-Encoding"],
        timeout=aiohttp.ClientTimeout(sock_read=120),
    )
    async with AsyncExitStack() as stack, http:
        yield Lab(stack, http)


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


async def _listens(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return False
    writer.close()
    return True
