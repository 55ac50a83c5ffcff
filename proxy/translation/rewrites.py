"""Ways to send an engine less than the whole history."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from proxy.translation.entries import (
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
_PLACEHOLDERS = {"image": IMAGE_PLACEHOLDER, "audio": IMAGE_PLACEHOLDER.replace("An image", "Audio")}
_MODALITIES = {"image_url": "image", "input_audio": "audio"}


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


def modalities_in(entries: Iterable[Entry]) -> list[str]:
    """The modality of each piece of media, in order."""
    holders = (entry for entry in entries if isinstance(entry, Message | ToolResult))
    return [_MODALITIES[piece["type"]] for entry in holders for piece in entry.pieces if isinstance(piece, dict)]


def _split_media(entries: Sequence[Entry]) -> tuple[Sequence[Entry], list[Entry], list[Entry]]:
    """The entries that the model has seen, the new results of tools, and the new messages."""
    start = unanswered_from(entries)
    results: list[Entry] = [entry for entry in entries[start:] if isinstance(entry, ToolResult)]
    return entries[:start], results, [entry for entry in entries[start:] if isinstance(entry, Message)]


def users_new_modalities(entries: Sequence[Entry]) -> list[str]:
    """The modality of each piece of media that the user has just sent. No placeholder may stand in for those."""
    return modalities_in(_split_media(entries)[2])


def with_fewer_images(entries: Sequence[Entry], most: int | None) -> list[Entry] | None:
    """The history with its oldest images replaced by placeholders, down to `most` or else by half.

    A tool's new images go only after all that the model has seen, and audio after all images. Returns None if nothing
    can go but what the user has just sent.
    """
    seen, results, messages = _split_media(entries)
    old, from_tools, from_user = (modalities_in(part).count("image") for part in (seen, results, messages))
    if most is not None and from_user > most:
        return None
    if old or from_tools:
        modality = "image"
        surplus = ((old or from_tools) + 1) // 2 if most is None else max(old + from_tools + from_user - most, 1)
    else:
        modality, surplus = "audio", len(modalities_in([*seen, *results]))
    if not surplus:
        return None
    rewritten = list(entries)
    for index, entry in enumerate(entries):
        if surplus and (index < len(seen) or isinstance(entry, ToolResult)):
            rewritten[index] = with_placeholders(entry, modality, surplus)
            surplus = max(surplus - modalities_in([entry]).count(modality), 0)
    return rewritten


def with_placeholders(entry: Entry, modality: str, most: int | None = None) -> Entry:
    """The entry with a placeholder for each piece of that modality, or for the first `most`."""
    if not isinstance(entry, Message | ToolResult):
        return entry
    pieces = list(entry.pieces)
    found = [
        at for at, piece in enumerate(pieces) if isinstance(piece, dict) and _MODALITIES[piece["type"]] == modality
    ]
    for position in found[:most]:
        pieces[position] = _PLACEHOLDERS[modality]
    return replace(entry, pieces=pieces) if found else entry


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
