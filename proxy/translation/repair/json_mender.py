"""Mends the JSON that a model writes, as it streams. What is right already comes out as it went in."""

import ast
import re
from contextlib import suppress
from typing import Any

from proxy.translation.repair.schema_types import JSON_TYPES, Place
from proxy.wire.codec import DECODE_ERRORS, decode, encode, replace_lone_surrogates

ANYTHING = Place.top({})

_LONGEST_WORD = 400
_LONGEST_PYTHON = 256 * 1024
_DEEPEST = 200
_TOKEN = re.compile(r'\s+|[{}\[\]:,"]|[^\s{}\[\]:,"]+(?=[\s{}\[\]:,"])')
_STRING_BODY = re.compile(
    r"""(?: [^"\\]++
          | \\[^u]
          | \\u [0-9a-fA-F]{4}
          | \\u (?=[0-9a-fA-F]{0,3}[^0-9a-fA-F])    # Not an escape after all.
        )*+""",
    re.VERBOSE,
)
_ESCAPE_OR_CONTROL = re.compile(r'\\(?:(?P<letter>[bfnrt])|["\\/]|u[0-9a-fA-F]{4})|(?P<raw>[\x00-\x1f\\])')
_STRING_OR_BRACKET = re.compile(r"""["'](?:(?<=")(?:[^"\\]++|\\.)*+"?|(?:[^'\\]++|\\.)*+'?)|[{}\[\]]""", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_CLOSERS = {"{": "}", "[": "]"}


class JsonMender:
    """Rewrites one object or array, a fragment at a time. What it gives out does not depend on where they were cut.

    It escapes raw control characters and stray backslashes, drops trailing commas, spells Python's constants as JSON
    does, and converts a value to the type that its place demands. It does not check that the result is JSON.
    """

    def __init__(self, place: Place) -> None:
        self.is_closed = False
        """The value has ended. Its last bracket is kept back, so that nobody takes it as whole before it is checked."""
        self.is_in_doubt = False
        """What was given out may not be what the model meant."""
        self._place = place
        """That of the next value."""
        self._open: list[tuple[str, Place]] = []
        """The closing bracket and the place of each container that has not ended."""
        self._expects_key = False
        self._unread = ""
        self._comma: list[str] = []
        """A comma and the blanks after it, until the next token shows that it is not a trailing one."""
        self._string: list[str] | None = None
        """Within a string, its pieces that are held. One that stays a string holds none."""
        self._holds_string = False
        self._escapes: set[str | None] = set()

    @property
    def missing_brackets(self) -> str:
        return "".join(closer for closer, _ in reversed(self._open))

    def feed(self, fragment: str) -> str:
        """Returns the mended text that is now certain."""
        if self.is_closed or self.is_in_doubt:
            return ""
        text, at = self._unread + fragment, 0
        mended: list[str] = []
        while not (self.is_closed or self.is_in_doubt):
            if self._string is not None:
                body = found[0] if (found := _STRING_BODY.match(text, at)) else ""
                at += len(body)
                (self._string if self._holds_string else mended).append(_ESCAPE_OR_CONTROL.sub(self._escape, body))
                if not text.startswith('"', at):
                    break
                at += 1
                mended.append(self._end_string("".join(self._string)))
            elif found := _TOKEN.match(text, at):
                at = found.end()
                mended.append(self._read(found[0]))
            else:
                self.is_in_doubt = len(text) - at > _LONGEST_WORD
                break
        self._unread = text[at:]
        return "".join(mended)

    def _read(self, token: str) -> str:
        if token.isspace():
            if not self._comma:
                return token
            self._comma.append(token)
            return ""
        comma, self._comma = "".join(self._comma), []
        if token == ",":
            self._comma = [token]
            self._begin_member()
            return comma
        if token in _CLOSERS:
            self._open.append((_CLOSERS[token], self._place))
            self.is_in_doubt = len(self._open) > _DEEPEST
            self._begin_member()
        elif token in "}]":
            self.is_closed = len(self._open) <= 1
            self.is_in_doubt = not self._open or token != self._open[-1][0]
            del self._open[max(len(self._open) - 1, 1) :]
            return "" if self.is_closed else token
        elif token == '"':
            self._string, self._escapes = [], set()
            self._holds_string = self._expects_key or not self._place.allows("string")
            return comma if self._holds_string else comma + token
        elif token != ":":
            return comma + _word_for(self._place, token)
        return comma + token

    def _begin_member(self) -> None:
        if self._open:
            closer, place = self._open[-1]
            self._expects_key, self._place = closer == "}", place.element

    def _escape(self, found: re.Match[str]) -> str:
        if found["raw"]:
            self._escapes.add("stray" if found["raw"] == "\\" else None)
            self.is_in_doubt |= found.string.startswith("\\'", found.start())
            return encode(found["raw"]).decode()[1:-1]
        self._escapes.add(found.lastgroup)
        return found[0]

    def _end_string(self, held: str) -> str:
        # In "C:\\dir\\new" the first backslash is plainly text, so the second may be too.
        self.is_in_doubt |= self._escapes >= {"stray", "letter"}
        self._string = None
        if not self._holds_string:
            return '"'
        text = str(parse(literal := f'"{held}"'))
        if self._expects_key:
            self._expects_key, self._place = False, self._open[-1][1].member(text)
            return literal
        return _decoded_for(self._place, text.strip()) or literal


def parse(text: str) -> Any:
    """The value of some JSON, or `...` if it is none."""
    try:
        return decode(replace_lone_surrogates(text.encode()) if "\\u" in text else text)
    except DECODE_ERRORS:
        return ...


def _word_for(place: Place, word: str) -> str:
    """A number or a constant, written as the place demands."""
    word = _PYTHON_WORDS.get(word, word)
    if (kind := JSON_TYPES.get(type(parse(word)))) is None or place.allows(kind):
        return word
    if (whole := _WHOLE_FLOAT.fullmatch(word)) and place.allows("integer"):
        return whole[1]
    return f'"{word}"' if kind != "null" and place.allows("string") else word


def _decoded_for(place: Place, text: str) -> str | None:
    """The JSON that a string holds, if it is of a type that the place allows."""
    mended = mend_container(text, place) if text.startswith(("{", "[")) else _word_for(place, text)
    kind = JSON_TYPES.get(type(parse(mended))) if mended else None
    return mended if kind and place.allows(kind) else None


def mend_container(text: str, place: Place = ANYTHING) -> str | None:
    """One whole object or array as valid JSON, or None if it has no one reading. It may be written as in Python."""
    if container_end(text, 0) != len(text):
        return None
    return _mended(text, place) or _mended(_from_python(text), place)


def _mended(text: str, place: Place) -> str | None:
    mender = JsonMender(place)
    mended = mender.feed(text) + mender.missing_brackets
    return mended if mender.is_closed and not mender.is_in_doubt and parse(mended) is not ... else None


def _from_python(text: str) -> str:
    """The JSON for a literal whose strings have single quotes, or an empty string."""
    if re.match(r"[\s{\[]*'", text) and (tree := python_expression(text)):
        with suppress(*DECODE_ERRORS, TypeError):
            return encode(ast.literal_eval(tree)).decode()
    return ""


def python_expression(text: str) -> ast.expr | None:
    """The syntax tree of an expression, which is never run. One with a stray backslash has none."""
    if len(text) > _LONGEST_PYTHON or re.search(r"""\\[^\\'"nrtux]""", text.replace("\\\\", "")):
        return None
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def container_end(text: str, start: int) -> int | None:
    """Where the object or array that begins at `start` ends, or None if it does not."""
    if not text.startswith(("{", "["), start):
        return None
    depth = 0
    for found in _STRING_OR_BRACKET.finditer(text, start):
        depth += (found[0] in _CLOSERS) - (found[0] in ("}", "]"))
        if not depth:
            return found.end()
    return None
