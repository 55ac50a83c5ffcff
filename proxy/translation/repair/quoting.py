"""Tells whether markup is being quoted, from the Markdown and the words that come before it."""

import re
from collections.abc import Callable

type IsInPrompt = Callable[[str, tuple[str, ...]], bool]
"""Says whether a text, however it is spaced, is in one of the prompt's messages that have one of these roles."""

_FENCE = re.compile(r"^[ \t>]*+(?:[-*+] |\d+\. )?(`{3,}+|~{3,}+)(.*)", re.MULTILINE)
_QUOTING_LINE = re.compile(
    r"""  \ {4} | \t | \ *[>|]                # Indented code, a quotation or a table's row.
        | \ *(?:[-*+]|\d+[.)]|\#+)\ +\Z       # A list's item or a heading that is nothing else.
        | (?:.*\s)?["'“«「]\Z""",
    re.VERBOSE,
)
_ENCLOSURES = {"<pre>": "</pre>", "<code>": "</code>", "<example>": "</example>"}
_ANNOUNCES_EXAMPLE = re.compile(r"(?:for example|for instance|e\.g\.|like this|syntax is)[\s,:*]*\Z", re.IGNORECASE)
_MENTIONS_EXAMPLE = re.compile(r"example|format|syntax", re.IGNORECASE)
_NEARBY = 200


def is_in_fence(before: str) -> bool:
    opened = ""
    for fence, rest in _FENCE.findall(before):
        if not opened:
            opened = "" if "`" in rest else fence
        elif fence.startswith(opened) and not rest.strip():
            opened = ""
    return bool(opened)


def is_quoted(before: str) -> bool:
    """Whether what follows is in code or in a quotation, or is announced as an example."""
    line = before.rpartition("\n")[2]
    return bool(
        _QUOTING_LINE.match(line)
        or len(re.findall("`+", line)) % 2
        or _ANNOUNCES_EXAMPLE.search(before[-_NEARBY:])
        or any(before.rfind(opener) > before.rfind(closer) for opener, closer in _ENCLOSURES.items())
        or is_in_fence(before)
    )


def mentions_example(before: str) -> bool:
    return _MENTIONS_EXAMPLE.search(before[-_NEARBY:].rstrip().rpartition("\n")[2]) is not None


def is_mid_line(before: str) -> bool:
    return bool(before.rpartition("\n")[2].strip())


def leads_in(before: str) -> bool:
    """Whether the text leads into what follows, on the same line or with a colon."""
    return is_mid_line(before) or before.rstrip(" \r\n*").endswith((":", "\uff1a", '"""'))
