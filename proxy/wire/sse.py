"""Events as Server-Sent Events. No other module knows how a frame is laid out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from msgspec import Raw

from proxy.wire.codec import Json, decode, encode
from proxy.wire.events import TERMINAL_TYPES, DeltaEvent, Event, Position, parse_event

DONE = b"data: [DONE]\n\n"
_TERMINAL_LINES = tuple(f"event: {kind}\n".encode() for kind in TERMINAL_TYPES)


def _frame(fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode(fields))


class SseEncoder:
    """Encodes the events of one stream.

    The deltas of one text differ only in their number and their text, so they are filled into a template.
    """

    __slots__ = ("_position", "_template")

    def __init__(self) -> None:
        self._position: Position | None = None
        self._template = b""

    def encode(self, events: Iterable[Event]) -> bytes:
        frames = []
        for event in events:
            if type(event) is DeltaEvent and not event.logprobs:
                if event.position is not self._position:
                    self._use_template_of(event)
                frames.append(self._template % (event.sequence_number, encode(event.delta)))
            else:
                frames.append(_frame(event.fields()))
        return b"".join(frames)

    def _use_template_of(self, event: DeltaEvent) -> None:
        # The other fields are the gateway's own words and ids, so none holds a percent sign.
        self._position = event.position
        self._template = _frame(event.fields() | {"sequence_number": Raw(b"%d"), "delta": Raw(b"%b")})


class EventChunk(NamedTuple):
    """Consecutive events, from sequence number `start` up to `end`, already encoded.

    A background turn's log keeps its events this way, so that any number of readers can stream them as they are.
    """

    start: int
    end: int
    frames: bytes

    @classmethod
    def of(cls, events: Sequence[Event]) -> Self:
        return cls(events[0].sequence_number, events[-1].sequence_number + 1, SseEncoder().encode(events))

    @classmethod
    def keep_alive(cls, start: int) -> Self:
        """A chunk of no events. It is a comment, which clients skip."""
        return cls(start, start, b": keep-alive\n\n")

    def events(self) -> list[Event]:
        frames = self.frames.split(b"\n\n")[:-1]
        return [parse_event(decode(frame.partition(b"\ndata: ")[2])) for frame in frames]

    def starting_at(self, start: int) -> "EventChunk":
        """The chunk without its events before `start`."""
        if start <= self.start:
            return self
        return EventChunk(start, self.end, self.frames.split(b"\n\n", start - self.start)[-1])

    @property
    def is_terminal(self) -> bool:
        """Whether its last event ends the stream."""
        return self.frames.startswith(_TERMINAL_LINES, self.frames.rfind(b"\nevent: ") + 1)
