"""What an engine answers: chunks, read from SSE bytes or from one JSON body."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct

from proxy.wire.codec import DECODE_ERRORS, Json, decode, to_strict_json

MAX_CHUNK = 64 * 1024 * 1024


class Stateful(Struct, gc=False, kw_only=True):
    """The fields of a message or a call in which providers put opaque state, and want it back on the next turn."""

    extra_content: Any = None  # Gemini
    reasoning_details: Any = None  # OpenRouter
    thinking_blocks: Any = None  # LiteLLM
    provider_specific_fields: Any = None  # LiteLLM


STATE_FIELDS = Stateful.__struct_fields__
state_of = attrgetter(*STATE_FIELDS)


class FunctionDelta(Struct, gc=False):
    """A piece of a call's name or arguments."""

    name: str | None = None
    arguments: str | Json | None = None


class CallDelta(Stateful, gc=False):
    """A piece of one tool call."""

    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None


class Delta(Stateful, gc=False):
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
    cache_write_tokens: Any = None
    created_cache_tokens: Any = None  # vLLM


class ChatUsage(Struct, gc=False):
    """An engine's token counts for one generation."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    # Other names for counts of `prompt_tokens_details`. `Chunk.token_counts` moves them there.
    prompt_cache_hit_tokens: Any = None  # DeepSeek
    cached_tokens: Any = None  # Moonshot, Together
    num_cached_tokens: Any = None  # Mistral
    cache_read_input_tokens: Any = None  # Anthropic's models behind a proxy
    cache_creation_input_tokens: Any = None


class Chunk(Struct, gc=False):
    """One event of a chat completion's stream, or a whole unstreamed completion."""

    choices: list[Choice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    # SGLang and TensorRT-LLM put an error's fields at the top.
    message: Any = None
    code: Any = None
    timings: Any = None  # llama.cpp

    def token_counts(self) -> ChatUsage | None:
        """Its `usage`, with the cache's counts under OpenAI's names whatever the engine called them."""
        if usage := self.usage:
            details = usage.prompt_tokens_details = usage.prompt_tokens_details or TokenDetails()
            details.cached_tokens = _first_count(
                details.cached_tokens,
                usage.prompt_cache_hit_tokens,
                usage.cached_tokens,
                usage.num_cached_tokens,
                usage.cache_read_input_tokens,
                self.timings.get("cache_n") if isinstance(self.timings, dict) else None,
            )
            details.cache_write_tokens = _first_count(
                details.cache_write_tokens, details.created_cache_tokens, usage.cache_creation_input_tokens
            )
        return usage


def _first_count(*reported: object) -> int | None:
    counts = [count for count in reported if type(count) is int and count >= 0]
    return next(filter(None, counts), 0) if counts else None


_decode_chunk = msgspec.json.Decoder(Chunk).decode


class MalformedReply(Exception):
    """An engine's reply that is not a whole answer. The exception's text says why."""


def read_chunk(document: bytes) -> Chunk | None:
    """Decodes a chunk, forgiving lax JSON and content that is a list of parts. Returns None if it is no chunk."""
    try:
        return _decode_chunk(document)
    except DECODE_ERRORS:
        try:
            return _read_unusual_chunk(document)
        except DECODE_ERRORS:
            return None


def _read_unusual_chunk(document: bytes) -> Chunk:
    try:
        fields = decode(document)
    except DECODE_ERRORS:
        fields = decode(to_strict_json(document.decode(errors="replace")))
    match fields:
        case {"choices": [dict(choice), *_]}:
            for delta in (choice.get("delta"), choice.get("message")):
                if isinstance(delta, dict) and isinstance(delta.get("content"), list):
                    _flatten_content(delta)
    return msgspec.convert(fields, Chunk)


_PART_FIELDS = {
    "text": "content",
    "output_text": "content",
    "refusal": "refusal",
    "thinking": "reasoning_content",  # Mistral
    "reasoning": "reasoning_content",  # Databricks
}
"""The field of a delta that each type of part stands for. Other parts, such as references, hold no text."""


def _flatten_content(delta: Json) -> None:
    texts: dict[str, list[str]] = {}
    for part in delta.pop("content"):
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if field := _PART_FIELDS.get(str(kind)):
            texts.setdefault(field, []).append(_text_in(part))
    for field, pieces in texts.items():
        delta[field] = delta.get(field) or "".join(pieces)


def _text_in(part: Any) -> str:
    """The text of a part, which may hold further parts."""
    if isinstance(part, dict):
        return _text_in(part.get("text") or part.get("thinking") or part.get("summary") or part.get("refusal"))
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    return part if isinstance(part, str) else ""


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
