"""Estimates the memory that a request's body takes while it is served, before any of it is parsed.

The factors are measured, and `tests/bounds/test_footprint.py` holds them to a worker's real peak.
"""

import asyncio
from collections.abc import Mapping

from msgspec import Raw

from proxy.settings import MIB

LARGE = MIB
"""A body up to this size is parsed in one step. So its passing copies are gone before another request makes any."""

_COPIES = 4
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
_HISTORIES = ("input", "messages", "prompt")
_BLOCK = 64 * 1024
_FEW = 1024


def for_bytes(size: int) -> int:
    """The memory for a body of this size, as far as that is known before it is read."""
    return size * (_LARGE_COPIES if size > LARGE else _COPIES)


def for_values(document: bytes) -> int:
    """At least the memory for the values in some JSON. Marks within strings count too, which is quicker."""
    marks = document.translate(None, _OTHER_BYTES)
    return sum(size * marks.count(mark) for mark, size in _MARK_SIZES.items())


async def for_parsing(body: bytes) -> int:
    """What a large JSON body adds to `for_bytes` by its many values, and by text that is not ASCII."""
    values = media = 0
    in_string = in_media = wide = False
    escape = b""
    for start in range(0, len(body), _BLOCK):
        block, escape = escape + body[start : start + _BLOCK], b""
        if b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if block.endswith(b"\\") else b""
        if not block.isascii() or (b"\\" in block and b"\\u" in block):
            wide, media, in_media = True, 0 if in_media and b'"' not in block else media, False
        if in_string and b'"' not in block:
            media += len(block) if in_media else 0
        else:
            pieces = block.split(b'"')  # They lie within and between strings by turns.
            values += for_values(b"".join(pieces[in_string::2]))
            in_string ^= len(pieces) % 2 == 0
            in_media = in_string and len(pieces) > 2 and pieces[-3] in _MEDIA_KEYS and pieces[-1].isascii()
        if not start % MIB:
            await asyncio.sleep(0)
    return values + (_WIDE_COPIES * (len(body) - media) if wide else 0)


def for_members(members: Mapping[str, Raw], size: int) -> int:
    """What a JSON body of `size` bytes adds by its members: for being echoed and stored or, if it is small, parsed."""
    if size <= _FEW:
        return 0
    rest = [member for name, member in members.items() if name not in _HISTORIES]
    if size <= LARGE:
        # An agent's history is most of its body, and is seldom parsed again. Its reader reserves for what is new.
        return for_values(b",".join(rest))
    stored = bytes(members.get("store", b"")) != b"false" and not members.keys() & _HISTORIES[1:]
    return _ECHOED_COPIES * sum(map(len, rest)) + (_STORED_COPIES * size if stored else 0)
