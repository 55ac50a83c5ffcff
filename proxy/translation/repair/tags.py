"""Finds literal tags in text that streams."""

import re
from collections.abc import Iterable


class Tags:
    """A set of tags. Text that may be the start of one has to be held back until more has come."""

    def __init__(self, tags: Iterable[str]) -> None:
        longest_first = sorted(set(tags), key=lambda tag: (-len(tag), tag))
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        self.first_character = re.compile(f"[{re.escape(''.join(sorted({tag[0] for tag in longest_first})))}]")
        self.beginnings = frozenset(tag[:length] for tag in longest_first for length in range(1, len(tag)))
        self._longest = len(longest_first[0])

    def unfinished_from(self, text: str) -> int:
        """Where the text ends in the beginning of a tag, or else its length."""
        for found in self.first_character.finditer(text, max(len(text) - self._longest, 0)):
            if text[found.start() :] in self.beginnings:
                return found.start()
        return len(text)
