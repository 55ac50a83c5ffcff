"""The httpx transport to one engine over the network.

It runs on aiohttp's `ClientSession`, since httpx's own client costs four times the CPU for each streamed token.
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast, override
from weakref import WeakSet

import aiohttp
import httpx
from aiohttp.connector import Connection
from yarl import URL

from proxy.settings import MIB, LiveSettings, Settings, SettingsError

_KEEP_ALIVE = 2  # Engines close idle connections at 5 seconds.
_STALE_SECONDS = 0.5  # A connection that was closed already fails at once.
_READ_AT_ONCE = 16 * 1024  # A server has read a request this small by the time it has seen its head.
_BLOCK = MIB
"""A body up to this size goes out in one write. A larger one goes a block at a time, between other requests' work."""
_PROXY_REFUSES = "its proxy refused the request"
_CONNECT_FAILURES = {
    aiohttp.ClientHttpProxyError: _PROXY_REFUSES,
    aiohttp.ClientProxyConnectionError: "its proxy cannot be reached",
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


@dataclass(slots=True)
class _Attempt:
    """One try at sending a request, and the connection that it got."""

    protocol: object = None
    transport: asyncio.Transport | None = None
    reused: bool = False

    def drop_unsent(self) -> None:
        """Aborts a connection that aiohttp has closed with bytes unsent. It would wait for the engine to read them."""
        if self.transport and self.transport.is_closing() and self.transport.get_write_buffer_size():
            self.transport.abort()


_ATTEMPT: ContextVar[_Attempt] = ContextVar("attempt")


class _Pool(aiohttp.TCPConnector):
    """A connection pool that tells the current `_Attempt` what it got, and never hands out a `retired` connection."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE, ssl=tls or True)
        self.retired: WeakSet[object] = WeakSet()
        self._used: WeakSet[object] = WeakSet()

    @override
    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        while (connection := await super().connect(*arguments, **options)).protocol in self.retired:
            connection.close()
        attempt = _ATTEMPT.get()
        attempt.protocol, attempt.transport = connection.protocol, connection.transport
        attempt.reused = connection.protocol in self._used
        self._used.add(connection.protocol)
        return connection


class NetworkTransport(httpx.AsyncBaseTransport):
    """Sends requests to one engine over a pool of connections. It keeps no cookies and follows no redirects."""

    def __init__(self, tls: ssl.SSLContext | None, settings: LiveSettings, proxy: str | None = None) -> None:
        self._settings = settings
        self._pool = _Pool(tls)
        self._session = aiohttp.ClientSession(
            connector=self._pool,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity", "user-agent": "responses-gateway"},
            auto_decompress=False,
            proxy=proxy,
        )

    @override
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        pieces, stale_until = list(cast(Iterable[bytes], request.stream)), time.monotonic() + _STALE_SECONDS
        while not self._session.closed:
            _ATTEMPT.set(attempt := _Attempt())
            try:
                response = await self._send(request, pieces)
            except BaseException as error:
                attempt.drop_unsent()
                if not isinstance(error, aiohttp.ClientError):
                    raise
                if reason := next((text for kind, text in _CONNECT_FAILURES.items() if isinstance(error, kind)), None):
                    raise httpx.ConnectError(reason) from error
                # llama.cpp closes a connection after a stream without saying so, and the next request races that.
                was_stale = attempt.reused and isinstance(error, aiohttp.ClientConnectionError)
                if not (was_stale and time.monotonic() < stale_until):
                    raise httpx.ReadError("it closed the connection") from error
            else:
                if response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                    response.close()
                    raise httpx.ConnectError(_PROXY_REFUSES)
                # An engine may refuse a large request without reading it, and the next would wait behind the rest.
                if response.status >= 300 and sum(map(len, pieces)) >= _READ_AT_ONCE:
                    self._pool.retired.add(attempt.protocol)
                stream = _ResponseStream(response, attempt)
                return httpx.Response(response.status, headers=response.raw_headers, stream=stream)
        raise httpx.ConnectError("the engine has left the fleet")

    async def _send(self, request: httpx.Request, pieces: list[bytes]) -> aiohttp.ClientResponse:
        headers = [(name.decode(), value.decode(errors="replace")) for name, value in request.headers.raw]
        body: bytes | AsyncIterator[memoryview] | None
        if (size := sum(map(len, pieces))) <= _BLOCK:
            body = b"".join(pieces) or None
        else:
            body = _blocks(pieces)
            headers.append(("content-length", str(size)))
        return await self._session.request(
            request.method,
            _parse_url(str(request.url)),
            headers=headers,
            data=body,
            allow_redirects=False,
            server_hostname=request.extensions["sni_hostname"],
            timeout=_timeout(self._settings.current.connect_timeout),
        )

    @override
    async def aclose(self) -> None:
        await self._session.close()


@lru_cache(maxsize=256)
def _parse_url(url: str) -> URL:
    """The URL as aiohttp takes it. It is cached because a URL object keeps the parts that aiohttp works out of it."""
    return URL(url, encoded=True)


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
    def __init__(self, response: aiohttp.ClientResponse, attempt: _Attempt) -> None:
        self._response = response
        self._attempt = attempt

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
        self._attempt.drop_unsent()
