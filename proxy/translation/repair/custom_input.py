"""Turns a custom tool's arguments, `{"input": "..."}`, into its bare text."""

import re
from contextlib import suppress

from proxy.translation.repair import patches
from proxy.translation.repair.arguments import Arguments, FunctionArguments
from proxy.translation.repair.slips import NOT_AN_OBJECT, InvalidArguments
from proxy.wire.codec import DECODE_ERRORS, Json, decode, is_object, parse_leniently

_HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_TAIL = re.compile(r'"\s*+\}\Z')
_WRAPPED = re.compile(r"""\s*(?:```\w*\s*\{\s*"input"|\{\s*["'}]|")""")
"""Bare text may hold JSON of its own, so only JSON at its start is taken for a wrapper."""
_BODY = re.compile(
    r"""(?:
        [^"\\]+
      | \\[^u]
      | \\u [dD][89abAB][0-9a-fA-F]{2}                    # A high surrogate waits
        (?: \\u [dD][c-fC-F][0-9a-fA-F]{2}                # for its partner,
          | (?= [^\\] | \\[^u] | \\u.{4} ) )              # or for the proof that it has none.
      | \\u (?![dD][89abAB]) [0-9a-fA-F]{4}
      | \\u (?![0-9a-fA-F]{4}) (?=.{4})                   # Not an escape after all.
    )*+""",
    re.DOTALL | re.VERBOSE,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|([\\"])')


class CustomInput:
    """Reads the arguments of one call to a custom tool."""

    def __init__(self, name: str, schema: Json, *, takes_patch: bool) -> None:
        self._json = FunctionArguments(name, schema)
        self._takes_patch = takes_patch
        self._unread: str | None = None
        """The end of the text so far, from an escape that is not whole or a quote that may close it."""

    def can_stream(self, start: str) -> bool:
        head = _HEAD.match(start)
        return head is not None and (not self._takes_patch or start.startswith(patches.BEGIN, head.end()))

    def feed(self, fragment: str) -> str:
        """Returns the text that is now certain. The first fragment is one that `can_stream`."""
        if self._unread is None:
            self._unread, fragment = "", _HEAD.sub("", fragment, count=1)
        if self._unread.startswith('"'):
            return ""
        text, self._unread = _split_body(self._unread + fragment)
        return text

    def cut_off(self, written: str) -> str:
        head = _HEAD.match(written)
        return _split_body(written[head.end() :])[0] if head else written

    def whole(self, written: str) -> Arguments:
        """Raises InvalidArguments if the text has no end, or there are several."""
        match parse_leniently(written):
            case {"input": str(text)}:
                is_mended = False
            case _:
                text, is_mended = self._mended(written), True
        if self._takes_patch and self._unread is None:
            if (patch := patches.patch_in(text)) and patch != text.rstrip():
                text, is_mended = patch, True
            elif not text.strip() or is_object(text):
                raise InvalidArguments("'input' must be the text of the patch")
        return Arguments(text, is_mended, is_valid=True)

    def _mended(self, written: str) -> str:
        if not _WRAPPED.match(written):
            return written
        try:
            members = parse_leniently(self._json.whole(written).text) or {"input": ""}
        except InvalidArguments:
            return _from_broken_json(written)
        text, *others = [members["input"]] if "input" in members else members.values()
        return text if isinstance(text, str) and not others else written  # Other JSON may be what the tool takes.


def _from_broken_json(written: str) -> str:
    if not (head := _HEAD.match(written)):
        if written.lstrip().startswith("{") and '"input"' in written:
            raise InvalidArguments(NOT_AN_OBJECT)
        text = parse_leniently(written)
        return text if isinstance(text, str) else written
    body = written[head.end() :].rstrip()
    if not (end := _TAIL.search(body)):
        raise InvalidArguments("the text of 'input' has no end")
    return _unescaped(body[: -len(end[0])])  # The model left a quote or a backslash unescaped.


def _split_body(text: str) -> tuple[str, str]:
    """The text up to the closing quote, or to an escape that is not whole yet, and what is left."""
    end = body.end() if (body := _BODY.match(text)) else 0
    return _unescaped(text[:end]), text[end:]


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    with suppress(*DECODE_ERRORS):
        return str(decode(f'"{text}"'))
    strays_escaped = _ESCAPE_OR_QUOTE.sub(lambda found: "\\" + found[1] if found[1] else found[0], text)
    return str(parse_leniently(f'"{strays_escaped}"'))
