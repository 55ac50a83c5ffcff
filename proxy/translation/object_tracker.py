"""Tells whether streamed text is one whole JSON object yet, without reading it again for each fragment."""

import re

from proxy.wire.codec import is_object

_MARK = re.compile(r'[{}"\\]')


class ObjectTracker:
    """Follows the braces of a growing list of fragments. The text is parsed once, when they close."""

    __slots__ = ("_depth", "_escaped", "_fragments", "_in_string", "_read", "_verdict")

    def __init__(self, fragments: list[str]) -> None:
        self._fragments = fragments
        self._read = self._depth = 0
        self._in_string = False
        self._escaped = -1
        """Where in the next fragment a character stands that a backslash has escaped."""
        self._verdict: bool | None = None

    def is_whole(self) -> bool:
        unread, self._read = "".join(self._fragments[self._read :]), len(self._fragments)
        if self._verdict is not None:
            self._verdict = self._verdict and not unread.strip(" \t\r\n")
        elif self._closes_in(unread):
            self._verdict = is_object("".join(self._fragments))
        return bool(self._verdict)

    def _closes_in(self, text: str) -> bool:
        for found in _MARK.finditer(text):
            if found.start() == self._escaped:
                continue
            if found[0] == "\\":
                self._escaped = found.end()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if self._depth <= 0:
                    return True
        self._escaped -= len(text)
        return False
