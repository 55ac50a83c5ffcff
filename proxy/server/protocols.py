"""The bounds on clients that uvicorn lacks: on heads, idle connections, stalled readers and WebSocket messages.

The protocol classes override only what asyncio and httptools define for any protocol. What else they need to know,
they learn from `BoundedApp`, through ASGI.
"""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar, cast, override

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from proxy.bounds.memory import PER_REQUEST, Reservation, current_reservation
from proxy.edge.websocket import RESERVATION
from proxy.server.idle_connections import HEAVY, IdleConnections
from proxy.settings import MIB, Settings
from proxy.wire.errors import ApiError

MAX_HEAD = MIB
_MESSAGE_SLACK = MIB
"""A message that is over `max_body` by less than this is read whole, so that it gets an error and not a close."""
_PER_HEAD, _PER_HEADER = 2048, 160
"""The memory that uvicorn takes for each, besides their text."""
_MESSAGE_COPIES = 8
"""Of a WebSocket message: the parser's buffer, its frames, and its text at up to four bytes a character."""


def _refusal(status: bytes, text: bytes, headers: bytes = b"") -> bytes:
    headers += b"content-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\nconnection: close\r\n" % len(text)
    return b"HTTP/1.1 %b\r\n%b\r\n%b" % (status, headers, text)


def _close_frame(code: int) -> bytes:
    return b"\x88\x02" + code.to_bytes(2)


_HEAD_TOO_LARGE = _refusal(b"400 Bad Request", b"The request's headers are too large.")
_NO_ROOM = _refusal(b"503 Service Unavailable", b"This gateway has too many connections.", b"retry-after: 1\r\n")
_MESSAGE_TOO_BIG, _TRY_AGAIN_LATER = _close_frame(1009), _close_frame(1013)


class BoundedApp:
    """Wraps the app of a worker, and tells each connection's protocol how far the app has got with it."""

    def __init__(self, app: ASGIApp, settings: Callable[[], Settings]) -> None:
        """`settings` gives those in force. uvicorn makes the protocols itself, so they find this by their class."""
        self.settings = settings
        self.connections: dict[tuple[Any, Any], _Bounded] = {}
        """By the addresses of both ends, which is all that an ASGI scope tells of its connection."""
        self.idle = IdleConnections(settings().memory_plan().connections)
        self._app = app
        _Bounded.bounds = self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self.connections.get((scope.get("client"), scope.get("server")))
        try:
            await self._app(scope, connection.counting(receive) if connection else receive, send)
        finally:
            if isinstance(connection, BoundedHttp):
                connection.on_answered()


class _Bounded(asyncio.Protocol):
    """Drops a client that has read nothing of a full write buffer for `client_timeout`."""

    bounds: ClassVar[BoundedApp]
    _write_timer: asyncio.TimerHandle | None = None
    _undelivered = 0
    """The bytes of a body or a message that have come since the app last got any."""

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

    def counting(self, receive: Receive) -> Receive:
        async def receive_and_count() -> Message:
            message = await receive()
            self._undelivered = 0
            self._on_delivered(message)
            return message

        return receive_and_count

    def _on_delivered(self, message: Message) -> None:
        """Called with each message that the app gets, in the app's context."""

    def _close_with(self, last_words: bytes) -> None:
        if not self._socket.is_closing():
            self._socket.write(last_words)
            self._socket.close()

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
    """Bounds a request's head, what an idle connection holds, and the time for sending bytes that no handler reads."""

    _read_timer: asyncio.TimerHandle | None = None
    _head_size: int | None = None
    """The bytes so far of the head that is arriving, or None if none is."""
    _parsed_size = 0
    """The memory for the heads that uvicorn holds. It keeps a request's until the next one comes."""
    _within_request = False
    _unanswered = 0

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._expect_request()
        self._count()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._read_timer)
        self.bounds.idle.discard(self)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > MAX_HEAD:
                self._close_with(_HEAD_TOO_LARGE)
        # uvicorn stops its keep-alive timer at any byte. Here those bytes are half a head, or a body nobody wants.
        if not self._unanswered:
            self._expect_request()
        self._count()

    @override
    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._unanswered:
            self._parsed_size = self._undelivered = 0
        self._head_size, self._within_request = 0, True
        self._parsed_size += _PER_HEAD

    @override
    def on_url(self, url: bytes) -> None:
        self._parsed_size += 3 * len(url)
        super().on_url(url)

    @override
    def on_header(self, name: bytes, value: bytes) -> None:
        self._parsed_size += _PER_HEADER + len(name) + len(value)
        super().on_header(name, value)

    @override
    def on_headers_complete(self) -> None:
        _cancel(self._read_timer)
        self._read_timer = self._head_size = None
        self._unanswered += 1
        super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        if self._unanswered:  # After its answer, a request's body is thrown away.
            self._undelivered += len(body)
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._within_request = False
        super().on_message_complete()

    def on_answered(self) -> None:
        self._unanswered -= 1
        if self._within_request and not self._unanswered:
            self._expect_request()
        self._count()

    def drop(self) -> None:
        """Closes the connection to make room for others."""
        if self._unanswered:
            self._socket.abort()
        else:
            self._close_with(_NO_ROOM)

    def _count(self) -> None:
        """A request's reservation covers its connection, unless that holds outsize heads or many of them."""
        heads = self._parsed_size + (self._head_size or 0)
        if (self._unanswered and heads <= HEAVY) or self._socket.is_closing():
            self.bounds.idle.discard(self)
        else:
            self.bounds.idle.add(self, heads + self._undelivered)

    def _expect_request(self) -> None:
        """Drops the client unless the head of a request has come within `client_timeout`."""
        if not (self._read_timer or self._socket.is_closing()):
            self._read_timer = self._after_client_timeout(self._socket.abort)


class BoundedWebSocket(_Bounded, WebSocketsSansIOProtocol):
    """Reserves the memory for a message as it arrives, and bounds it by the `max_body` in force.

    uvicorn's own bound is fixed when the server starts.
    """

    _arriving: Reservation | None = None
    """For the next message. There is none until the app has taken the connection on."""
    _waiting: asyncio.Task[None] | None = None

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._waiting:
            self._waiting.cancel()
        if self._arriving:
            self._arriving.release()
            self._arriving = None

    @override
    def data_received(self, data: bytes) -> None:
        self._undelivered += len(data)
        if self._arriving is None:
            limit = MAX_HEAD if self._undelivered == len(data) else PER_REQUEST  # The first is the handshake.
        else:
            limit = self.bounds.settings().max_body + _MESSAGE_SLACK
        if self._undelivered > limit:
            self._close_with(_MESSAGE_TOO_BIG)
        elif self._arriving is None or self._arriving.try_grow(_MESSAGE_COPIES * len(data)):
            super().data_received(data)
        else:
            self._socket.pause_reading()
            self._waiting = asyncio.create_task(self._wait_for_room(self._arriving, data))

    async def _wait_for_room(self, reservation: Reservation, data: bytes) -> None:
        try:
            await reservation.grow(_MESSAGE_COPIES * len(data))
        except ApiError as error:
            self._close_with(_MESSAGE_TOO_BIG if error.status == 413 else _TRY_AGAIN_LATER)
        else:
            self._socket.resume_reading()
            super().data_received(data)

    @override
    def _on_delivered(self, message: Message) -> None:
        if message["type"] == "websocket.receive":
            message[RESERVATION], self._arriving = self._arriving, None
        if not (self._arriving or self._socket.is_closing()):
            self._arriving = current_reservation().sibling()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
