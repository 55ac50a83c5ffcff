"""A history that has been read and translated, ready for a turn to follow."""

import re

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.settings import Settings
from proxy.store.conversations import Conversation
from proxy.store.turns import Address, NewTurn
from proxy.translation.transcript import EMPTY_TRANSCRIPT, Transcript
from proxy.translation.views import content_size
from proxy.wire.codec import decode
from proxy.wire.errors import invalid

_COMPACTION = re.compile(rb'"type"\s*:\s*"compaction"')


class Span(Struct, frozen=True, gc=False):
    """What one row gave a transcript: how many entries, and how many bytes of its size."""

    key: str
    entries: int
    size: int


class Spans(Struct, frozen=True):
    """The spans of some rows, after those of the rows before."""

    before: "Spans | None"
    added: list[Span]

    def in_order(self) -> list[Span]:
        spans: list[Span] = []
        link: Spans | None = self
        while link:
            spans += reversed(link.added)
            link = link.before
        return spans[::-1]


class LoadedHistory(Struct, frozen=True):
    """The chain or conversation that a turn follows, and where it ends in the store."""

    transcript: Transcript = field(default_factory=lambda: EMPTY_TRANSCRIPT)
    last_output: bytes = b"[]"
    """Output items that come after the transcript. They are translated with the next input, if there ever is one."""
    partition: str | None = None
    key: str = ""
    """The key of its newest stored row, which is the parent of the turn that follows."""
    version: str = ""
    """The partition's version when it was read. Another version means that something was deleted since."""
    size: int = 0
    """The bytes of its items in force, as stored before compression."""
    tokens: int = 0
    """How much of the model's context it filled, as far as an engine has said."""
    conversation: Conversation | None = None
    spans: Spans | None = None
    """For a conversation with no summary, which entries each row gave."""

    @property
    def tree(self) -> str | None:
        """The tree that a turn which follows it belongs to, or None if that turn starts a new one."""
        return Address.of_row(self.partition, self.key).locator.tree if self.partition else None

    @property
    def footprint(self) -> int:
        """The memory that it keeps alive, with the further copies of its messages that turns have made."""
        transcript = self.transcript
        return transcript.footprint + transcript.folds.copies * transcript.copy_size + len(self.last_output)

    def size_with(self, items: bytes, with_input: Transcript) -> int:
        """Its size once a turn's input has been added. What a compaction among those items replaces is left out."""
        size = self.size + len(items)
        return min(size, content_size(with_input)) if with_input.is_summarised and may_hold_compaction(items) else size

    def followed_by(self, turn: NewTurn, with_input: Transcript) -> "LoadedHistory":
        """The history after one more turn. `with_input` is this transcript with that turn's input added."""
        output = bytes(turn.response["output"])
        if may_hold_compaction(output) and any(item["type"] == "compaction" for item in decode(output)):
            with_input = with_input.awaiting_summary()
            size = content_size(with_input)
        else:
            size = self.size_with(turn.input, with_input)
        return replace(
            self,
            transcript=with_input,
            last_output=output,
            size=size + len(output),
            tokens=turn.tokens,
            conversation=None,
            spans=None,
        )


NO_HISTORY = LoadedHistory()


def may_hold_compaction(items: bytes) -> bool:
    """A quick test of encoded items. Words in a text do not pass it, since the quotes there are escaped."""
    return b'"compaction"' in items and _COMPACTION.search(items) is not None


def check_history_size(size: int, settings: Settings, param: str = "input") -> None:
    if size > settings.max_history:
        message = f"The history is larger than this gateway's limit of {settings.max_history} bytes."
        raise invalid(param, message, "context_length_exceeded")
