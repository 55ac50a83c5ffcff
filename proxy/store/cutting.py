"""Where an encoded array of items is cut into the blobs that are stored once.

The blobs are put together again byte for byte, so any cut is safe. The content alone decides where they fall, so every
replica cuts a replay in the same places, and a change to one item changes only the blob around it.
"""

import re
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

_BLOB = 4096
"""The mean size of a blob that is made of small items. Smaller ones compress badly, and larger leave more to repeat."""
_MANY_BLOBS, _LARGE_BLOB = 2048, 16 * _BLOB
"""Once an input has given so many, the rest are larger: the store is busy for as long as it writes them."""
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


def replay_cuts(items: bytes, start: int = 0) -> list[int]:
    """The end of each blob after the cut at `start`. The few items after the last one are too little to be a blob."""
    cuts, view = [start], memoryview(items)

    def cut_between_items(start: int, stop: int) -> None:
        """An item ends a blob by its own hash, with a chance that grows with its length."""
        for end in _item_ends(items, start, stop):
            mean = _BLOB if len(cuts) < _MANY_BLOBS else _LARGE_BLOB
            if (
                end - start >= mean
                or end - cuts[-1] >= 4 * mean
                or xxh3_64_intdigest(view[start:end]) % mean < end - start
            ):
                cuts.append(end)
            start = end

    for media_start, media_end in media_spans(items, start):
        cut_between_items(start, media_start)
        cuts += media_start, (start := media_end)
    cut_between_items(start, len(items))
    return cuts[1:]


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
