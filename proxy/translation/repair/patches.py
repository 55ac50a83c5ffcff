"""Finds a patch in the `*** Begin Patch` format within whatever a model wrapped it in."""

import re
from collections.abc import Iterator
from typing import Any

from proxy.translation.repair.slips import InvalidArguments
from proxy.wire.codec import Json, parse_leniently

BEGIN, END = "*** Begin Patch", "*** End Patch"

_HEADER = re.compile(r"^\*\*\* (Add File|Update File|Delete File|Move to): *(.+)\n?", re.MULTILINE)
_OPERATIONS = {"Add File": "create_file", "Update File": "update_file", "Delete File": "delete_file"}
_CHANGES_FOLDER = re.compile(r"(?:^|[;&\s])cd\s")


def patch_in(wrapper: Any) -> str | None:
    """The one patch in a text or a JSON value: in a fence, a here-document, a command's words or a member."""
    patches = set(_patches(wrapper))
    return patches.pop() if len(patches) == 1 else None


def _patches(value: Any) -> Iterator[str | None]:
    """Each patch, and None for anything that changes what a patch's paths mean."""
    if isinstance(value, dict):
        yield from [None] if value.get("workdir") or value.get("cwd") else _patches(list(value.values()))
    elif isinstance(value, list):
        for member in value:
            yield from _patches(member)
    elif isinstance(value, str) and BEGIN in value:
        start, end = value.index(BEGIN), value.rfind(END)
        if (inner := parse_leniently(value)) is not None:
            yield from _patches(inner)
        elif end < start or _CHANGES_FOLDER.search(value, 0, start):
            yield None
        else:
            yield value[start : end + len(END)]


def as_operation(patch: str) -> Json:
    """The `apply_patch` operation that does what a patch does."""
    headers = list(_HEADER.finditer(patch))
    if len(headers) != 1 or headers[0][1] not in _OPERATIONS:
        raise InvalidArguments("one call changes exactly one file, and moves none")
    (header,) = headers
    return {"type": _OPERATIONS[header[1]], "path": header[2].strip(), "diff": patch[header.end() : -len(END)]}
