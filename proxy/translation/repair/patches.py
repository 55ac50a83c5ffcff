"""Takes a patch in the `*** Begin Patch` format out of a wrapper that a model put around it."""

import re
from typing import Any

from proxy.translation.repair.slips import InvalidArguments
from proxy.wire.codec import Json, parse_leniently

BEGIN, END = "*** Begin Patch", "*** End Patch"

_HEADER = re.compile(r"^\*\*\* (Add File|Update File|Delete File|Move to): *(.+)\n?", re.MULTILINE)
_OPERATIONS = {"Add File": "create_file", "Update File": "update_file", "Delete File": "delete_file"}
_BEFORE = re.compile(
    r"""(?:[\w ,.']{1,200}:)? \s*+                            # "Here is the patch:"
        (?:```\w*+|<\w++>)? \s*+
        (?:apply_patch)? \s*+ (?:<<-?\ ?['"]?\w++)? ['"]? \s*+""",
    re.VERBOSE,
)
_AFTER = re.compile(r"""\s*+(?:\w++|['"])?\s*+(?:```|</\w++>)?\s*+""")
_HOLDERS = ("input", "patch", "diff", "command", "cmd", "arguments")


def patch_in(wrapper: Any) -> str | None:
    """The patch in a fence, a here-document, a command's words or a member, if the wrapper holds nothing else."""
    match wrapper:
        case str() if BEGIN in wrapper:
            if (inner := parse_leniently(wrapper)) is not None:
                return patch_in(inner)
            start, end = wrapper.index(BEGIN), wrapper.rfind(END) + len(END)
            is_alone = start < end and _BEFORE.fullmatch(wrapper, 0, start) and _AFTER.fullmatch(wrapper, end)
            return wrapper[start:end] if is_alone and END in wrapper else None
        case ["apply_patch", text] | ["bash" | "sh", "-c" | "-lc", text]:
            return patch_in(text)
        case dict() if len(wrapper) == 1:
            return next((patch_in(wrapper[name]) for name in _HOLDERS if name in wrapper), None)
    return None


def as_operation(patch: str) -> Json:
    """The `apply_patch` operation that does what a patch does."""
    headers = list(_HEADER.finditer(patch))
    if len(headers) != 1 or headers[0][1] not in _OPERATIONS:
        raise InvalidArguments("one call changes exactly one file, and moves none")
    (header,) = headers
    return {"type": _OPERATIONS[header[1]], "path": header[2].strip(), "diff": patch[header.end() : -len(END)]}
