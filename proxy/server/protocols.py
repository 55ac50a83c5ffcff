"""The bounds on clients that uvicorn lacks: on a request's head, on a stalled reader, and on a WebSocket message.

The protocol classes override only what asyncio and httptools define for any protocol. What else they need to know,
they learn from `BoundedApp`, through ASGI.
"""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar, cast, override

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from proxy.settings import MIB, Settings

MAX_HEAD = MIB
_MESSAGE_SLACK = MIB
"""A message that is over `max_body` by less than this is read whole, so that it gets an error and not a close."""
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\ncontent-length: 36\r\n"
    b"connection: close\r\n\r\nThe request's headers are too large."
)
_MESSAGE_TOO_BIG = b"\x88\x02" + (1009).to_bytes(2)
"""The close frame that RFC 6455 has for it."""


class BoundedApp:
    """Wraps the app of a worker, and tells each connection's protocol how far the app has got with it."""

    def __init__(self, app: ASGIApp, settings: Callable[[], Settings]) -> None:
        """`settings` gives those in force. uvicorn makes the protocols itself, so they find this by their class."""
        self.settings = settings
        self.connections: dict[tuple[Any, Any], _Bounded] = {}
        """By the addresses of both ends, which is all that an ASGI scope tells of its connection."""
        self._app = app
        _Bounded.bounds = self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self.connections.get((scope.get("client"), scope.get("server")))
        if isinstance(connection, BoundedWebSocket):
            receive = connection.counting(receive)
        try:
            await self._app(scope, receive, send)
        finally:
            if isinstance(connection, BoundedHttp):
                connection.on_answered()


class _Bounded(asyncio.Protocol):
    """Drops a client that has read nothing of a full write buffer for `client_timeout`."""

    bounds: ClassVar[BoundedApp]
    _write_timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        client, server = (transport.get_extra_info(end) or () for end in ("peername", "sockname"))
        self._addresses = (client[:2], server[:2])
        self.bounds.connections[self._addresses] = self

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._write_timer)
        if self.bounds.connections.get(self._addresses) is self:
            del self.bounds.connections[self._addresses]

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writes()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def _after_client_timeout(self, callback: Callable[..., None], *arguments: object) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.bounds.settings().client_timeout, callback, *arguments)

    def _watch_writes(self) -> None:
        self._write_timer = self._after_client_timeout(self._check_writes, self._socket.get_write_buffer_size())

    def _check_writes(self, unsent_before: int) -> None:
        if self._socket.get_write_buffer_size() < unsent_before:
            self._watch_writes()  # It is slow, but it reads.
        else:
            self._socket.abort()  # `close` would wait for the buffer to drain.


class BoundedHttp(_Bounded, HttpToolsProtocol):
    """Bounds the size of a request's head, and the time for which a client may send bytes that no handler reads."""

    _read_timer: asyncio.TimerHandle | None = None
    _head_size: int | None = None
    """The bytes so far of the head that is arriving, or None if none is."""
    _within_request = False
    _unanswered = 0

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._expect_request()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._read_timer)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > MAX_HEAD and not self._socket.is_closing():
                self._socket.write(_HEAD_TOO_LARGE)
                self._socket.close()
        # uvicorn stops its keep-alive timer at any byte. Here those bytes are half a head, or a body nobody wants.
        if not self._unanswered:
            self._expect_request()

    @override
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_size, self._within_request = 0, True

    @override
    def on_headers_complete(self) -> None:
        _cancel(self._read_timer)
        self._read_timer = self._head_size = None
        self._unanswered += 1
        super().on_headers_complete()

    @override
    def on_message_complete(self) -> None:
        self._within_request = False
        super().on_message_complete()

    def on_answered(self) -> None:
        self._unanswered -= 1
        if self._within_request and not self._unanswered:
            self._expect_request()

    def _expect_request(self) -> None:
        """Drops the client unless the head of a request has come within `client_timeout`."""
        if not (self._read_timer or self._socket.is_closing()):
            self._read_timer = self._after_client_timeout(self._socket.abort)


class BoundedWebSocket(_Bounded, WebSocketsSansIOProtocol):
    """Bounds a message by the `max_body` in force. uvicorn's own bound is fixed when the server starts."""

    _undelivered = 0
    """The bytes that have come since the app last got a message."""

    @override
    def data_received(self, data: bytes) -> None:
        self._undelivered += len(data)
        if self._undelivered <= self.bounds.settings().max_body + _MESSAGE_SLACK:
            super().data_received(data)
        elif not self._socket.is_closing():
            self._socket.write(_MESSAGE_TOO_BIG)
            self._socket.close()

    def counting(self, receive: Receive) -> Receive:
        async def receive_and_count() -> Message:
            message = await receive()
            self._undelivered = 0
            return message

        return receive_and_count


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
