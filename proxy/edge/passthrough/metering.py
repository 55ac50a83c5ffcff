"""Reads the token counts out of a reply that is passing through, and estimates those that it lacks."""

import re

import msgspec
from msgspec import Struct

from proxy.engines import estimates
from proxy.wire.chat import ChatUsage, LineSplitter, TokenDetails
from proxy.wire.codec import DECODE_ERRORS
from proxy.wire.response import Usage, estimated_tokens, token_count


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
_LAST_LINES = (b"data: [DONE]", b"data:[DONE]", b"event: message_stop", b"event:message_stop")

_ENDS_IN_CALL = re.compile(rb'_reason": ?"tool_(?:calls|use)"')


class UsageMeter:
    """Finds the token counts in an engine's reply, whether that is JSON or SSE."""

    def __init__(self, *, hide_usage_chunk: bool = False, estimating: bool = False) -> None:
        """`hide_usage_chunk` is for a client that did not ask for that chunk, and may not expect empty `choices`.

        `estimating` measures the output too, in case the engine reports no count of it.
        """
        self.usage = Usage()
        self.events = 0
        self.has_ended = False
        """The event at which a client stops reading has come."""
        self.calls_tool = False
        self._hide = hide_usage_chunk
        self._hid_last = False
        self._estimating = estimating
        self._characters = self._audio_bytes = 0
        self._lines = LineSplitter()

    @property
    def estimated_output(self) -> int:
        sound = estimates.audio_tokens(self._audio_bytes) if self._audio_bytes else 0
        return max(self.events, estimated_tokens(self._characters)) + sound

    def count_json(self, document: bytes) -> None:
        self._count(document)
        self.calls_tool = bool(_ENDS_IN_CALL.search(document))
        if self._estimating and not (self.usage.input or self.usage.output):
            self._characters = estimates.written_characters(document)

    def count_bytes(self, size: int, content_type: bytes) -> None:
        """Takes note of a piece of a reply that is neither JSON nor SSE: a transcript, or speech."""
        if content_type.startswith(b"text/"):
            self._characters += size
        else:
            self._audio_bytes += size

    def _count(self, document: bytes) -> _Carrier | None:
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
        self.has_ended = self.has_ended or any(line.startswith(_LAST_LINES) for line in lines[-4:])
        self.calls_tool = self.calls_tool or any(b'"tool_' in line and _ENDS_IN_CALL.search(line) for line in lines)
        if self._estimating:
            self._characters += sum(map(estimates.written_characters, lines))
        kept = [line for line in lines if not (self._hid_last or b'_tokens"' in line) or self._passes(line)]
        return b"\n".join([*kept, b""])

    def _passes(self, line: bytes) -> bool:
        if self._hid_last and not line.strip():  # It ends the hidden event.
            self._hid_last = False
            return False
        carrier = self._count(line.removeprefix(b"data:"))
        self._hid_last = bool(self._hide and carrier and carrier.choices == [])
        return not self._hid_last

    def rest(self) -> bytes:
        return self._lines.rest()
