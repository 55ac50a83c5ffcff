"""The httpx transport to one engine over the network.

It runs on aiohttp's `ClientSession`, since httpx's own client costs four times the CPU for each streamed token.
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import cast, override

import aiohttp
import httpx
from yarl import URL

from proxy.settings import MIB, LiveSettings, Settings, SettingsError

_KEEP_ALIVE = 2  # Engines close idle connections at 5 seconds.
_STALE_SECONDS = 0.5  # A connection that was closed already fails at once.
_BLOCK = MIB
"""A body up to this size goes out in one write. A larger one goes a block at a time, between other requests' work."""
_CONNECT_FAILURES = {
    aiohttp.ClientSSLError: "TLS failed",
    aiohttp.ClientConnectorDNSError: "its name does not resolve",
    aiohttp.ConnectionTimeoutError: "connecting timed out",
    aiohttp.ClientConnectorError: "the connection was refused",
}
"""The first that matches is the reason. aiohttp's own messages give the engine's address, which callers may not see."""


def tls_context(ca_bundle: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_bundle)
    except OSError as error:
        raise SettingsError(f"engine.ca_bundle: cannot load {ca_bundle}: {error.strerror}") from None


def check_ca_bundles(settings: Settings) -> None:
    """Raises SettingsError if an engine's certificate authority cannot be loaded."""
    for engine in settings.engines():
        if engine.ca_bundle:
            tls_context(engine.ca_bundle)


class NetworkTransport(httpx.AsyncBaseTransport):
    """Sends requests to one engine over a pool of connections. It keeps no cookies and follows no redirects."""

    def __init__(self, tls: ssl.SSLContext | None, settings: LiveSettings) -> None:
        self._settings = settings
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, ssl=tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},
            auto_decompress=False,
            trace_configs=[tracing],
        )

    @override
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        stale_until = time.monotonic() + _STALE_SECONDS
        while not self._session.closed:
            attempt = {"reused": False}
            try:
                response = await self._send(request, attempt)
            except aiohttp.ClientError as error:
                if reason := next((text for kind, text in _CONNECT_FAILURES.items() if isinstance(error, kind)), None):
                    raise httpx.ConnectError(reason) from error
                # llama.cpp closes a connection after a stream without saying so, and the next request races that.
                was_stale = attempt["reused"] and isinstance(error, aiohttp.ClientConnectionError)
                if not (was_stale and time.monotonic() < stale_until):
                    raise httpx.ReadError("it closed the connection") from error
            else:
                return httpx.Response(response.status, headers=response.raw_headers, stream=_ResponseStream(response))
        raise httpx.ConnectError("the engine has left the fleet")

    async def _send(self, request: httpx.Request, attempt: dict[str, bool]) -> aiohttp.ClientResponse:
        pieces = list(cast(Iterable[bytes], request.stream))
        headers = [(name.decode(), value.decode(errors="replace")) for name, value in request.headers.raw]
        body: bytes | AsyncIterator[memoryview] | None
        if (size := sum(map(len, pieces))) <= _BLOCK:
            body = b"".join(pieces) or None
        else:
            body = _blocks(pieces)
            headers.append(("content-length", str(size)))
        return await self._session.request(
            request.method,
            _as_yarl(request.url),
            headers=headers,
            data=body,
            allow_redirects=False,
            server_hostname=request.extensions["sni_hostname"],
            timeout=_timeout(self._settings.current.connect_timeout),
            trace_request_ctx=attempt,
        )

    @override
    async def aclose(self) -> None:
        await self._session.close()


async def _note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx["reused"] = True


def _as_yarl(url: httpx.URL) -> URL:
    return URL(str(url), encoded=True)


@lru_cache(maxsize=1)
def _timeout(connect: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=connect)


async def _blocks(pieces: Sequence[bytes]) -> AsyncIterator[memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), _BLOCK):
            if start:
                await asyncio.sleep(0)
            yield memoryview(piece)[start : start + _BLOCK]


class _ResponseStream(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    @override
    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        try:
            while data := await content.readany():
                yield data
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise httpx.ReadError(type(error).__name__) from error

    @override
    async def aclose(self) -> None:
        """Before the end of the body this closes the connection, which is what stops an engine."""
        self._response.close()
