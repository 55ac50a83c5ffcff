"""What is worked out from a whole history on every turn. Each goes on from what it found for the turn before."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from proxy.translation.entries import Entry, Message, Reasoning, from_assistant, is_message_from, weight
from proxy.translation.transcript import PLAIN, MessageStyle, Transcript
from proxy.wire.codec import encode


def in_style(transcript: Transcript, style: MessageStyle) -> Transcript:
    return transcript if style == PLAIN else transcript.fold(Transcript.extend, Transcript(style), style)


def without_earlier_reasoning(transcript: Transcript, style: MessageStyle) -> Transcript:
    """Keeps only the reasoning that follows the last user message."""
    empty = Transcript(style)
    return transcript.fold(_forget_reasoning, (empty, empty), style)[0]


def _forget_reasoning(so_far: tuple[Transcript, Transcript], added: Sequence[Entry]) -> tuple[Transcript, Transcript]:
    """The second of the pair has no reasoning at all, and is what the first goes back to at a user message."""
    shown, bare = so_far
    if spoken := [index for index, entry in enumerate(added, 1) if is_message_from("user", entry)]:
        shown = bare = bare.extend(_unreasoned(added[: spoken[-1]]))
        added = added[spoken[-1] :]
    return shown.extend(added), bare.extend(_unreasoned(added))


def _unreasoned(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry, Reasoning)]


def total_weight(transcript: Transcript) -> int:
    return transcript.fold(_add_weight, 0)


def _add_weight(so_far: int, added: Sequence[Entry]) -> int:
    return so_far + sum(map(weight, added))


def thread_digest(transcript: Transcript) -> bytes:
    """A digest of all that came before the first answer. Every later turn, chained or replayed, shares it."""
    return transcript.fold(_add_to_digest, (b"", False))[0]


def _add_to_digest(so_far: tuple[bytes, bool], added: Sequence[Entry]) -> tuple[bytes, bool]:
    digest, answered = so_far
    if answered:
        return so_far
    unanswered = list(takewhile(lambda entry: not from_assistant(entry), added))
    for entry in unanswered:
        if isinstance(entry, Message):
            digest = sha256(digest + encode(entry.pieces)).digest()
    return digest, len(unanswered) < len(added)
