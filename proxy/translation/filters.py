"""Filters over streamed text. What each gives out does not depend on where the text was cut."""

import re
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from proxy.wire.codec import DECODE_ERRORS, decode, parse_leniently

_OPEN, _CLOSE = "<think>", "</think>"


class _Place(Enum):
    BEFORE = auto()
    INSIDE = auto()
    JUST_AFTER = auto()
    AFTER = auto()


class ThinkTagSplitter:
    """Splits reasoning from text for an engine with no reasoning parser, by `<think>` tags at the very start."""

    def __init__(self) -> None:
        self._place = _Place.BEFORE
        self._opening: list[str] = []
        self._held = ""

    def disable(self) -> None:
        """Takes any later tag as text, since the engine has shown that it has a parser."""
        if self._place is _Place.BEFORE and not self._opening:
            self._place = _Place.AFTER

    def feed(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the text that are now certain."""
        if self._place is _Place.AFTER:
            return "", text
        if self._place is _Place.BEFORE:
            return self._before(text)
        text, self._held = self._held + text, ""
        return self._inside(text) if self._place is _Place.INSIDE else ("", self._just_after(text))

    def end(self) -> tuple[str, str]:
        if self._place is _Place.BEFORE:
            opening, self._opening = self._opening, []
            return "", "".join(opening)
        held, self._held = self._held, ""
        return held, ""

    def _before(self, text: str) -> tuple[str, str]:
        self._opening.append(text)
        if text.isspace():  # It decides nothing, and a model may write it until its tokens run out.
            return "", ""
        text = "".join(self._opening)
        start = text.lstrip()
        if start.startswith(_OPEN):
            self._place = _Place.INSIDE
            return self._inside(start[len(_OPEN) :])
        if _OPEN.startswith(start):
            return "", ""
        self._place = _Place.AFTER
        return "", text

    def _inside(self, text: str) -> tuple[str, str]:
        reasoning, closed, rest = text.partition(_CLOSE)
        if closed:
            return reasoning, self._just_after(rest)
        start = text.rfind("<", -len(_CLOSE))
        if start >= 0 and _CLOSE.startswith(text[start:]):
            reasoning, self._held = text[:start], text[start:]
        return reasoning, ""

    def _just_after(self, text: str) -> str:
        text = text.lstrip("\r\n")
        self._place = _Place.AFTER if text else _Place.JUST_AFTER
        return text


class JsonFenceStripper:
    """Removes the Markdown fence that llama.cpp's grammar lets a model put around JSON."""

    _OPENING = re.compile(r"\s*```(?:json)?\s*(?=[^\sj])", re.IGNORECASE)
    _UNDECIDED = re.compile(r"\s*(`{0,2}|```(j|js|jso|json)?\s*)", re.IGNORECASE)

    def __init__(self) -> None:
        self._fenced: bool | None = None
        self._held: list[str] = []
        """It is not scanned again for each blank, which a model under a JSON grammar may write without end."""

    def feed(self, text: str) -> str:
        if self._fenced is None:
            self._held.append(text)
            if text.isspace() or self._UNDECIDED.fullmatch(text := "".join(self._held)):
                return ""
            opening = self._OPENING.match(text)
            self._fenced, self._held = opening is not None, []
            text = text[opening.end() :] if opening else text
        if not self._fenced:
            return text
        if not (body := text.rstrip("` \t\r\n")):
            self._held.append(text)
            return ""
        held, self._held = self._held, [text[len(body) :]]
        return "".join(held) + body

    def end(self) -> str:
        return "" if self._fenced else "".join(self._held)


class ArgumentFilter(Protocol):
    """Turns a call's arguments into the text that its item streams."""

    @property
    def is_open(self) -> bool:
        """Whether the arguments stop in the middle, whatever the engine's finish reason says."""

    def feed(self, fragment: str) -> str: ...

    def end(self, *, whole: bool = True) -> str: ...


class JsonArguments:
    """Passes a function's arguments on as they come. A client parses them, so none at all become `{}`."""

    is_open = False

    def __init__(self) -> None:
        self._blank = True

    def feed(self, fragment: str) -> str:
        self._blank = self._blank and not fragment.strip()
        return fragment

    def end(self, *, whole: bool = True) -> str:
        return "{}" if whole and self._blank else ""


class CustomToolInput:
    """Turns a custom tool's arguments, `{"input": "..."}`, into the bare text while they stream."""

    _HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    _LONGEST_HEAD = 64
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

    def __init__(self) -> None:
        self._place = _Place.BEFORE
        self._streamed = False
        self._held: list[str] = []

    @property
    def is_open(self) -> bool:
        if self._streamed:
            return self._place is _Place.INSIDE
        text = "".join(self._held)
        return text.lstrip().startswith("{") and '"input"' in text and not text.rstrip().endswith("}")

    def feed(self, fragment: str) -> str:
        self._held.append(fragment)
        if self._place is _Place.BEFORE:
            self._look_for_head()
        return self._body() if self._place is _Place.INSIDE else ""

    def end(self, *, whole: bool = True) -> str:
        rest = "".join(self._held)
        if self._streamed:
            # If the object does not end at the quote that stopped us, the model left a quote unescaped.
            if not rest.startswith('"') or isinstance(parse_leniently('{"input":"' + rest), dict):
                return ""
            return self._unescaped(rest[: rest.rindex('"')])
        value = parse_leniently(rest)
        if isinstance(value, dict):
            texts = [value["input"]] if "input" in value else list(value.values()) or [""]
            value = texts[0] if len(texts) == 1 else None
        return value if isinstance(value, str) else rest

    def _look_for_head(self) -> None:
        text = "".join(self._held)
        if head := self._HEAD.match(text, 0, self._LONGEST_HEAD):
            self._held = [text[head.end() :]]
            self._place = _Place.INSIDE
            self._streamed = True
        elif len(text) >= self._LONGEST_HEAD:
            self._place = _Place.AFTER

    def _body(self) -> str:
        """The text up to the closing quote, or to an escape that is not whole yet."""
        text = "".join(self._held)
        end = body.end() if (body := self._BODY.match(text)) else 0
        self._held = [text[end:]]
        if text.startswith('"', end):
            self._place = _Place.AFTER
        return self._unescaped(text[:end])

    def _unescaped(self, text: str) -> str:
        if "\\" not in text:
            return text
        with suppress(*DECODE_ERRORS):
            return str(decode(f'"{text}"'))
        strays_escaped = self._ESCAPE_OR_QUOTE.sub(lambda found: "\\" + found[1] if found[1] else found[0], text)
        return str(parse_leniently(f'"{strays_escaped}"'))
