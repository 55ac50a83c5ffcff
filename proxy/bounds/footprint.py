"""Estimates the memory that JSON will take, before any of it is parsed: a request's body, or what is stored.

The factors are measured, and `tests/bounds/test_footprint.py` holds them to a worker's real peak.
"""

import asyncio
from collections.abc import Mapping

from msgspec import Raw

from proxy.settings import MIB

LARGE = MIB
"""A body up to this size is parsed in one step. So its passing copies are gone before another request makes any."""

SMALL_COPIES = 4
"""As it was sent, as text, as chat messages, and on its way to the engine."""
_LARGE_COPIES = 5
_STORED_COPIES = 3
"""The record, its compressed form, and the store's command."""
_ECHOED_COPIES = 12
"""Whatever is not `input` may be repeated in each status event, and in a background turn's log."""
_WIDE_COPIES = 4
"""One emoji makes Python keep a whole string, and all that is joined to it, at four bytes a character."""

_MARK_SIZES = {b"{": 256, b"[": 128, b",": 96}
"""What the parser and the validator make for an object, an array and each further value."""
_OTHER_BYTES = bytes(set(range(256)) - set(b"".join(_MARK_SIZES)))
_MEDIA_KEYS = (b"image_url", b"url", b"data")
_PASSTHROUGH_PROMPTS = ("messages", "prompt")
_HISTORIES = ("input", *_PASSTHROUGH_PROMPTS)
_BLOCK = 64 * 1024
_FEW = 1024


def for_bytes(size: int) -> int:
    """The memory for a body of this size, as far as that is known before it is read."""
    return size * (_LARGE_COPIES if size > LARGE else SMALL_COPIES)


def for_values(document: bytes) -> int:
    """At least the memory for the values in some JSON. Marks within strings count too, which is quicker."""
    marks = document.translate(None, _OTHER_BYTES)
    return sum(size * marks.count(mark) for mark, size in _MARK_SIZES.items())


class _Survey:
    """Goes through JSON a block at a time, and tells what is within strings from what is between them."""

    def __init__(self) -> None:
        self.values = 0
        """The memory for its objects, arrays and other values."""
        self.is_wide = False
        self.media = 0
        """Its bytes of images and sound, which are never joined to text."""
        self._in_string = self._in_media = False
        self._escape = b""

    def read(self, document: bytes, start: int, end: int) -> None:
        for offset in range(start, min(end, len(document)), _BLOCK):
            self._read_block(document[offset : min(offset + _BLOCK, end)])

    def _read_block(self, block: bytes) -> None:
        block, self._escape = self._escape + block, b""
        if has_escapes := b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" if block.endswith(b"\\") else b""
        pieces = block.split(b'"')  # They lie within and between strings by turns.
        if not block.isascii() or (has_escapes and b"\\u" in block):
            self.is_wide = True
            if self._in_media and not (pieces[0].isascii() and b"\\u" not in pieces[0]):
                self.media, self._in_media = 0, False
        if len(pieces) == 1 and self._in_string:
            self.media += len(block) if self._in_media else 0
            return
        self.values += for_values(b"".join(pieces[self._in_string :: 2]))
        self._in_string ^= len(pieces) % 2 == 0
        self._in_media = self._in_string and len(pieces) > 2 and pieces[-3] in _MEDIA_KEYS and pieces[-1].isascii()


async def for_parsing(body: bytes) -> int:
    """What a large JSON body adds to `for_bytes` by its many values, and by text that is not ASCII."""
    survey = _Survey()
    for start in range(0, len(body), MIB):
        survey.read(body, start, start + MIB)
        await asyncio.sleep(0)
    return survey.values + (_WIDE_COPIES * (len(body) - survey.media) if survey.is_wide else 0)


def parsed_size(document: bytes) -> int:
    """The memory that some stored JSON takes once it has been parsed and encoded again."""
    if document.isascii() and b"\\u" not in document:
        copies = 2
    else:
        copies = 2 + _WIDE_COPIES if b"\xf0" in document or b"\\ud8" in document else 4
    if (values := for_values(document)) > len(document) + MIB:
        (survey := _Survey()).read(document, 0, len(document))  # They may be no more than a table in a text.
        values = survey.values
    return copies * len(document) + values


def for_members(members: Mapping[str, Raw], size: int) -> int:
    """What a JSON body of `size` bytes adds by its members: for being echoed and stored or, if it is small, parsed."""
    if size <= _FEW:
        return 0
    rest = [member for name, member in members.items() if name not in _HISTORIES]
    if size <= LARGE:
        # An agent's history is most of its body, and is seldom parsed again. Its reader reserves for what is new.
        return for_values(b",".join(rest))
    stored = bytes(members.get("store", b"")) != b"false" and not members.keys() & _PASSTHROUGH_PROMPTS
    return _ECHOED_COPIES * sum(map(len, rest)) + (_STORED_COPIES * size if stored else 0)
