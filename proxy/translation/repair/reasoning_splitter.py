"""Splits reasoning from the answer, where the engine has no parser for it or the parser missed it."""

import re
from functools import cache

from proxy.translation.dialects import PROMPTED_TAGS, REASONING_TAGS, SECTIONS, Block
from proxy.translation.repair.quoting import IsInPrompt, is_in_fence
from proxy.translation.repair.tags import Tags

type Piece = tuple[bool, str]
"""Some text, after whether it is reasoning."""

_BLOCKS = {opener: Block((closer,), is_reasoning=True) for opener, closer in REASONING_TAGS.items()} | SECTIONS
_LONE_CLOSERS = {closer: opener for opener, closer in REASONING_TAGS.items() if opener not in PROMPTED_TAGS}
_AT_THE_START = Tags([*_BLOCKS, *_LONE_CLOSERS])
_AFTER_REASONING = Tags([*SECTIONS, *_LONE_CLOSERS])
_CLOSER_ON_ITS_OWN_LINE = re.compile(rf"\n({Tags(_LONE_CLOSERS).pattern.pattern})[ \t\r]*(?:\n|\Z)")
_closers = cache(Tags)


class ReasoningSplitter:
    """Reads the blocks with which a reply starts. After the first text that is in no block, all is the answer."""

    def __init__(self, is_in_prompt: IsInPrompt) -> None:
        self.has_split = False
        self.is_plain = False
        """All further text is the answer."""
        self._is_in_prompt = is_in_prompt
        self._openers = _AT_THE_START
        self._block: Block | None = None
        self._is_assumed = False
        """The block is one that the template opens, and the model has yet to close it."""
        self._assumed: list[str] = []
        self._blanks: list[str] = []
        self._held = ""

    def assume_open(self, opener: str) -> None:
        """Starts inside a block, since the prompt ends with its opener."""
        self._block, self._is_assumed = _BLOCKS[opener], True

    def note_parser(self) -> None:
        """Takes a later opener as text, since the engine has shown that it finds reasoning by itself."""
        self._openers = _AFTER_REASONING
        if self._is_assumed and not self._assumed:
            self._block, self._is_assumed = None, False

    def feed(self, text: str, *, is_all: bool = False) -> list[Piece]:
        """Returns the pieces that are now certain. `is_all` says that this is the whole of a finished reply."""
        if is_all and self._is_assumed and self._block and self._block.closers[0] not in text:
            self._block, self._is_assumed = None, False
        pieces: list[Piece] = []
        text, self._held = self._held + text, ""
        while text and not self.is_plain:
            text = self._inside(self._block, text, pieces) if self._block else self._between(text)
        return [*pieces, (False, text)] if text else pieces

    def end(self, *, cut_off: bool) -> list[Piece]:
        """Returns what was held back. Nothing that comes after this is split."""
        held = "".join(self._blanks) + self._held
        pieces = [(bool(self._block and self._block.is_reasoning), held)]
        if self._is_assumed and not cut_off:  # No closer came, so the engine had taken it, or the model did not think.
            pieces = [(False, "".join(self._assumed) + held)]
        self._blanks, self._held, self._block, self._is_assumed, self.is_plain = [], "", None, False, True
        return [piece for piece in pieces if piece[1]]

    def _between(self, text: str) -> str:
        """Looks for an opener, and returns the text that is still to be read."""
        start = text.lstrip()
        self._blanks.append(text[: len(text) - len(start)])
        if not start or start in self._openers.beginnings:
            self._held = start
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        found = self._openers.pattern.match(start)
        if found and not (found[0] in PROMPTED_TAGS and self._is_in_prompt(found[0], ("system", "user"))):
            self._block, self._openers, self.has_split = _BLOCKS.get(found[0]), _AFTER_REASONING, True
            return start[found.end() :]
        if self._openers is _AT_THE_START and (opener := _implied_opener(start)):
            self._block = _BLOCKS[opener]
        else:
            self.is_plain = True
        return blanks + start

    def _inside(self, block: Block, text: str, pieces: list[Piece]) -> str:
        """Adds the block's text to `pieces`, and returns what comes after its closer."""
        closers = _closers(block.closers)
        found = closers.pattern.search(text)
        end = found.start() if found else closers.unfinished_from(text)
        if end:
            pieces.append((block.is_reasoning, text[:end]))
            if self._is_assumed:
                self._assumed.append(text[:end])
        if not found:
            self._held = text[end:]
            return ""
        self._block, self._is_assumed, self._openers, self.has_split = None, False, _AFTER_REASONING, True
        return text[found.end() :]


def _implied_opener(text: str) -> str | None:
    """The opener that the template must have written, if the text's first closer has a line of its own."""
    if not (found := _CLOSER_ON_ITS_OWN_LINE.search(text)):
        return None
    closer, before = found[1], text[: found.start()]
    opener = _LONE_CLOSERS[closer]
    return None if opener in before or closer in before or is_in_fence(before) else opener
