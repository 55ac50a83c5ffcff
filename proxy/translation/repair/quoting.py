"""Tells whether markup is being quoted, from the Markdown that comes before it."""

import re
from collections.abc import Callable

type IsInPrompt = Callable[[str, tuple[str, ...]], bool]
"""Says whether a text is in one of the prompt's messages that have one of these roles."""

_FENCE = re.compile(r"^[ \t>]*+(?:[-*+] |\d+\. )?(`{3,}+|~{3,}+)(.*)", re.MULTILINE)
_BLOCK_MARK = re.compile(r" {4}|\t| *(?:[>|#]|[-*+] |\d+[.)] )")
"""Of a line that is indented code, a quotation, a table's row, a heading or a list's item."""
_SENTENCE_ENDS = tuple(".!?:…。\uff01\uff1f\uff1a")
_COLONS = (":", "\uff1a")


def is_in_fence(before: str) -> bool:
    opened = ""
    for fence, rest in _FENCE.findall(before):
        if not opened:
            opened = "" if "`" in rest else fence
        elif fence.startswith(opened) and not rest.strip():
            opened = ""
    return bool(opened)


def is_quoted(before: str) -> bool:
    """Whether what follows is in code, in a quotation, or in the middle of a sentence."""
    line = before.rpartition("\n")[2]
    if _BLOCK_MARK.match(line) or line.count("`") % 2 or is_in_fence(before):
        return True
    # Some models go from their last word to a call with nothing between.
    return bool(line.strip()) and not (line.rstrip().endswith(_SENTENCE_ENDS) or line[-1].isalnum())


def introduces(before: str) -> bool:
    """Whether the text leads into what follows. If more prose comes after that, it was an example."""
    return bool(before.rpartition("\n")[2].strip()) or before.rstrip().endswith(_COLONS)
