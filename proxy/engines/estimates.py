"""Estimates the tokens of work for which an engine reported none, so that a quota can be charged all the same."""

import re
from collections.abc import Iterable

from proxy.engines.errors import EngineError
from proxy.wire.response import estimated_tokens

_IMAGE_TOKENS = 1000
"""Engines scale an image down, so its size in bytes says little."""
_AUDIO_BYTES_PER_TOKEN = 1000
"""Models take 25 to 50 tokens for a second of sound, which is 16 KB as MP3 and 32 KB as WAV."""
_UNSEEN_TOKENS_PER_SECOND = 20

# Each starts with a literal that its run cannot hold, so a search is linear.
_BASE64 = tuple(re.compile(start + rb"([\w+/=\\-]{256,}+)") for start in (rb";base64,", rb'"data": ?"'))
_IMAGE_STARTS = (b"iVBOR", b"/9j/", b"R0lG")
_WRITTEN = re.compile(
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)": ?"((?:[^"\\]++|\\.)*+)'
)


def prompt_tokens(pieces: Iterable[bytes]) -> int:
    """The tokens of a prompt in JSON. Images and sound in base64 count as such, and not as text."""
    characters = tokens = 0
    for piece in pieces:
        characters += len(piece)
        for pattern in _BASE64:
            for found in pattern.finditer(piece):
                start, end = found.span(1)
                characters -= end - start
                is_image = piece.startswith(_IMAGE_STARTS, start) or b"image" in piece[max(start - 40, 0) : start]
                tokens += _IMAGE_TOKENS if is_image else audio_tokens((end - start) * 3 // 4)
    return tokens + estimated_tokens(characters)


def audio_tokens(size: int) -> int:
    return size // _AUDIO_BYTES_PER_TOKEN + 1


def written_characters(reply: bytes) -> int:
    """The length of the text in a reply, or in some of its events. Vectors, scores and logprobs are not text."""
    return sum(found.end(1) - found.start(1) for found in _WRITTEN.finditer(reply))


def unseen_tokens(seconds: float, most: object = None) -> int:
    """What an engine is likely to have written of an unstreamed answer that was given up after `seconds`."""
    tokens = int(seconds * _UNSEEN_TOKENS_PER_SECOND)
    return min(tokens, most) if isinstance(most, int) and most > 0 else tokens


def is_refusal(error: EngineError) -> bool:
    """Whether an engine that failed before any output did no work. A timeout or a bad call comes of working."""
    return error.code != "engine_timeout" and not error.is_malformed_call
