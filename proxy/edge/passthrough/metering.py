"""Reads the token counts out of a reply that is passing through."""

import msgspec
from msgspec import Struct

from proxy.wire.chat import ChatUsage, LineSplitter, TokenDetails
from proxy.wire.codec import DECODE_ERRORS
from proxy.wire.response import Usage, token_count


class _Counts(ChatUsage):
    """With Anthropic's names, and the bare total that rerankers give."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    total_tokens: int | None = None


class _Carrier(Struct):
    usage: _Counts | None = None
    message: "_Carrier | None" = None
    choices: list[msgspec.Raw] | None = None


_read = msgspec.json.Decoder(_Carrier).decode


class UsageMeter:
    """Finds the token counts in an engine's reply, whether that is JSON or SSE."""

    def __init__(self, *, hide_usage_chunk: bool) -> None:
        """`hide_usage_chunk` is for a client that did not ask for that chunk, and may not expect empty `choices`."""
        self.usage = Usage()
        self.events = 0
        self._hide = hide_usage_chunk
        self._lines = LineSplitter()

    def count(self, document: bytes) -> _Carrier | None:
        try:
            carrier = _read(document)
        except DECODE_ERRORS:
            return None
        if not (counts := carrier.usage or (carrier.message and carrier.message.usage)):
            return None
        # Streams repeat running totals, so the largest is the true one.
        usage, cached = self.usage, token_count(counts.cache_read_input_tokens)
        output = token_count(counts.completion_tokens or counts.output_tokens)
        given = token_count(counts.prompt_tokens or counts.input_tokens) + cached
        usage.input = max(usage.input, given or token_count(counts.total_tokens) - output)
        usage.output = max(usage.output, output)
        usage.cached = max(
            usage.cached, cached, token_count((counts.prompt_tokens_details or TokenDetails()).cached_tokens)
        )
        return carrier

    def feed(self, data: bytes) -> bytes:
        """Takes SSE bytes, and returns the whole lines among them that go on to the client."""
        lines = self._lines.feed(data)
        self.events += sum(line.startswith(b"data:") for line in lines)
        kept = [line for line in lines if b'_tokens"' not in line or self._passes(line)]
        return b"\n".join([*kept, b""])

    def _passes(self, line: bytes) -> bool:
        carrier = self.count(line.removeprefix(b"data:"))
        return not (self._hide and carrier and carrier.choices == [])

    def rest(self) -> bytes:
        return self._lines.rest()
