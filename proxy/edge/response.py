"""What handlers return. As in Starlette, a response is an ASGI app."""

from collections.abc import Awaitable, Callable, Mapping

from starlette import responses
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.turn.stream import TurnResult
from proxy.wire.caller import Headers
from proxy.wire.codec import encode
from proxy.wire.errors import ApiError
from proxy.wire.events import Event
from proxy.wire.sse import DONE, EventChunk, SseEncoder

type Response = ASGIApp

SSE_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return responses.Response(encode(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    # An engine's Retry-After is passed on, and may hold what a header cannot.
    headers = {name: value.encode("ascii", "replace").decode() for name, value in error.headers.items()}
    return json_response({"error": error.fields()}, error.status, headers)


class BodyWriter:
    """Writes an HTTP response piece by piece."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def start(self, status: int, headers: Headers) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes, *, last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": body, "more_body": not last})


class SseSink:
    """An `EventSink` that writes Server-Sent Events. The response starts with its first write."""

    takes_error_event = True

    def __init__(self, writer: BodyWriter) -> None:
        self._writer = writer
        self._encoder = SseEncoder()

    async def start(self) -> None:
        if not self._writer.started:
            await self._writer.start(200, SSE_HEADERS)

    async def send(self, events: list[Event]) -> None:
        if not self._writer.started:
            await self.start()
        await self._writer.write(self._encoder.encode(events))

    async def send_chunk(self, chunk: EventChunk) -> None:
        """Sends events from a background turn's log, and ends the stream if they do."""
        await self.start()
        last = chunk.is_terminal
        await self._writer.write(chunk.frames + DONE if last else chunk.frames, last=last)

    async def sync(self) -> None:
        """Does nothing: a socket cannot tell what its client has read."""

    async def finish(self, events: list[Event], result: TurnResult | None = None) -> None:
        await self.start()
        await self._writer.write(self._encoder.encode(events) + DONE, last=True)


class EventStreamResponse:
    """A response whose events are made by `produce`.

    Starlette's `StreamingResponse` sends its status before the first piece. This one sends it with that piece, so an
    ApiError that `produce` raises until then is still an HTTP status.
    """

    def __init__(self, produce: Callable[[SseSink], Awaitable[object]]) -> None:
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._produce(SseSink(BodyWriter(send)))
