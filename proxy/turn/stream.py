"""Where a turn's events go, and the heartbeat that keeps that from falling silent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from proxy.store.conversations import Conversation
from proxy.store.turns import NewTurn
from proxy.translation.events import EventBuffer
from proxy.turn.plan import TurnPlan
from proxy.turn.state import Lifecycle
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError
from proxy.wire.events import Event

_TIMER_SLACK = 0.002


class TurnResult(NamedTuple):
    """How a turn ended."""

    plan: TurnPlan
    record: NewTurn
    error: ApiError | None
    conversation: Conversation | None
    """The conversation that the turn joins. One that failed joins only if it has run a tool."""

    @property
    def response(self) -> Json:
        return self.record.response


class HandedOver(Exception):
    """Raised by a sink that has left its turn for another replica to start again, and so has not ended it."""


class EventSink(Protocol):
    """Encodes and delivers a turn's events: as SSE, over a WebSocket, or into a background turn's log."""

    takes_error_event: bool
    """Whether a failed turn's terminal event comes after an `error` event."""

    async def send(self, events: list[Event]) -> None:
        """Delivers events. If it is cancelled, it leaves in `events` those that have not gone."""

    async def sync(self) -> None:
        """Returns once all that was sent can no longer be lost."""

    async def finish(self, events: list[Event], result: TurnResult) -> None:
        """Delivers the last events, which end with the terminal one."""


class EventStream:
    """Moves a turn's events from its buffer to its sink, in order, and sends a heartbeat after each silence."""

    def __init__(self, events: EventBuffer, sink: EventSink, lifecycle: Lifecycle, response: Json) -> None:
        self._events = events
        self._sink = sink
        self._lifecycle = lifecycle
        self._response = response
        """The Response as heartbeats show it."""
        self._loop = asyncio.get_running_loop()
        self._sending = False
        self._sent_at = self._loop.time()
        self._heartbeat: asyncio.Task[None] | None = None

    async def send_status(self, status: str) -> None:
        """Tells the client of a new status, which heartbeats show from now on."""
        self._response = self._response | {"status": status}
        self._events.emit_status(self._response)
        await self.flush()

    async def flush(self) -> None:
        """Sends the events so far."""
        while self._heartbeat:
            await asyncio.wait([self._heartbeat])
        if self._events.pending:
            await self._send()

    async def sync(self) -> None:
        """Sends the events so far, and waits until they can no longer be lost."""
        await self.flush()
        await self._sink.sync()

    async def finish(self, result: TurnResult) -> None:
        """Sends the events so far, and the terminal event."""
        while self._heartbeat:
            await asyncio.wait([self._heartbeat])
        self._events.emit_end(result.response, result.error if self._sink.takes_error_event else None)
        self._lifecycle.begin_reply()
        await self._sink.finish(self._events.take(), result)

    async def _send(self) -> None:
        self._lifecycle.begin_reply()
        self._sending, events = True, self._events.take()
        try:
            await self._sink.send(events)
        except asyncio.CancelledError:
            self._events.pending[:0] = events  # The turn was stopped, and its closing events must follow no gap.
            raise
        finally:
            self._sending = False
            self._sent_at = self._loop.time()

    @contextmanager
    def heartbeats(self, interval: float) -> Iterator[None]:
        """Within this block, the stream is never silent for longer than `interval`."""
        self._timer = self._loop.call_later(interval, self._on_timer, interval)
        try:
            yield
        finally:
            self._timer.cancel()

    def set_heartbeat(self, interval: float) -> None:
        """Changes the interval, within the block of `heartbeats`."""
        self._timer.cancel()
        self._timer = self._loop.call_later(interval, self._on_timer, interval)

    def _on_timer(self, interval: float) -> None:
        silent_for = 0.0 if self._sending or self._heartbeat else self._loop.time() - self._sent_at
        if silent_for >= interval - _TIMER_SLACK:
            # An SSE comment would not do: Codex resets its idle timer only for real events.
            self._events.emit_status(self._response)
            self._lifecycle.begin_reply()
            self._heartbeat = self._loop.create_task(self._send_heartbeat())
            silent_for = 0.0
        self._timer = self._loop.call_later(interval - silent_for, self._on_timer, interval)

    async def _send_heartbeat(self) -> None:
        try:
            await self._send()
        finally:
            self._heartbeat = None
