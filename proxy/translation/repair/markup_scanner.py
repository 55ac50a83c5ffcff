"""Takes the calls that an engine's parser missed out of a model's text, as it streams."""

import re
from enum import Enum, auto
from itertools import product

from proxy.translation.dialects import BARE_HEADS, CALL_OPENERS, SELF_OPENERS
from proxy.translation.repair.arguments import ARGUMENT_KEYS
from proxy.translation.repair.markup_judge import MarkupJudge, Suspect, Verdict
from proxy.translation.repair.markup_reader import LIST_KEYS, LONGEST_HEAD, NAME_KEYS, WrittenCall, skip_wrappers
from proxy.translation.repair.quoting import IsInPrompt, is_quoted
from proxy.translation.repair.tags import Tags
from proxy.translation.toolset import AllowedTools

_MARKS = Tags([*CALL_OPENERS, *SELF_OPENERS, "</tool_call>"])
_JSON_MEMBERS = ('"type":"function"', *(f'"{key}":' for key in (*NAME_KEYS, *LIST_KEYS, *ARGUMENT_KEYS)))
_BARE_STARTS = Tags([*map("".join, product(("", "```", "```json"), ("{", "[{"), _JSON_MEMBERS)), *BARE_HEADS])
"""How an answer that is only a call starts, with its blanks taken out."""
_BARE_NAME = re.compile(r"\[?([\w.-]+)(?:(?P<call>[({]|\[A)|\[?\Z)")
"""It may also start with the tool's name."""
_MOST_TAGS = 64
"""A text with this many is about markup. Each costs a pass over the text, so no more are looked at."""


class Ending(Enum):
    """How a text ended."""

    FINISHED = auto()
    CUT_OFF = auto()
    BESIDE_CALLS = auto()
    """The engine has found calls, and may have left their tags."""


class MarkupScanner:
    """Passes prose on, and holds back what may be a call until its judge can tell. Other text comes out unchanged."""

    def __init__(self, allowed: AllowedTools, is_in_prompt: IsInPrompt, *, bare: bool, last: bool) -> None:
        """With `bare`, a text that is only a call with no tags counts. With `last`, one that prose follows does not."""
        self.calls: list[WrittenCall] = []
        self.is_broken = False
        """A call was begun that cannot be read. Its markup has been dropped."""
        self._allowed = allowed
        self._judge = MarkupJudge(allowed, is_in_prompt, last=last)
        self._may_be_bare = bare
        self._is_bare = False
        self._passed: list[str] = []
        self._unfinished = ""
        """The end of the prose, where it may be the beginning of a tag."""
        self._held: list[str] = []
        """The text from a tag that may begin a call."""
        self._until_next_look = self._tags_seen = 0

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be prose."""
        if not (self._may_be_bare or self._held or self._unfinished or _MARKS.first_character.search(text)):
            self._passed.append(text)
            return text
        return self._scan(text, None)

    def end(self, ending: Ending) -> str:
        """Settles what is held, and returns the last of the prose."""
        return self._scan("", ending)

    def give_up(self) -> str:
        """Returns what is held, as prose."""
        return "".join(self._held) + self._unfinished

    def _scan(self, text: str, ending: Ending | None) -> str:
        start = len(self._passed)
        if self._may_be_bare:
            text = self._look_for_bare_call(text, ending)
        while not self._may_be_bare:
            if text := text if self._held else self._pass_prose(text, ending):
                self._held.append(text)
                self._until_next_look -= len(text)
            if not (self._held and (ending or self._can_tell())):
                break
            text = self._settle(ending)
        return "".join(self._passed[start:])

    def _look_for_bare_call(self, text: str, ending: Ending | None) -> str:
        text, self._unfinished = self._unfinished + text, ""
        start = "".join(text[:LONGEST_HEAD].split())
        named = _BARE_NAME.match(text.lstrip())
        self._is_bare = bool(_BARE_STARTS.pattern.match(start) or (named and named["call"]))
        if self._is_bare:
            self._held = [""]
        elif not ending and len(text) < LONGEST_HEAD and self._may_begin_call(start, named[1] if named else None):
            self._unfinished = text
            return ""
        self._may_be_bare = False
        return text

    def _may_begin_call(self, start: str, word: str | None) -> bool:
        if len(start) == 1 and start.isalpha():  # That is a word of its own far more often, and must not wait.
            return False
        is_name = word is not None and any(name.startswith(word) for name in self._allowed.tools)
        return not start or start in _BARE_STARTS.beginnings or is_name

    def _pass_prose(self, text: str, ending: Ending | None) -> str:
        """Passes the text on up to the first tag that is not quoted, and returns the rest."""
        text, self._unfinished, at = self._unfinished + text, "", 0
        while self._tags_seen < _MOST_TAGS and (found := _MARKS.pattern.search(text, at)):
            self._tags_seen += 1
            self._passed.append(text[at : found.start()])
            if not is_quoted("".join(self._passed)):
                return text[found.start() :]
            self._passed.append(found[0])
            at = found.end()
        end = len(text) if ending else max(_MARKS.unfinished_from(text), at)
        self._passed.append(text[at:end])
        self._unfinished = text[end:]
        return ""

    def _can_tell(self) -> bool:
        if self._until_next_look > 0:
            return False
        self._held = [held := "".join(self._held)]
        # So that a long call is read a few times, and not once for each token.
        self._until_next_look = len(held) // 2 if len(held) > LONGEST_HEAD else 0
        return self._judge.can_tell(held)

    def _settle(self, ending: Ending | None) -> str:
        """Takes the calls with which the held text starts, or passes its start on. Returns what is to be read next."""
        held, bare = "".join(self._held), self._is_bare
        self._held, self._is_bare, self._until_next_look = [], False, 0
        if ending is Ending.BESIDE_CALLS and skip_wrappers(held) == len(held):
            return ""
        suspect = Suspect("".join(self._passed), held, bare)
        verdict, length, calls = self._judge.read(suspect, cut_off=ending is Ending.CUT_OFF)
        self.calls += calls
        self.is_broken |= verdict is Verdict.UNREADABLE
        if verdict is Verdict.TEXT:
            if not (length or bare) and (tag := _MARKS.pattern.match(held)):
                length = tag.end()
            self._passed.append(held[:length])
        return held[length:]
