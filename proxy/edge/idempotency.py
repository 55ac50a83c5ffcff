"""The `Idempotency-Key` header: how a request takes its key, and how a repeat waits and is answered."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from msgspec import Raw

from proxy.bounds.holding import Holding
from proxy.bounds.memory import reserve
from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import SseSink
from proxy.store.reading import read_row
from proxy.store.turns import DELETED, Address, status_of
from proxy.translation.events import EventBuffer
from proxy.turn.idempotency import HEADER, IdempotencyKey, KeyClaim, KeyNote, Stored, not_kept
from proxy.turn.state import Lifecycle
from proxy.turn.stream import EventStream
from proxy.wire.codec import Json, decode
from proxy.wire.errors import ApiError
from proxy.wire.ids import Locator, locate, new_locator
from proxy.wire.request import ResponseRequest
from proxy.wire.response import failed, new_response

_HEADER = HEADER.lower().encode()


def has_key(request: Request) -> bool:
    return bool(request.headers.get(_HEADER))


async def acquire_key(
    request: Request,
    gateway: Gateway,
    members: dict[str, Raw],
    new_id: str,
    look_up: Callable[[str], Awaitable[Stored]],
    on_wait: Callable[[str], None] = lambda _: None,
) -> KeyClaim | KeyNote:
    """`IdempotencyKey.acquire` for a verified caller, within its limits, and for as long as its client stays."""
    caller, retention = request.caller, gateway.settings.current.for_tenant(request.caller.name).retention
    key = IdempotencyKey(
        gateway.resources.once, caller.tenant, request.scope["path"], request.headers[_HEADER], retention
    )
    await gateway.upstream_auth.verify(caller)
    with gateway.in_flight.reader(caller) as waiting, request.cancel_on_disconnect(waiting), waiting:
        return await key.acquire(members, new_id, look_up, on_wait)


def new_turn_locator(asked: ResponseRequest) -> Locator:
    """A locator for a turn that needs its id before it is planned."""
    options = asked.options
    past = locate(options.previous_response_id or "", "resp") or locate(options.conversation or "", "conv")
    return new_locator(past.tree if past else None)


def locator_of(response_id: str) -> Locator:
    locator = locate(response_id, "resp")
    assert locator is not None
    return locator


class KeyedTurn:
    """A request for a response that has a key. Its stream, if it has one, begins while it waits for another try."""

    def __init__(self, request: Request, gateway: Gateway, asked: ResponseRequest, sink: SseSink | None) -> None:
        self._request = request
        self._gateway = gateway
        self._asked = asked
        self._sink = sink
        self._events = EventBuffer()
        self._lifecycle = Lifecycle()
        self._shown: Json = {}
        """The Response as heartbeats show it."""
        self._stream: EventStream | None = None

    @property
    def next_sequence(self) -> int:
        """How many events the client has had."""
        return self._events.next_sequence if self._lifecycle.reply_has_begun else 0

    async def acquire(self, members: dict[str, Raw]) -> KeyClaim | KeyNote:
        new_id = new_turn_locator(self._asked).id("resp")
        with ExitStack() as heartbeats:
            on_wait = partial(self._start_heartbeats, heartbeats)
            return await acquire_key(self._request, self._gateway, members, new_id, self._look_up, on_wait)

    def _start_heartbeats(self, heartbeats: ExitStack, response_id: str) -> None:
        if self._sink and not self._stream:
            self._shown = new_response(response_id, self._asked, self._asked.options.model, Raw(b"[]"))
            self._events.emit_created(self._shown)
            self._stream = EventStream(self._events, self._sink, self._lifecycle, self._shown)
            heartbeats.enter_context(self._stream.heartbeats(self._gateway.settings.current.heartbeat))

    async def flush(self) -> None:
        """Waits for a heartbeat that is on its way."""
        if self._stream and self._lifecycle.reply_has_begun:
            await self._stream.flush()

    def address(self, response_id: str) -> Address:
        return Address.of(self._request.caller.tenant, locator_of(response_id))

    async def _look_up(self, response_id: str) -> Stored:
        address, store = self.address(response_id), self._gateway.store
        with Holding() as held:
            row = await read_row(store.backend, address.partition, address.response, held, with_input=False)
            if row is None:
                return Stored.NOTHING
            turn = await store.turns.open(address.partition, row)
        if status_of(row) != DELETED and turn and (turn.response["background"] or not _has_failed(turn.response)):
            return Stored.RESULT
        return Stored.REMAINS

    async def earlier_response(self, earlier: KeyNote) -> Json:
        """The Response of the try that did the work, as it is stored now."""
        if not self._asked.options.store:
            raise not_kept("its response was not stored")
        if turn := await self._gateway.store.turns.get(self.address(earlier.id)):
            await reserve(4 * len(turn.response["output"]))
            return turn.response
        if earlier.ran_tools:
            raise not_kept("its response was lost or deleted. It had started a tool, whose outcome is unknown")
        raise not_kept("its response has been deleted")

    async def stream(self, response: Json) -> None:
        """Streams a finished Response as if it were being made."""
        assert self._sink is not None
        await self.flush()
        events = EventBuffer(next_sequence=self.next_sequence)
        if not self.next_sequence:
            unfinished = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
            opening = response | unfinished | {"status": "in_progress", "output": []}
            events.emit_created(opening)
            events.emit_status(opening)
        output = self._gateway.resources.new_output(self.address(response["id"]), events)
        for item in decode(response["output"]):
            output.replay(item)
        error = response["error"]
        events.emit_end(response, ApiError(500, error["code"], error["message"]) if error else None)
        await self._sink.finish(events.take())

    async def fail(self, error: ApiError) -> None:
        """Ends a stream that has begun. Otherwise the error is raised, to be an HTTP status."""
        if not (self._sink and self.next_sequence):
            raise error
        await self.flush()
        self._events.emit_end(failed(self._shown, error), error)
        await self._sink.finish(self._events.take())


def _has_failed(response: Json) -> bool:
    return response["status"] in ("failed", "cancelled")
