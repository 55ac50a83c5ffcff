"""Splits reasoning from the answer, where the engine has no parser for it or the parser missed it."""

import re
from functools import cache

from proxy.translation.dialects import PROMPTED_TAGS, REASONING_TAGS, SECTIONS, STRIPPED_HARMONY, Block
from proxy.translation.repair.quoting import IsInPrompt, is_in_fence
from proxy.translation.repair.tags import Tags

type Piece = tuple[bool, str]
"""Some text, after whether it is reasoning."""

_BLOCKS = {opener: Block((closer,), is_reasoning=True) for opener, closer in REASONING_TAGS.items()} | SECTIONS
_LONE_CLOSERS = {closer: opener for opener, closer in REASONING_TAGS.items() if opener not in PROMPTED_TAGS}
_AT_THE_START = Tags([*_BLOCKS, *_LONE_CLOSERS])
_AFTER_REASONING = Tags([*SECTIONS, *_LONE_CLOSERS])
_CLOSER_ON_ITS_OWN_LINE = re.compile(rf"\n({Tags(_LONE_CLOSERS).pattern.pattern})[ \t\r]*(?:\n|\Z)")
_STRIPPED_OPENER = "analysis"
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
        self._template_block: Block | None = None
        """The block that the prompt has opened, until the reply starts."""
        self._assumed: list[str] | None = None
        """The text of a block that is only taken to be open. If no closer comes, it was the answer."""
        self._blanks: list[str] = []
        self._held = ""

    def assume_open(self, opener: str) -> None:
        """Starts inside a block, since the prompt ends with its opener."""
        self._template_block = _BLOCKS[opener]

    def note_parser(self) -> None:
        """Takes a later opener as text, since the engine has shown that it finds reasoning by itself."""
        self._openers, self._template_block = _AFTER_REASONING, None

    def feed(self, text: str, *, is_all: bool = False) -> list[Piece]:
        """Returns the pieces that are now certain. `is_all` says that this is the whole of a finished reply."""
        pieces: list[Piece] = []
        text, self._held = self._held + text, ""
        while text and not self.is_plain:
            text = self._inside(self._block, text, pieces) if self._block else self._between(text)
        if is_all and self._assumed is not None:
            return self.end(cut_off=False)
        return [*pieces, (False, text)] if text else pieces

    def end(self, *, cut_off: bool) -> list[Piece]:
        """Returns what was held back. Nothing that comes after this is split."""
        is_reasoning, held = bool(self._block and self._block.is_reasoning), "".join(self._blanks) + self._held
        if self._assumed is not None and not cut_off:
            is_reasoning, held = False, "".join(self._assumed) + held
        self._blanks, self._held, self._block, self._assumed, self.is_plain = [], "", None, None, True
        return [(is_reasoning, held)] if held else []

    def _between(self, text: str) -> str:
        """Looks for an opener, and returns the text that is still to be read."""
        start = text.lstrip()
        self._blanks.append(text[: len(text) - len(start)])
        if not start or start in self._openers.beginnings or _may_open_stripped(start):
            self._held = start
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        found = self._openers.pattern.match(start)
        if found and not (found[0] in PROMPTED_TAGS and self._is_in_prompt(found[0], ("system", "user"))):
            self._block, self._openers, self.has_split = _BLOCKS.get(found[0]), _AFTER_REASONING, True
            return start[found.end() :]
        if self._openers is _AT_THE_START and re.match(f"{_STRIPPED_OPENER}[A-Z]", start):
            self._block, self._assumed = STRIPPED_HARMONY, [blanks + _STRIPPED_OPENER]
            return start.removeprefix(_STRIPPED_OPENER)
        if self._openers is _AT_THE_START and (block := self._template_block or _implied_block(start)):
            self._block, self._assumed = block, []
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
            if self._assumed is not None:
                self._assumed.append(text[:end])
        if not found:
            self._held = text[end:]
            return ""
        self._block, self._assumed, self._openers, self.has_split = None, None, _AFTER_REASONING, True
        return text[found.end() :]


def _may_open_stripped(text: str) -> bool:
    """Shorter beginnings are words of their own far more often, and must not wait."""
    return len(text) > 2 and _STRIPPED_OPENER.startswith(text)


def _implied_block(text: str) -> Block | None:
    """The block that the template must have opened, if the text's first closer has a line of its own."""
    if not (found := _CLOSER_ON_ITS_OWN_LINE.search(text)):
        return None
    closer, before = found[1], text[: found.start()]
    opener = _LONE_CLOSERS[closer]
    return None if opener in before or closer in before or is_in_fence(before) else _BLOCKS[opener]
