"""Estimates the memory that JSON will take, before any of it is parsed: a request's body, or what is stored.

The factors are measured, and `tests/bounds/test_footprint.py` holds them to a worker's real peak.
"""

import asyncio
import re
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

_MARK_SIZES = {b"{": 256, b"[": 128, b",": 96}
"""What the parser and the validator make for an object, an array and each further value."""
_OTHER_BYTES = bytes(set(range(256)) - set(b"".join(_MARK_SIZES)))
_MEDIA_KEYS = (b"image_url", b"url", b"data")
_PASSTHROUGH_PROMPTS = ("messages", "prompt")
_HISTORIES = ("input", *_PASSTHROUGH_PROMPTS)
_BLOCK = 64 * 1024
FEW = 1024
"""What is parsed from so few bytes is within what any request reserves."""
_FOUR_BYTE_LEADS = b"\xf0\xf1\xf2\xf3\xf4"
_SURROGATE = re.compile(rb"\\u(?:[dD][89abAB]|[dD]?$)")
"""The start of a pair, or an escape that a block's end has cut short."""


def for_bytes(size: int) -> int:
    """The memory for a body of this size, as far as that is known before it is read."""
    return size * (_LARGE_COPIES if size > LARGE else SMALL_COPIES)


def for_values(document: bytes) -> int:
    """At least the memory for the values in some JSON. Marks within strings count too, which is quicker."""
    marks = document.translate(None, _OTHER_BYTES)
    return sum(size * marks.count(mark) for mark, size in _MARK_SIZES.items())


def _widening(document: bytes) -> int:
    """The further copies that text takes if it is not ASCII.

    Python keeps a whole string, and all that is joined to it, at the width of its widest character, which for an emoji
    is four bytes. It keeps a copy in UTF-8 too.
    """
    has_escapes = b"\\" in document and b"\\u" in document
    if document.isascii() and not has_escapes:
        return 0
    if any(lead in document for lead in _FOUR_BYTE_LEADS) or (has_escapes and _SURROGATE.search(document)):
        return 4
    return 2


class _Survey:
    """Goes through JSON a block at a time, and tells what is within strings from what is between them."""

    def __init__(self) -> None:
        self.values = 0
        """The memory for its objects, arrays and other values."""
        self.widening = 0
        self.media = 0
        """Its bytes of images and sound, which are never joined to text."""
        self._in_string = self._in_media = False
        self._escape = b""

    def read(self, document: bytes, start: int, end: int) -> None:
        for offset in range(start, min(end, len(document)), _BLOCK):
            self._read_block(document[offset : min(offset + _BLOCK, end)])

    def added_size(self, size: int) -> int:
        """What the values and the wide text add to the plain copies of a document of `size` bytes."""
        return self.values + self.widening * (size - self.media)

    def _read_block(self, block: bytes) -> None:
        block, self._escape = self._escape + block, b""
        if b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" if block.endswith(b"\\") else b""
        pieces = block.split(b'"')  # They lie within and between strings by turns.
        if widening := _widening(block):
            self.widening = max(self.widening, widening)
            if self._in_media and _widening(pieces[0]):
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
    return survey.added_size(len(body))


def parsed_size(document: bytes) -> int:
    """The memory that some JSON takes once it has been parsed and encoded again."""
    size, values, widening = len(document), for_values(document), _widening(document)
    if values + widening * size > size + MIB:  # That much is worth a closer look: it may be a table, or an image.
        (survey := _Survey()).read(document, 0, size)
        return 2 * size + survey.added_size(size)
    return (2 + widening) * size + values


def for_members(members: Mapping[str, Raw], size: int) -> int:
    """What a JSON body of `size` bytes adds by its members: for being echoed and stored or, if it is small, parsed."""
    if size <= FEW:
        return 0
    rest = [member for name, member in members.items() if name not in _HISTORIES]
    if size <= LARGE:
        # An agent's history is most of its body, and is seldom parsed again. Its reader reserves for what is new.
        return for_values(b",".join(rest))
    stored = bytes(members.get("store", b"")) != b"false" and not members.keys() & _PASSTHROUGH_PROMPTS
    return _ECHOED_COPIES * sum(map(len, rest)) + (_STORED_COPIES * size if stored else 0)
