"""Takes the calls that an engine's parser missed out of a model's text, as it streams."""

import re
from itertools import product

from proxy.translation.dialects import CALL_CLOSERS, CALL_OPENERS, SELF_OPENERS
from proxy.translation.repair.arguments import ARGUMENT_KEYS
from proxy.translation.repair.json_mender import container_end
from proxy.translation.repair.markup_reader import (
    LIST_KEYS,
    NAME_KEYS,
    Markup,
    WrittenCall,
    first_name,
    read_markup,
    skip_wrappers,
)
from proxy.translation.repair.quoting import IsInPrompt, introduces, is_quoted
from proxy.translation.repair.tags import Tags
from proxy.translation.toolset import AllowedTools

_MARKS = Tags([*CALL_OPENERS, *SELF_OPENERS, "</tool_call>"])
_OPENER = Tags([*CALL_OPENERS, *SELF_OPENERS]).pattern
_CLOSERS = Tags(CALL_CLOSERS)
_ARGUMENTS_BEGIN = re.compile(r"""\{\s*(?:["']|\w+:)|<\W?(?:DSML|param|arg_key)""")
_DECLARATION = re.compile(r'"description":\s*"[^"]*",\s*"parameters"')
_WORDS = re.compile(r"\w \w+ \w")
_BARE_STARTS = Tags(
    f"{fence}{bracket}{{{member}"
    for fence, bracket, member in product(
        ("", "```", "```json"),
        ("", "["),
        ('"type":"function"', *(f'"{key}":' for key in (*NAME_KEYS, *LIST_KEYS, *ARGUMENT_KEYS))),
    )
)
"""How an answer that is only a call's JSON starts, with its blanks taken out."""
_BARE_PYTHON = re.compile(r"\[[a-zA-Z_][\w.]{0,63}(\(|\Z)")
_LONGEST_HEAD = 256
"""Markup that has named no tool after this many characters is text."""
_MOST_FALSE_STARTS = 64
"""A text with this many is about markup. Each costs a pass over the text, so no more are looked at."""


class MarkupScanner:
    """Passes prose on, and holds back what may be a call until that is clear. It never holds ordinary text.

    Markup is a call only if it names a tool on offer and is not being quoted. All other text comes out unchanged.
    """

    def __init__(self, allowed: AllowedTools, is_in_prompt: IsInPrompt, *, bare: bool, last: bool) -> None:
        """With `bare`, a text that is only a call's JSON counts. With `last`, markup that prose follows does not."""
        self.calls: list[WrittenCall] = []
        self.is_broken = False
        """A call was begun that cannot be read. Its markup has been dropped."""
        self._is_offered = allowed.offered
        self._is_in_prompt = is_in_prompt
        self._must_be_last = last
        self._may_be_bare = bare
        self._passed: list[str] = []
        self._unfinished = ""
        """The end of the prose, where it may be the beginning of a tag."""
        self._held: list[str] = []
        """What may be markup."""
        self._held_size = self._next_look = self._false_starts = 0
        self._is_bare = False

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be prose."""
        if not (self._may_be_bare or self._held or self._unfinished or _MARKS.first_character.search(text)):
            self._passed.append(text)
            return text
        start = len(self._passed)
        self._scan(text, None)
        return "".join(self._passed[start:])

    def end(self, *, cut_off: bool = False, beside_calls: bool = False) -> str:
        """Settles what is held. `beside_calls` says that the engine has found calls, whose tags it may have left."""
        start = len(self._passed)
        self._scan("", (cut_off, beside_calls))
        return "".join(self._passed[start:])

    def give_up(self) -> str:
        """Returns what is held, as prose."""
        return "".join(self._held) + self._unfinished

    def _scan(self, text: str, ending: tuple[bool, bool] | None) -> None:
        if self._may_be_bare:
            text = self._look_for_bare_call(text, is_over=ending is not None)
        while True:
            if not self._held:
                text = self._pass_prose(text, is_over=ending is not None)
            if text:
                self._held.append(text)
                self._held_size += len(text)
            if not self._held or (ending is None and self._held_size < self._next_look):
                return
            held = "".join(self._held)
            if (rest := self._settle(held, *ending) if ending else self._settle_early(held)) is None:
                self._held = [held]
                return
            text, self._held, self._held_size, self._next_look, self._is_bare = rest, [], 0, 0, False

    def _look_for_bare_call(self, text: str, *, is_over: bool) -> str:
        text, self._unfinished = self._unfinished + text, ""
        start = "".join(text[:_LONGEST_HEAD].split())
        python = _BARE_PYTHON.match(start)
        if _BARE_STARTS.pattern.match(start) or (python and python[1]):
            self._held, self._held_size, self._is_bare, text = [text], len(text), True, ""
        elif (not start or start in _BARE_STARTS.beginnings or python) and len(text) < _LONGEST_HEAD and not is_over:
            self._unfinished = text
            return ""
        self._may_be_bare = False
        return text

    def _pass_prose(self, text: str, *, is_over: bool) -> str:
        """Passes the text on up to the first tag that is not quoted, and returns the rest."""
        if self._may_be_bare:
            return ""
        text, self._unfinished, at = self._unfinished + text, "", 0
        while self._false_starts < _MOST_FALSE_STARTS and (found := _MARKS.pattern.search(text, at)):
            self._passed.append(text[at : found.start()])
            if not is_quoted("".join(self._passed)):
                return text[found.start() :]
            self._passed.append(found[0])
            self._false_starts += 1
            at = found.end()
        end = len(text) if is_over else max(_MARKS.unfinished_from(text), at)
        self._passed.append(text[at:end])
        self._unfinished = text[end:]
        return ""

    def _settle_early(self, held: str) -> str | None:
        """As `_settle`, for text that goes on. It returns None while what is to come could change the outcome."""
        if (name := first_name(held)) is None:
            return self._as_prose(held) if len(held) > 2 * _LONGEST_HEAD else None
        if name and not self._is_offered(name):
            return self._as_prose(held)
        self._next_look = 2 * len(held)  # So that a long call is read a few times, and not once for each token.
        markup = read_markup(held, needs_arguments=self._is_bare)
        if markup.is_broken or len(held) - markup.end < 2 * _LONGEST_HEAD:
            return None
        return self._take(held, markup, cut_off=False)

    def _settle(self, held: str, cut_off: bool, beside_calls: bool) -> str:
        """Takes the calls with which the held text starts, or passes its start on. Returns what is to be read next."""
        name = first_name(held)
        if name is None:
            is_only_tags = skip_wrappers(held) == len(held)
            is_cut_in_head = cut_off and not (self._is_bare or _WORDS.search(held))
            return "" if (is_only_tags and beside_calls) or is_cut_in_head else self._as_prose(held)
        if name and not self._is_offered(name):
            return self._as_prose(held)
        markup = read_markup(held, needs_arguments=self._is_bare)
        if not markup.is_broken:
            return self._take(held, markup, cut_off=cut_off)
        if not (markup.calls or (name and self._is_an_attempt(held, cut_off=cut_off))):
            return self._as_prose(held)
        self.is_broken = not cut_off
        return ""

    def _is_an_attempt(self, held: str, *, cut_off: bool) -> bool:
        """Whether markup that cannot be read was meant as a call. If it may be part of an explanation, it was not."""
        if self._is_bare:
            has_arguments = any(f'"{key}"' in held for key in ARGUMENT_KEYS)
            return has_arguments and container_end(held, skip_wrappers(held)) is None
        if held.rstrip().endswith(CALL_CLOSERS):
            return not (_DECLARATION.search(held) or self._is_repeated(held))
        if _CLOSERS.pattern.search(held):  # Prose follows it.
            return False
        return cut_off or (not introduces("".join(self._passed)) and _ARGUMENTS_BEGIN.search(held) is not None)

    def _is_repeated(self, markup: str) -> bool:
        """Whether a user or a tool gave the model this text to read."""
        return self._is_in_prompt(markup.strip(), ("user", "tool"))

    def _take(self, held: str, markup: Markup, *, cut_off: bool) -> str:
        written, rest = held[: markup.end], held[markup.end :]
        has_prose = skip_wrappers(rest) < (_CLOSERS.unfinished_from(rest) if cut_off else len(rest))
        is_example = has_prose and (self._must_be_last or self._is_bare or introduces("".join(self._passed)))
        if is_example or not all(self._is_offered(call.name) for call in markup.calls) or self._is_repeated(written):
            self._passed.append(written)
            self._false_starts += 1
            return rest
        # A closer with no opener shows that a tag inside an argument was taken for the call's end.
        if has_prose and rest.rstrip().endswith(CALL_CLOSERS) and not _OPENER.search(rest):
            self.is_broken = True
            return ""
        is_whole = has_prose or not cut_off or written.endswith(CALL_CLOSERS)
        self.calls += markup.calls if is_whole else markup.calls[:-1]
        return rest.lstrip() if has_prose else ""

    def _as_prose(self, held: str) -> str:
        """Passes on the tag that began no call."""
        tag = None if self._is_bare else _MARKS.pattern.match(held)
        self._passed.append(tag[0] if tag else "")
        self._false_starts += 1
        return held[tag.end() :] if tag else held
