"""What an engine answers: chunks, read from SSE bytes or from one JSON body."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from proxy.wire.codec import DECODE_ERRORS, Json, to_strict_json

MAX_CHUNK = 64 * 1024 * 1024


class FunctionDelta(Struct, gc=False):
    """A piece of a call's name or arguments."""

    name: str | None = None
    arguments: str | Json | None = None


class CallDelta(Struct, gc=False):
    """A piece of one tool call."""

    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None


class Delta(Struct, gc=False):
    """What a chunk adds to the answer. An unstreamed `message` has the same fields."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[CallDelta] | None = None


class Alternative(Struct, gc=False):
    """A token and its log probability."""

    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None


class Logprob(Alternative, gc=False):
    """A token that was chosen, with the likeliest alternatives."""

    top_logprobs: list[Alternative] | None = None


class Logprobs(Struct, gc=False):
    """The log probabilities of a chunk's tokens."""

    content: list[Logprob] | None = None


class Choice(Struct, gc=False):
    """One answer within a chunk. The gateway asks for only one."""

    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class TokenDetails(Struct, gc=False):
    """The parts of a token count that an engine breaks out."""

    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ChatUsage(Struct, gc=False):
    """An engine's token counts for one generation."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class Chunk(Struct, gc=False):
    """One event of a chat completion's stream, or a whole unstreamed completion."""

    choices: list[Choice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    # SGLang and TensorRT-LLM put an error's fields at the top.
    message: Any = None
    code: Any = None


_decode_chunk = msgspec.json.Decoder(Chunk).decode


class MalformedReply(Exception):
    """An engine's reply that is not a whole answer. The exception's text says why."""


def read_chunk(document: bytes) -> Chunk | None:
    """Decodes a chunk, forgiving lax JSON. Returns None if it is no chunk."""
    try:
        return _decode_chunk(document)
    except DECODE_ERRORS:
        try:
            return _decode_chunk(to_strict_json(document.decode(errors="replace")))
        except DECODE_ERRORS:
            return None


class LineSplitter:
    """Splits a byte stream into lines. It cuts at line feeds alone, since U+2028 and its like are text in SSE."""

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        if rest:
            self._unfinished += rest
            if len(self._unfinished) > MAX_CHUNK:
                raise MalformedReply(f"it sent a line of over {MAX_CHUNK} bytes")
        return lines

    def rest(self) -> bytes:
        return bytes(self._unfinished)


class ChunkReader:
    """Reads chunks from the bytes of an engine's SSE stream. `done` is set once `[DONE]` has come."""

    __slots__ = ("_lines", "_partial", "done")

    def __init__(self) -> None:
        self._lines = LineSplitter()
        self._partial = bytearray()  # SSE lets one event span several data lines. They are decoded when it ends.
        self.done = False

    def feed(self, data: bytes) -> Iterator[Chunk]:
        for line in self._lines.feed(data):
            if line.startswith(b"data:") and not self.done:
                document = line[5:]
                if self._partial:
                    self._partial += document.rstrip()
                    if len(self._partial) > MAX_CHUNK:
                        raise MalformedReply(f"it sent an event of over {MAX_CHUNK} bytes")
                elif document.strip() == b"[DONE]":
                    self.done = True
                elif chunk := read_chunk(document):
                    yield chunk
                else:
                    self._partial += document.strip()
            elif self._partial and not line.strip():
                if not (chunk := read_chunk(bytes(self._partial))):
                    raise MalformedReply("it sent something that is no chat completion chunk")
                self._partial.clear()
                yield chunk
