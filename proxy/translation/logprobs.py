"""Gives each piece of an answer the logprobs of its own tokens."""

import re
from bisect import bisect_left
from itertools import accumulate

from proxy.translation.dialects import REASONING_TAGS
from proxy.wire.chat import Alternative, Logprob
from proxy.wire.codec import Json

_SPECIAL_TOKEN = re.compile(rb"<[^<>]+>|\[/?[A-Z_]+\]")
_REASONING_CLOSERS = {closer.encode() for closer in (*REASONING_TAGS.values(), "<|end|>")}
_MOST_MATCHES = 64


class PendingLogprobs:
    """The logprobs that no text has claimed. Engines also give them for reasoning, tags, calls and the end token."""

    def __init__(self) -> None:
        self.tokens: list[tuple[bytes, Json | None]] = []
        """The bytes of each token. The rest of one that a text has claimed a part of has no logprob."""

    def add(self, tokens: list[Logprob]) -> None:
        for token in tokens:
            shown: Json = _shown(token) | {"top_logprobs": [_shown(other) for other in token.top_logprobs or ()]}
            self.tokens.append((bytes(byte % 256 for byte in shown["bytes"]), shown))

    def skip_reasoning(self, text: str, *, may_be_absent: bool) -> None:
        """Drops the tokens of some reasoning. If it `may_be_absent`, the engine may have given none for it."""
        if self._take(text) is None:
            closers = (index for index, (spelling, _) in enumerate(self.tokens, 1) if spelling in _REASONING_CLOSERS)
            del self.tokens[: next(closers, 0 if may_be_absent else len(self.tokens))]

    def take(self, text: str) -> list[Json]:
        """Removes the tokens up to the end of the text, and returns those within it.

        If they do not spell it, as when an engine gives their ids, that is all but the special ones.
        """
        if (taken := self._take(text)) is None:
            taken = [shown for spelling, shown in self.tokens if shown and not _SPECIAL_TOKEN.fullmatch(spelling)]
            self.tokens = []
        return taken

    def _take(self, text: str) -> list[Json] | None:
        wanted, tokens = text.encode(), self.tokens
        ends = list(accumulate(len(spelling) for spelling, _ in tokens))
        if (start := _position(wanted, b"".join(spelling for spelling, _ in tokens), {0, *ends})) < 0:
            return None
        end = start + len(wanted)
        last = bisect_left(ends, end)
        self.tokens = [(tokens[last][0][end - ends[last] :], None)] * (ends[last] > end) + tokens[last + 1 :]
        within = zip(tokens[: last + 1], ends, strict=False)
        # Half a character has no bytes.
        return [shown for (spelling, shown), at in within if shown and (at > start or (at == start and not spelling))]


def _position(wanted: bytes, spelt: bytes, boundaries: set[int]) -> int:
    """Where the text is, or -1. A short one may also be inside some other token, so whole tokens count first."""
    first = at = spelt.find(wanted)
    for _ in range(_MOST_MATCHES):
        if at < 0 or (at + len(wanted) in boundaries and (at in boundaries or spelt[at - 1 : at].isspace())):
            break
        at = spelt.find(wanted, at + 1)
    return first if at < 0 else at


def _shown(token: Alternative) -> Json:
    logprob = -9999.0 if token.logprob is None else token.logprob
    return {"token": token.token, "logprob": logprob, "bytes": token.bytes or list(token.token.encode())}
