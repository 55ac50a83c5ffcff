"""Entries: a history reduced to what decides the prompt. The API's many item types all become these few."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from proxy.translation.provider_state import ProviderState
from proxy.wire.codec import Json

type Content = str | Json
"""Text, or an image or audio part in its Chat Completions form."""

_MEDIA_SIZE = 4000


class ToolKey(NamedTuple):
    """What identifies a tool: its kind (such as `function` or `shell`), its namespace or server, and its name."""

    kind: str
    namespace: str | None
    name: str


class Message(Struct):
    """Something that the system, the user or the assistant said."""

    role: Literal["system", "user", "assistant"]
    pieces: list[Content]


class Reasoning(Struct, omit_defaults=True):
    """The model's reasoning. One that has its provider's state is sealed whole, so its fields are a stored format."""

    text: str
    state: ProviderState | None = None


class ToolCall(Struct):
    """A call that the model made, with its arguments as a JSON object."""

    call_id: str
    tool: ToolKey
    arguments: str
    optional: bool = False
    """If it has no result, it is left out of the prompt and is no error."""


class ToolResult(Struct):
    """The result of a call."""

    call_id: str
    pieces: list[Content]
    stored: bool = False
    """It was accepted once, so if its call is missing, a deletion took it."""


class Deletion(Struct):
    """The place from which a turn or an item was deleted."""


class ControlItem(Struct, eq=False):
    """An item that sets up the turn, such as its tools, its effort or an approval. It adds no message."""

    item: object
    """The parsed item. Whoever acts on such items finds its own by their class."""
    stored: bool = False
    encoded: bytes = b""
    """The whole item, if its `tools` were dropped from `item`. Parsed, they take many times their length."""


class CompactionTrigger(Struct):
    """A request to compact the history before it."""


class SetAside(Struct):
    """The place where a conversation's turn began to answer. Calls that have no result yet are other turns' calls.

    They are left out of the prompt, and each comes back at the place of its result.
    """

    calls: list[ToolCall] = []
    """Such calls from a history that a summary has replaced."""


class Summary(Struct, omit_defaults=True):
    """A summary that replaces the entries before it.

    `rules` are the system messages that it keeps, and `request` is what the user had asked and not had answered. A
    compaction item seals this, so its fields are a stored format.
    """

    text: str
    rules: list[str]
    request: list[Content]
    waiting: list[ToolCall] = []
    """Calls of a conversation's other turns whose results may yet come."""


type Entry = (
    Message | Reasoning | ToolCall | ToolResult | Deletion | SetAside | ControlItem | CompactionTrigger | Summary
)


def from_assistant(entry: Entry) -> bool:
    return isinstance(entry, Reasoning | ToolCall) or (isinstance(entry, Message) and entry.role == "assistant")


def ends_a_request(entry: Entry) -> bool:
    """Whether a summary after it replaces the user's messages too. If none does, the client chose to keep those."""
    return from_assistant(entry) or isinstance(entry, CompactionTrigger)


def is_message_from(role: str, entry: Entry) -> bool:
    return isinstance(entry, Message) and entry.role == role


def estimated_size(entry: Entry) -> int:
    """Roughly how many characters of the prompt an entry takes."""
    match entry:
        case Message(pieces=pieces) | ToolResult(pieces=pieces):
            return 16 + sum(len(piece) if isinstance(piece, str) else _MEDIA_SIZE for piece in pieces)
        case Reasoning(text) | ToolCall(arguments=text):
            return 16 + len(text)
    return 0


def joined(pieces: Iterable[Content | None]) -> str:
    """The texts among `pieces`, with a blank line between them."""
    return "\n\n".join([piece for piece in pieces if piece and isinstance(piece, str)])
