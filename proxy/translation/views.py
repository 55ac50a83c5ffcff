"""Values that are derived from a whole history on every turn. Each goes on from its value for the turn before."""

from collections.abc import Sequence

from proxy.translation.entries import Entry, Reasoning, estimated_size, from_assistant, is_message_from
from proxy.translation.rewrites import modalities_in
from proxy.translation.transcript import PLAIN, MessageStyle, Transcript
from proxy.wire.codec import encode


def in_style(transcript: Transcript, style: MessageStyle) -> Transcript:
    """The history rendered in another style."""
    return transcript if style == PLAIN else transcript.fold(Transcript.extend, Transcript(style), style, copies=1)


def without_earlier_reasoning(transcript: Transcript, style: MessageStyle) -> Transcript:
    """The history with only the reasoning that follows the last user message."""
    empty = Transcript(style)
    return transcript.fold(_drop_earlier_reasoning, (empty, empty), style, copies=2)[0]


def _drop_earlier_reasoning(
    so_far: tuple[Transcript, Transcript], added: Sequence[Entry]
) -> tuple[Transcript, Transcript]:
    """One step of the fold. Its second transcript has no reasoning, and replaces the first at a user message."""
    shown, bare = so_far
    if spoken := [index for index, entry in enumerate(added, 1) if is_message_from("user", entry)]:
        shown = bare = bare.extend(_without_reasoning(added[: spoken[-1]]))
        added = added[spoken[-1] :]
    return shown.extend(added), bare.extend(_without_reasoning(added))


def _without_reasoning(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry, Reasoning)]


def total_size(transcript: Transcript) -> int:
    return transcript.fold(_add_size, 0)


def _add_size(so_far: int, added: Sequence[Entry]) -> int:
    return so_far + sum(map(estimated_size, added))


def content_size(transcript: Transcript) -> int:
    """Roughly the bytes of what is in force in a history, with its media at their full size."""
    return transcript.fold(_add_content, 0) + transcript.control_items.footprint


def _add_content(so_far: int, added: Sequence[Entry]) -> int:
    return so_far + sum(len(encode(entry)) for entry in added if estimated_size(entry))


def modalities(transcript: Transcript) -> frozenset[str]:
    """The kinds of media in a history."""
    return transcript.fold(_add_modalities, frozenset[str]())


def _add_modalities(so_far: frozenset[str], added: Sequence[Entry]) -> frozenset[str]:
    return so_far.union(found) if (found := modalities_in(added)) else so_far


def has_answer(transcript: Transcript) -> bool:
    return transcript.fold(_or_answer, False)


def _or_answer(so_far: bool, added: Sequence[Entry]) -> bool:
    return so_far or any(map(from_assistant, added))
