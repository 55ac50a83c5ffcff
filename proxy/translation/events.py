"""Numbers a response's events, and holds them until they are sent."""

from collections.abc import Callable

from proxy.wire.codec import Json
from proxy.wire.errors import ApiError
from proxy.wire.events import ErrorEvent, Event, ResponseEvent


class EventBuffer:
    """The events of one response that have not been sent yet. Every sequence number is given out here.

    A buffer that is not `enabled` makes no events, for a response that nobody streams.
    """

    __slots__ = ("enabled", "next_sequence", "pending")

    def __init__(self, *, enabled: bool = True, next_sequence: int = 0) -> None:
        self.enabled = enabled
        self.next_sequence = next_sequence
        self.pending: list[Event] = []

    def emit(self, event_class: Callable[..., Event], kind: str, *fields: object) -> None:
        """Adds an event of type `kind`. `fields` are those that follow the sequence number in its class."""
        if self.enabled:
            self.pending.append(event_class(kind, self.next_sequence, *fields))
            self.next_sequence += 1

    def emit_created(self, response: Json) -> None:
        self.emit(ResponseEvent, "response.created", response)

    def emit_status(self, response: Json) -> None:
        """Adds the event for the response's status. The protocol has none for `cancelled`."""
        status = response["status"]
        self.emit(ResponseEvent, f"response.{'incomplete' if status == 'cancelled' else status}", response)

    def emit_end(self, response: Json, error: ApiError | None) -> None:
        """Adds the terminal event. The SDK raises only for an `error` event, so a failure has one of those first."""
        if error and response["status"] == "failed":
            self.emit(ErrorEvent, "error", error.code, error.message, error.param, error.fields())
        self.emit_status(response)

    def take(self) -> list[Event]:
        events, self.pending = self.pending, []
        return events
