"""Where an encoded array of items is cut into the pieces that are stored once.

The pieces are put together again byte for byte, so any cut is safe. The content alone decides where they fall, so every
replica cuts a replay in the same places, and a change to one item changes only the piece around it.
"""

import re
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

_PIECE = 2048
"""The mean size of a piece that is made of small items."""
_FULL_PIECE = 8 * _PIECE
_FULL_GROUP = 64
_MEDIA_FROM = 2048
_MEDIA = re.compile(rb'"(?:image_url|file_data|data|url)"\s*:\s*"')
_ITEM_END = re.compile(rb'\}(?=\s*,\s*\{\s*")')  # Within a text, that last quote would be escaped.


def media_spans(items: bytes, start: int = 0) -> Iterator[tuple[int, int]]:
    """The start and the end of each large image, file or sound."""
    while found := _MEDIA.search(items, start):
        start = max(items.find(b'"', found.end()), found.end())
        if start - found.end() >= _MEDIA_FROM:
            yield found.end(), start


def replay_cuts(items: bytes, start: int = 0) -> Iterator[int]:
    """The end of each piece after the cut at `start`. The few items after the last one are too little to be a piece."""
    for media_start, media_end in media_spans(items, start):
        yield from _cuts_between_items(items, start, _item_ends(items, start, media_start))
        yield from (media_start, media_end)
        start = media_end
    yield from _cuts_between_items(items, start, _item_ends(items, start, len(items)))


def groups(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    """Cuts a list of digests into runs of about sixteen. As with items, each decides for itself whether it ends one."""
    start = 0
    for end, key in enumerate(keys, 1):
        if end == len(keys) or end - start == _FULL_GROUP or (end - start > 1 and key.endswith("0")):
            yield keys[start:end]
            start = end


def _item_ends(items: bytes, start: int, end: int) -> Iterator[int]:
    yield from (found.end() for found in _ITEM_END.finditer(items, start, end))
    if end == len(items) and (last := items.rfind(b"}", start)) >= 0:
        yield last + 1


def _cuts_between_items(items: bytes, start: int, ends: Iterator[int]) -> Iterator[int]:
    """An item ends a piece by its own hash, with a chance that grows with its length."""
    view, last_cut = memoryview(items), start
    for end in ends:
        length = end - start
        if length >= _PIECE or end - last_cut >= _FULL_PIECE or xxh3_64_intdigest(view[start:end]) % _PIECE < length:
            yield (last_cut := end)
        start = end
