"""Decides what some markup is: calls, text that only shows markup, or a call that cannot be read."""

import re
from enum import Enum, auto
from typing import NamedTuple

from proxy.translation.dialects import CALL_CLOSERS, CALL_OPENERS, SELF_OPENERS
from proxy.translation.repair.arguments import ARGUMENT_KEYS
from proxy.translation.repair.json_mender import container_end
from proxy.translation.repair.markup_reader import LONGEST_HEAD, WrittenCall, first_name, read_markup, skip_wrappers
from proxy.translation.repair.quoting import IsInPrompt, is_mid_line, is_quoted, leads_in, mentions_example
from proxy.translation.repair.tags import Tags
from proxy.translation.toolset import AllowedTools

_OPENER = Tags([*CALL_OPENERS, *SELF_OPENERS]).pattern
_CLOSERS = Tags(CALL_CLOSERS)
_PROSE = re.compile(r"[^\x00-\x7f]|[.,;)]|[^\s{\[<]+ +[^\s{\[<=]+ ")
"""How prose goes on after a tag, and no call does."""
_ARGUMENTS_BEGIN = re.compile(r"""\{\s*(?:["']|\w+:)|<\W*(?:DSML|param|arg_)""")
_DECLARATION = re.compile(r'"description":\s*"[^"]*",\s*"parameters"|"parameters":\s*\{\s*"type":\s*"object"')
_WORDS_IN_A_HEAD = 3
_LONG_PROSE = 2 * LONGEST_HEAD
"""After this much prose, nothing that follows changes how the markup before it is read."""


class Verdict(Enum):
    """What a stretch of text is."""

    TEXT = auto()
    CALLS = auto()
    UNREADABLE = auto()
    """It was meant as a call, so it is not shown."""


class Reading(NamedTuple):
    """A verdict on the first `length` characters of a text. A length of 0 covers only the tag that starts it."""

    verdict: Verdict
    length: int = 0
    calls: list[WrittenCall] = []  # noqa: RUF012


_NO_CALL = Reading(Verdict.TEXT)


class Suspect(NamedTuple):
    """Text that starts with what may be a call, with the prose before it. A `bare` one has no tags."""

    before: str
    text: str
    bare: bool

    @property
    def is_plain_data(self) -> bool:
        """Whether nothing around its JSON says that it is a call. Templates also list their tools in `<tools>`."""
        return self.bare or self.text.startswith("<tools>")


class MarkupJudge:
    """Judges the markup in one text, in order. With `last`, markup that prose follows is no call."""

    def __init__(self, allowed: AllowedTools, is_in_prompt: IsInPrompt, *, last: bool) -> None:
        self._allowed = allowed
        self._is_in_prompt = is_in_prompt
        self._must_be_last = last
        self._has_shown_example = False

    def can_tell(self, text: str) -> bool:
        """Whether more text could no longer change the reading."""
        if (name := first_name(text)) is None:
            return len(text) > _LONG_PROSE or _PROSE.match(text, skip_wrappers(text)) is not None
        if name and not self._allowed.offered(name):
            return True
        markup = read_markup(text)
        end = container_end(text, skip_wrappers(text, markup.end)) if markup.is_broken else markup.end
        return end is not None and len(text) - end > _LONG_PROSE + LONGEST_HEAD

    def read(self, suspect: Suspect, *, cut_off: bool) -> Reading:
        text = suspect.text
        if (name := first_name(text)) and not self._allowed.offered(name):
            return _NO_CALL
        calls, end, is_broken = read_markup(text, needs_arguments=suspect.is_plain_data)
        if is_broken or not calls:
            is_attempt = self._is_attempt(suspect._replace(text=text[end:]), cut_off=cut_off)
            return Reading(Verdict.UNREADABLE, len(text)) if is_attempt else _NO_CALL
        written, after = text[:end], text[end:]
        if skip_wrappers(after) >= (_CLOSERS.unfinished_from(after) if cut_off else len(after)):
            after = ""
        if not self._allowed.offered(calls[0].name) or self._is_only_shown(written) or self._is_example(suspect, after):
            return Reading(Verdict.TEXT, end)
        # A closer with no opener shows that a tag inside an argument was taken for the call's end.
        if _ends_in_closer(after) and not _OPENER.search(after):
            return Reading(Verdict.UNREADABLE, len(text))
        is_whole = after or not cut_off or _ends_in_closer(written)
        return Reading(Verdict.CALLS, len(text) - len(after.lstrip()), calls if is_whole else calls[:-1])

    def _is_example(self, suspect: Suspect, after: str) -> bool:
        """A model stops when it has made its calls. So markup that is led into, and that prose follows, is shown."""
        if not after:
            return self._has_shown_example
        if self._must_be_last or suspect.bare:
            return True
        before = suspect.before
        self._has_shown_example |= mentions_example(before) or (leads_in(before) and not _goes_on_to_call(after))
        return self._has_shown_example

    def _is_only_shown(self, markup: str) -> bool:
        """Whether it declares a tool, or repeats what a user or a tool gave the model to read."""
        return _DECLARATION.search(markup) is not None or self._is_in_prompt(markup, ("user", "tool"))

    def _is_attempt(self, suspect: Suspect, *, cut_off: bool) -> bool:
        """Whether markup that cannot be read was meant as a call. If it may be part of an explanation, it was not."""
        text, start, name = suspect.text, skip_wrappers(suspect.text), first_name(suspect.text)
        if is_mid_line(suspect.before) and "\n\n" in text:  # To drop it might drop paragraphs.
            return False
        if suspect.is_plain_data:
            has_arguments = any(f'"{key}"' in text for key in ARGUMENT_KEYS) and text.startswith(("{", "["), start)
            return bool(name) and has_arguments and container_end(text, start) is None
        if _ends_in_closer(text):
            is_named = bool(name) or text.startswith(tuple(self._allowed.tools), start)
            head = text[start : found.start() if (found := _ARGUMENTS_BEGIN.search(text)) else None]
            is_terse = len(head.split(maxsplit=_WORDS_IN_A_HEAD)) <= _WORDS_IN_A_HEAD
            return is_named and is_terse and not (self._has_shown_example or self._is_only_shown(text))
        if _CLOSERS.pattern.search(text) or _PROSE.match(text, start):
            return False
        return cut_off or bool(name and not leads_in(suspect.before) and _ARGUMENTS_BEGIN.search(text))


def _goes_on_to_call(text: str) -> bool:
    """Whether a short text ends the reply with more markup, which starts a line and is not quoted."""
    found = _OPENER.search(text) if _ends_in_closer(text) and len(text) < _LONG_PROSE else None
    return found is not None and text.endswith("\n", 0, found.start()) and not is_quoted(text[: found.start()])


def _ends_in_closer(text: str) -> bool:
    return text.rstrip().endswith(CALL_CLOSERS)
