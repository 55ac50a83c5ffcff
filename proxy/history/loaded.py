"""A history that has been read and translated, ready for a turn to follow."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.settings import Settings
from proxy.store.conversations import Conversation
from proxy.store.turns import Address, NewTurn
from proxy.translation.transcript import EMPTY_TRANSCRIPT, Transcript
from proxy.wire.errors import invalid


class LoadedHistory(Struct, frozen=True):
    """The chain or conversation that a turn follows, and where it ends in the store."""

    transcript: Transcript = EMPTY_TRANSCRIPT
    last_output: bytes = b"[]"
    """Output items that come after the transcript. They are translated with the next input, if there ever is one."""
    partition: str | None = None
    key: str = ""
    """The key of its newest stored row, which is the parent of the turn that follows."""
    uses: str = ""
    """The shared rows that the newest row uses."""
    version: str = ""
    """The partition's version when it was read. Another version means that something was deleted since."""
    size: int = 0
    """In bytes, as stored before compression."""
    tokens: int = 0
    """How much of the model's context it filled, as far as an engine has said."""
    conversation: Conversation | None = None
    unencoded_size: int = 0
    """Bytes that are not encoded as messages yet. Each turn that follows encodes them for itself."""

    @property
    def tree(self) -> str | None:
        """The tree that a turn which follows it belongs to, or None if that turn starts a new one."""
        return Address.of_row(self.partition, self.key).locator.tree if self.partition else None

    def followed_by(self, turn: NewTurn, with_input: Transcript) -> "LoadedHistory":
        """The history after one more turn. `with_input` is this transcript with that turn's input added."""
        output = bytes(turn.response["output"])
        added = len(turn.input) + len(output)
        return replace(
            self,
            transcript=with_input,
            last_output=output,
            size=self.size + added,
            tokens=turn.tokens,
            conversation=None,
            unencoded_size=added,
        )


NO_HISTORY = LoadedHistory()


def check_history_size(size: int, settings: Settings) -> None:
    if size > settings.max_history:
        message = f"The history is larger than this gateway's limit of {settings.max_history} bytes."
        raise invalid("input", message, "context_length_exceeded")
