"""Takes the fingerprint of a request, from the gateway's own chat messages or from those of a client."""

import re
from collections.abc import Mapping
from itertools import accumulate

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from proxy.engines import estimates
from proxy.engines.chat_request import SHAPING_FIELDS, ChatRequest
from proxy.scheduling.fingerprint import Fingerprint, fingerprint
from proxy.wire.codec import DECODE_ERRORS, encode, split_array
from proxy.wire.response import estimated_tokens

_HEAD_FIELDS = (*SHAPING_FIELDS, "cache_salt")
"""A prompt that differs in one of these may share nothing in an engine's cache."""
_SYSTEM, _ANSWER = b'{"role":"system"', b',{"role":"assistant"'
"""Within a string the quotes would be escaped, so these are found only where a message starts."""
_UP_TO_WORDS = re.compile(rb'.*?"content":"(?:",.*?"tool_calls":\[\{"id":")?')
"""An answer's message up to its text or, if it has none, up to its first call's id."""
_SAMPLE = 64
_CACHE_CONTROL = re.compile(rb', ?"cache_control": ?\{[^{}]{0,64}\}')
"""Anthropic's clients move this along the messages from turn to turn."""


class _Message(Struct):
    role: str = ""


_read_message = msgspec.json.Decoder(_Message).decode


def of_chat_request(tenant: str, request: ChatRequest, name: str | None) -> Fingerprint:
    runs = request.prompt.encoded
    start = int(len(runs) > 1 and runs[0].startswith(_SYSTEM))
    shaping = encode([request.fields.get(field) for field in _HEAD_FIELDS])
    tools = request.allowed_tools.encoded if request.allowed_tools.tools else b""
    head, dialogue = b"".join([shaping, tools, *runs[:start]]), b",".join(runs[start:])
    answers = [at for at in (dialogue.find(_ANSWER), dialogue.rfind(_ANSWER)) if at > 0]
    words = _UP_TO_WORDS.match(dialogue, answers[-1]) if answers else None
    said = _of_words(dialogue[words.end() : words.end() + _SAMPLE]) if words else 0
    return fingerprint(tenant, head, dialogue, answers, _tokens(head, dialogue, request.prompt.has_media), name, said)


def of_answer(words: str) -> int:
    """The `said` of a prompt whose last answer has this text or, with no text, this id for its first call."""
    return _of_words(encode(words[:_SAMPLE])[1:])


def _of_words(encoded: bytes) -> int:
    return xxh3_64_intdigest(encoded[:_SAMPLE].partition(b'"')[0])


def of_passthrough(tenant: str, members: Mapping[str, Raw]) -> Fingerprint:
    """For the body of a chat, completions or messages request. A malformed one is left for the engine to refuse."""
    head = [bytes(members.get(field, b"")) for field in (*_HEAD_FIELDS, "tools", "system")]
    try:
        messages = split_array(_CACHE_CONTROL.sub(b"", bytes(members.get("messages", b"[]"))))
        roles = [_read_message(message).role for message in messages]
    except DECODE_ERRORS:
        messages, roles = [], []
    start = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
    opening = b"".join([*head, *messages[:start]])
    dialogue = b"".join(messages[start:]) or bytes(members.get("prompt", b""))
    offsets = accumulate(map(len, messages[start:]), initial=0)
    answers = [offset for offset, role in zip(offsets, roles[start:], strict=False) if role == "assistant"]
    key = bytes(members.get("prompt_cache_key", b""))
    name = key.decode(errors="replace") if key not in (b"null", b'""') else None
    tokens = _tokens(opening, dialogue, b"base64" in dialogue or b"input_audio" in dialogue)
    return fingerprint(tenant, opening, dialogue, answers[:1] + answers[-1:], tokens, name)


def _tokens(head: bytes, dialogue: bytes, has_media: bool) -> int:
    return estimated_tokens(len(head)) + (
        estimates.prompt_tokens([dialogue]) if has_media else estimated_tokens(len(dialogue))
    )
