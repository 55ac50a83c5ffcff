"""Gives each piece of an answer the logprobs of its own tokens."""

import re

from proxy.wire.chat import Alternative, Logprob
from proxy.wire.codec import Json

_SPECIAL_TOKEN = re.compile(rb"<[^<>]+>|\[/?[A-Z_]+\]")


class PendingLogprobs:
    """The logprobs that no text has claimed. Engines also give them for reasoning, tags, calls and the end token."""

    def __init__(self) -> None:
        self.tokens: list[tuple[bytes, Json | None]] = []
        """The bytes of each token. The rest of one that a text has claimed a part of has no logprob."""

    def add(self, tokens: list[Logprob]) -> None:
        for token in tokens:
            shown: Json = _shown(token) | {"top_logprobs": [_shown(other) for other in token.top_logprobs or ()]}
            self.tokens.append((bytes(byte % 256 for byte in shown["bytes"]), shown))

    def take_or_all(self, text: str) -> list[Json]:
        """As `take`. If the tokens do not spell the text, as when an engine gives their ids, it takes all."""
        if (taken := self.take(text)) is None:
            taken, self.tokens = [shown for _, shown in self.tokens if shown], []
        return taken

    def take(self, text: str) -> list[Json] | None:
        """Removes the tokens up to the end of the text, and returns those within it, or None if they lack it."""
        wanted, tokens = text.encode(), self.tokens
        # A short answer could otherwise be found inside a tag.
        spellings = [b"" if _SPECIAL_TOKEN.fullmatch(each) and each not in wanted else each for each, _ in tokens]
        start = b"".join(spellings).find(wanted)
        if start < 0:
            return None
        taken, position, end = [], 0, start + len(wanted)
        for index, spelling in enumerate(spellings):
            position += len(spelling)
            own_bytes, shown = tokens[index]
            if shown and (position > start or (position == start and not own_bytes)):  # Half a character has none.
                taken.append(shown)
            if position >= end:
                self.tokens = [(spelling[end - position :], None)] * (position > end) + tokens[index + 1 :]
                break
        return taken


def _shown(token: Alternative) -> Json:
    logprob = -9999.0 if token.logprob is None else token.logprob
    return {"token": token.token, "logprob": logprob, "bytes": token.bytes or list(token.token.encode())}
