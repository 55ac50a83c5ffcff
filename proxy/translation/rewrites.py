"""Ways to send an engine less than the whole history."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from proxy.translation.entries import (
    Content,
    Deletion,
    Entry,
    Message,
    SetAside,
    ToolCall,
    ToolResult,
    estimated_size,
    from_assistant,
    is_message_from,
    joined,
)
from proxy.translation.rounds import pair_up
from proxy.translation.toolset import function_name

IMAGE_PLACEHOLDER = "[An image was here. It was left out because the model could not take it.]"


def _last_user_message(entries: Sequence[Entry]) -> int:
    return next((index for index in reversed(range(len(entries))) if is_message_from("user", entries[index])), 0)


def unanswered_from(entries: Sequence[Entry]) -> int:
    """The index from which the model has not seen the history: its last user messages, or else its last results."""
    start = len(entries)
    while start and not from_assistant(entries[start - 1]) and not isinstance(entries[start - 1], ToolResult):
        start -= 1
    if not any(is_message_from("user", entry) for entry in entries[start:]):
        while start and not from_assistant(entries[start - 1]):
            start -= 1
    return start


def _is_image(piece: Content) -> bool:
    return isinstance(piece, dict) and piece["type"] == "image_url"


def _count_images(entries: Sequence[Entry]) -> int:
    return sum(
        _is_image(piece) for entry in entries if isinstance(entry, Message | ToolResult) for piece in entry.pieces
    )


def with_fewer_images(entries: Sequence[Entry], most: int | None) -> list[Entry] | None:
    """The history with its oldest images replaced by placeholders, down to `most` or else by half.

    Returns None if that would take an image which the model has not seen yet.
    """
    start = unanswered_from(entries)
    old, new = _count_images(entries[:start]), _count_images(entries[start:])
    if not old or (most is not None and new > most):
        return None
    surplus = (old + 1) // 2 if most is None else max(old + new - most, 1)
    rewritten = list(entries)
    for index, entry in enumerate(entries[:start]):
        if surplus and isinstance(entry, Message | ToolResult):
            pieces = list(entry.pieces)
            for position, piece in enumerate(pieces):
                if surplus and _is_image(piece):
                    pieces[position] = IMAGE_PLACEHOLDER
                    surplus -= 1
            rewritten[index] = replace(entry, pieces=pieces)
    return rewritten


def truncations(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Ever shorter histories, each about half as long as the one before. System items and the request always stay.

    Cuts lie on a grid that is measured from the start of the history. So they stay where they are while it grows, on
    any replica, and the engine keeps its prefix until the next big step.
    """
    offsets = [0, *accumulate(0 if is_message_from("system", entry) else estimated_size(entry) for entry in entries)]
    total = offsets[-1]
    request = _last_user_message(entries)
    while request and is_message_from("user", entries[request - 1]):
        request -= 1
    points = _cut_points(entries, request)
    previous = 0
    budget = 2 ** math.floor(math.log2(max(total - 1, 1)))
    while points and budget > 1:
        step = budget // 2
        must_go = math.ceil((total - budget) / step) * step
        cut = next((point for point in points if offsets[point] >= must_go), points[-1])
        if cut > previous:
            kept = [entry for at, entry in enumerate(entries[:cut]) if _survives(entry, in_request=at >= request)]
            yield [*kept, *entries[cut:]]
        previous, budget = cut, step


def _survives(entry: Entry, *, in_request: bool) -> bool:
    return (
        isinstance(entry, Deletion | SetAside)
        or is_message_from("system", entry)
        or (in_request and is_message_from("user", entry))
    )


def _cut_points(entries: Sequence[Entry], request: int) -> list[int]:
    """Where old turns start; and within the current turn, where its rounds of tool calls do."""
    pairs = pair_up(entries).pairs
    points = []
    last_result = -1
    previous: Entry | None = None
    for index, entry in enumerate(entries):
        new_turn = is_message_from("user", entry) and previous is not None and not is_message_from("user", previous)
        new_round = index > request and from_assistant(entry) and isinstance(previous, ToolResult)
        if (new_turn or new_round) and last_result < index:
            points.append(index)
        if index in pairs:
            last_result = max(last_result, pairs[index].last_result_at or -1)
        if estimated_size(entry) and not is_message_from("system", entry):
            previous = entry
    return points


def as_text(entries: Sequence[Entry]) -> str:
    """The history as one plain document, which can be cut anywhere."""
    parts: list[str] = []  # Joined once, so that a long text is copied once.
    for entry in entries:
        match entry:
            case Message("user" | "assistant"):
                parts += ["\n\n", f"[{entry.role}]\n", joined(entry.pieces)]
            case ToolCall():
                parts += ["\n\n", f"[assistant calls {function_name(entry.tool)}]\n", entry.arguments]
            case ToolResult():
                parts += ["\n\n", "[result]\n", joined(entry.pieces)]
    return "".join(parts[1:])
