"""WebSocket mode: many turns over one connection, which also remembers those that are not stored."""

import asyncio
from collections import deque
from contextlib import suppress
from os import urandom
from typing import NamedTuple

from msgspec import Raw
from starlette.status import WS_1012_SERVICE_RESTART
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from proxy.bounds import footprint
from proxy.bounds.memory import PER_REQUEST, Reservation, current_reservation
from proxy.edge.body import split_body, too_large
from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import Response
from proxy.edge.unstored import UnstoredHistories
from proxy.history.loaded import LoadedHistory
from proxy.observe.logs import log
from proxy.turn.cancel_scope import CancelScope
from proxy.turn.stream import TurnResult
from proxy.turn.turn import Turn
from proxy.wire.codec import Json, encode, parse_member
from proxy.wire.errors import ApiError, Cancelled, LimitExceeded, internal_error, invalid, quoted
from proxy.wire.events import Event
from proxy.wire.rate_limits import rate_limit_headers
from proxy.wire.request import ResponseRequest, parse_request

MAX_WAITING = 64
RESERVATION = "responses_gateway.reservation"
"""The key under which a server's message may bring the reservation that was made for it as it arrived."""
_LONGEST_STREAM_ID = 256
_CLIENT_GONE = (WebSocketDisconnect, RuntimeError, OSError)
"""What a send raises once the client has left. The receiving side sees that too, and stops the turns."""


class _Waiting(NamedTuple):
    """A request that has not started."""

    members: dict[str, Raw]
    size: int
    reservation: Reservation


async def connect(request: Request, gateway: Gateway) -> Response:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        await _Connection(request, gateway, WebSocket(scope, receive, send), send).serve()

    return serve


class _Stream:
    """The turns of one `stream_id`, which run in order. It is their `EventSink`, and puts that id in each message."""

    takes_error_event = False  # A client takes an error message as the turn's end, and what follows as the next turn's.

    def __init__(self, send: Send, stream_id: str | None, unstored: UnstoredHistories) -> None:
        self.waiting: deque[_Waiting] = deque()
        self.id = stream_id
        self._send = send
        self._label = {} if stream_id is None else {"stream_id": stream_id}
        self._unstored = unstored

    async def send_json(self, message: Json) -> None:
        with suppress(*_CLIENT_GONE):
            await self._send({"type": "websocket.send", "text": encode(message | self._label).decode()})

    async def send_error(self, error: ApiError) -> None:
        error.drop_frames()
        details = error.fields() | ({"headers": error.headers} if error.headers else {})
        await self.send_json({"type": "error", "status": error.status, "error": details})

    async def send(self, events: list[Event]) -> None:
        sent = 0
        try:
            for event in events:
                await self.send_json(event.fields())
                sent += 1
        finally:
            del events[:sent]

    async def sync(self) -> None:
        """Does nothing: a socket cannot tell what its client has read."""

    async def finish(self, events: list[Event], result: TurnResult) -> None:
        plan = result.plan
        if not (plan.options.store or result.error):
            history = plan.history.followed_by(result.record, plan.input.transcript)
            self._unstored.add(self.id, result.response["id"], plan.options.previous_response_id, history)
        await self.send(events)


class _Connection:
    """One WebSocket, with the turns that run and wait on it."""

    def __init__(self, request: Request, gateway: Gateway, socket: WebSocket, send: Send) -> None:
        self._request = request
        self._gateway = gateway
        self._socket = socket
        self._send = send
        self._reservation = current_reservation()
        self._unstored = UnstoredHistories(gateway.unstored, gateway.cache.capacity, self._reservation)
        self._streams: dict[str | None, _Stream] = {}
        self._running: set[CancelScope] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting = self._waiting_bytes = 0
        self._closed = False

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                with message.get(RESERVATION) or self._reservation.sibling() as reservation:
                    await self._dispatch(_take_frame(message), reservation)
        finally:
            self._closed = True
            for turn in self._running:
                turn.cancel(Cancelled())
            if self._tasks:
                await asyncio.wait(self._tasks)
            self._unstored.close()

    def _stream(self, stream_id: str | None) -> _Stream:
        return self._streams.get(stream_id) or _Stream(self._send, stream_id, self._unstored)

    async def _dispatch(self, frame: bytes, reservation: Reservation) -> None:
        """Answers a frame at once, or queues its turn on its stream."""
        stream, limit = self._stream(None), self._gateway.settings.current.max_body
        try:
            if len(frame) > limit:
                raise too_large(limit)
            await reservation.resize(PER_REQUEST + footprint.for_bytes(len(frame)))
            members = await split_body(frame)
            kind, stream_id = parse_member(members, "type"), _stream_id(members)
            stream = self._stream(stream_id)
            if kind == "response.steer":
                await stream.send_json(_steering_refused(members))
                return
            if kind != "response.create":
                message = f"A frame of type {quoted(kind)} is not supported. Send 'response.create'."
                raise invalid("type", message, "unsupported_frame")
            self._check_room(members, limit)
        except ApiError as error:
            await stream.send_error(error)
            return
        reservation.retain()
        stream.waiting.append(_Waiting(members, len(frame), reservation))
        self._waiting, self._waiting_bytes = self._waiting + 1, self._waiting_bytes + len(frame)
        if stream_id not in self._streams:
            self._streams[stream_id] = stream
            self._tasks.add(task := asyncio.create_task(self._run_stream(stream)))
            task.add_done_callback(self._tasks.discard)

    def _check_room(self, members: dict[str, Raw], most_bytes: int) -> None:
        if self._waiting >= MAX_WAITING or self._waiting_bytes > most_bytes:
            error = LimitExceeded("websocket_queue", "Too many turns are waiting on this connection.", retry_after=1)
            model = str(parse_member(members, "model") or "")
            self._gateway.admission.report_refusal(self._request.caller, "websocket", model, error)
            raise error

    async def _run_stream(self, stream: _Stream) -> None:
        while stream.waiting:
            members, size, reservation = stream.waiting.popleft()
            self._waiting, self._waiting_bytes = self._waiting - 1, self._waiting_bytes - size
            try:
                with reservation:
                    if not self._closed:
                        await self._answer(stream, members)
            except ApiError as error:
                await stream.send_error(error)
            except Exception:
                log.exception("A WebSocket turn failed")
                await stream.send_error(internal_error())
        del self._streams[stream.id]
        if self._gateway.in_flight.closed and not self._streams and not self._closed:
            with suppress(*_CLIENT_GONE):
                await self._socket.close(WS_1012_SERVICE_RESTART)

    async def _answer(self, stream: _Stream, members: dict[str, Raw]) -> None:
        """Runs one turn. One that fails takes its unstored parent with it, as the API has it."""
        parent_id = parse_member(members, "previous_response_id")
        succeeded = False
        try:
            succeeded = await self._run_turn(stream, parse_request(members))
        finally:
            if not succeeded and isinstance(parent_id, str):
                self._unstored.forget(parent_id)

    async def _run_turn(self, stream: _Stream, asked: ResponseRequest) -> bool:
        gateway, request = self._gateway, self._request
        if asked.options.background:
            raise invalid("background", "'background' is not supported over a WebSocket.", "unsupported_parameter")
        # Asked again for each turn, so that a key that has been withdrawn does not live on in an open socket.
        request_id = f"{request.caller.request_id[:100]}.{urandom(4).hex()}"
        caller = await gateway.authenticator.caller(request.scope, request.headers, request_id, verify=False)
        history = await self._unstored_parent(asked)
        if self._closed:
            return False
        async with gateway.admission.ticket(caller, "websocket") as ticket:
            self._running.add(ticket.cancel_scope)
            try:
                plan = await gateway.planner.plan(ticket, asked, history=history)
                await Turn(gateway.resources, plan, ticket, stream).run()
            except LimitExceeded as error:
                error.headers |= rate_limit_headers(caller.allowances)
                raise
            finally:
                self._running.discard(ticket.cancel_scope)
        return ticket.lifecycle.error is None

    async def _unstored_parent(self, asked: ResponseRequest) -> LoadedHistory | None:
        history = self._unstored.get(asked.options.previous_response_id or "")
        if history and asked.options.store:
            message = (
                "A stored response cannot follow one that is not. Set 'store' to false, or send the whole history."
            )
            raise invalid("previous_response_id", message, "previous_response_not_found")
        return history if history and await self._gateway.loader.is_current(history) else None


def _take_frame(message: Message) -> bytes:
    """Takes the data out of a message, which would otherwise hold it for as long as the connection is idle."""
    data: bytes = message.pop("bytes", None) or (message.pop("text", None) or "").encode()
    return data


def _stream_id(members: dict[str, Raw]) -> str | None:
    stream_id = parse_member(members, "stream_id")
    if stream_id is None or (isinstance(stream_id, str) and len(stream_id) <= _LONGEST_STREAM_ID):
        return stream_id
    raise invalid("stream_id", f"'stream_id' must be a string of at most {_LONGEST_STREAM_ID} characters.")


def _steering_refused(members: dict[str, Raw]) -> Json:
    error = {
        "type": "invalid_request_error",
        "code": "steering_not_supported",
        "message": "A running response cannot be steered here.",
    }
    steer = {name: parse_member(members, name) for name in ("previous_response_id", "input")}
    return {"type": "response.steer.failed", "sequence_number": 0, "steer": steer, "error": error}
