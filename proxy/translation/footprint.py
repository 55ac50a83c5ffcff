"""Measures the memory that values take. `bounds/footprint.py` estimates it before they are parsed."""

import gc
from sys import getsizeof
from typing import Any

_ALLOCATION = 8
"""What the allocator wastes on an object, on average."""
_WIDE_HEADER = getsizeof(b"\xe9\xe9".decode("latin-1")) - 3


def footprint(*values: object) -> int:
    """The bytes that these values and all within them take. They must hold no cycle. What they share counts twice."""
    size = 0
    pending: list[Any] = list(values)
    for value in pending:
        kind = type(value)
        if kind is str:
            size += getsizeof(value) if value.isascii() else _wide_text_size(value)
        elif value is not None and kind is not bool and not isinstance(value, type):
            size += getsizeof(value)
            pending += (*value, *value.values()) if kind is dict else gc.get_referents(value)
    return size + _ALLOCATION * len(pending)


def _wide_text_size(text: str) -> int:
    """Text that is not ASCII keeps a copy in UTF-8 once it has been encoded as JSON, so that counts from the start."""
    size = getsizeof(text)
    has_copy = (size - _WIDE_HEADER) / (len(text) + 1) not in (1, 2, 4)
    return size if has_copy else size + len(text.encode(errors="replace"))
