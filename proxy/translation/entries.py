"""History, reduced to what decides the prompt. The many item types of the wire all become these few."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from proxy.wire.codec import Json

Content = str | Json
"""Text, or an image or audio part in its Chat Completions form."""

_MEDIA_WEIGHT = 4000


class ToolKey(NamedTuple):
    kind: str
    namespace: str | None
    name: str


class Message(Struct):
    role: Literal["system", "user", "assistant"]
    pieces: list[Content]


class Reasoning(Struct):
    text: str


class ToolCall(Struct):
    call_id: str
    tool: ToolKey
    arguments: str
    optional: bool = False
    """Left out, not refused, when nothing answers it."""


class ToolResult(Struct):
    call_id: str
    pieces: list[Content]
    stored: bool = False
    """It was accepted once, so if its call is missing, a deletion took it."""


class Deletion(Struct):
    """Where a turn or an item was deleted."""


class ControlItem(Struct, eq=False):
    """An item that sets up the turn (tools, effort, approvals) and adds no message."""

    item: object
    """The parsed item. Whoever acts on such items finds its own by their class."""
    stored: bool = False


class CompactionTrigger(Struct):
    """Asks for the history to be compacted."""


class Summary(Struct):
    """Stands in for what came before it. This is what a compaction item seals, so its fields are a stored format."""

    text: str
    rules: list[str]
    request: list[Content]


Entry = Message | Reasoning | ToolCall | ToolResult | Deletion | ControlItem | CompactionTrigger | Summary


def from_assistant(entry: Entry) -> bool:
    return isinstance(entry, Reasoning | ToolCall) or (isinstance(entry, Message) and entry.role == "assistant")


def is_message_from(role: str, entry: Entry) -> bool:
    return isinstance(entry, Message) and entry.role == role


def weight(entry: Entry) -> int:
    """Roughly how many characters of the prompt an entry takes."""
    match entry:
        case Message(pieces=pieces) | ToolResult(pieces=pieces):
            return 16 + sum(len(piece) if isinstance(piece, str) else _MEDIA_WEIGHT for piece in pieces)
        case Reasoning(text) | ToolCall(arguments=text):
            return 16 + len(text)
    return 0


def joined(pieces: Iterable[Content | None]) -> str:
    """The texts among `pieces`, with a blank line between them."""
    return "\n\n".join([piece for piece in pieces if piece and isinstance(piece, str)])
