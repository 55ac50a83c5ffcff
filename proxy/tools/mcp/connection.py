"""Connects to an MCP server by the transport that it speaks, within `--mcp-allow` and the bound on a reply's size."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import cast, override

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from proxy.settings import MIB, Settings
from proxy.tools.mcp.declaration import McpServer
from proxy.tools.mcp.policy import is_allowed
from proxy.tools.mcp.sse_transport import NoEventStream, is_event_stream, sse_transport

_UNSENDABLE = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")
_MAY_SPEAK_SSE = (400, 404, 405)
"""The answers to a first POST after which the protocol has a client try the older transport."""


class _CappedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int, on_excess: Callable[[], None]) -> None:
        self._stream, self._left, self._on_excess = stream, limit, on_excess

    @override
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._stream:
            self._left -= len(piece)
            if self._left < 0:
                self._on_excess()
                raise httpx2.ReadError("the reply is larger than the gateway's limit")
            yield piece

    @override
    async def aclose(self) -> None:
        await self._stream.aclose()


class Connector:
    """Makes one connection. `on_excess` hears of a reply that is too large, since the SDK drops that error's text."""

    def __init__(self, server: McpServer, settings: Settings, on_excess: Callable[[], None]) -> None:
        self._server, self._settings, self._on_excess = server, settings, on_excess
        # A result comes escaped, and often twice: as text and as structured content.
        self._limit = 4 * settings.mcp_max_output + 4 * MIB
        self._last_status: int | None = None
        self._over_sse = False
        self.lost = False
        """Whether the connection is of no more use, though it may still be closing."""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        async with self._http_client() as http, AsyncExitStack() as opened:
            yield await self._open(http, opened)

    async def _open(self, http: httpx2.AsyncClient, opened: AsyncExitStack) -> Client:
        url, limit = self._server.server_url, self._limit
        try:
            newer = streamable_http_client(
                url, http_client=http, max_sse_event_size=limit, keep_open_on_network_error=True
            )
            return await opened.enter_async_context(Client(newer, validate_tool_results=False))
        except Exception:
            if self._last_status in _MAY_SPEAK_SSE:
                self._over_sse = True
                with suppress(NoEventStream):  # Then the first refusal is the one that tells what is wrong.
                    older = sse_transport(url, http, limit, self._on_excess, self._lose)
                    return await opened.enter_async_context(Client(older, mode="legacy", validate_tool_results=False))
            raise

    def _lose(self) -> None:
        self.lost = True

    def _http_client(self) -> httpx2.AsyncClient:
        server = self._server
        headers = {
            name.lower(): value for name, value in (server.headers or {}).items() if name.lower() not in _UNSENDABLE
        }
        if server.authorization:
            headers["authorization"] = f"Bearer {server.authorization.removeprefix('Bearer ')}"
        return httpx2.AsyncClient(
            headers=headers | {"accept-encoding": "identity"},
            timeout=httpx2.Timeout(None, connect=self._settings.connect_timeout),
            trust_env=False,
            verify=server.server_url.lower().startswith("https"),  # Plain HTTP need not load the authorities.
            event_hooks={"request": [self._check], "response": [self._cap]},
        )

    async def _check(self, request: httpx2.Request) -> None:
        if not is_allowed(str(request.url), self._settings.mcp_allow):
            raise httpx2.ConnectError("it leads to a URL that is not under --mcp-allow")
        # The caller's credentials are for this server alone. On the newer transport, the SDK sees to that.
        if self._over_sse and request.url.origin != httpx2.URL(self._server.server_url).origin:
            raise httpx2.ConnectError("it leads to another server")

    async def _cap(self, response: httpx2.Response) -> None:
        self._last_status = response.status_code
        if self._over_sse and response.request.method == "GET" and is_event_stream(response):
            return  # It carries every reply, so each of its events is bounded instead.
        response.stream = _CappedStream(cast(httpx2.AsyncByteStream, response.stream), self._limit, self._on_excess)
