"""The events of a streamed response. They stay objects until a sink encodes them.

An event never changes once it is made, since a sink may encode it after the response has moved on.
"""

from collections.abc import Sequence
from typing import override

import msgspec
from msgspec import Struct

from proxy.wire.codec import Json

ITEM_ADDED = "response.output_item.added"
ITEM_DONE = "response.output_item.done"
TERMINAL_TYPES = ("response.completed", "response.incomplete", "response.failed")


class Position(Struct, frozen=True, omit_defaults=True, gc=False):
    """The output item that an event is about, and the part within it if there is one."""

    item_id: str
    output_index: int
    content_index: int | None = None
    summary_index: int | None = None


class Event(Struct, frozen=True, gc=False):
    """One event of a stream."""

    type: str
    sequence_number: int

    def fields(self) -> Json:
        """The event as the API writes it."""
        return msgspec.structs.asdict(self)


class ResponseEvent(Event, frozen=True):
    """The whole Response, sent when it is created, at each change of status, and as a heartbeat."""

    response: Json


class ErrorEvent(Event, frozen=True):
    """Why a response failed. The specification nests the error's fields and the SDK does not, so it has both."""

    code: str
    message: str
    param: str | None
    error: Json


class ItemEvent(Event, frozen=True):
    """An output item that has been added, or is done."""

    output_index: int
    item: Json


class ContentEvent(Event, frozen=True):
    """A step within an item: a part added or done, a text done, or a hosted tool's progress."""

    position: Position
    content: Json

    @override
    def fields(self) -> Json:
        return _located(self, self.position) | self.content


class DeltaEvent(Event, frozen=True):
    """More text for an item. Only output text has `logprobs`."""

    position: Position
    delta: str
    logprobs: Sequence[Json] | None = None

    @override
    def fields(self) -> Json:
        logprobs = {} if self.logprobs is None else {"logprobs": self.logprobs}
        return _located(self, self.position) | logprobs | {"delta": self.delta}


def _located(event: Event, position: Position) -> Json:
    return {"type": event.type, "sequence_number": event.sequence_number, **msgspec.to_builtins(position)}


def parse_event(fields: Json) -> Event:
    """The reverse of `Event.fields`, for events that the gateway wrote."""
    if "item_id" not in fields:
        return (ResponseEvent if "response" in fields else ItemEvent if "item" in fields else ErrorEvent)(**fields)
    content = fields.copy()
    kind, number = content.pop("type"), content.pop("sequence_number")
    position = Position(**{name: content.pop(name) for name in Position.__struct_fields__ if name in content})
    if "delta" in content:
        return DeltaEvent(kind, number, position, **content)
    return ContentEvent(kind, number, position, content)
