"""Whether a model takes images, by what its engine tells or has refused."""

import re
from typing import Any

from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.wire.caller import Caller
from proxy.wire.codec import Json

_TEXT_ONLY = re.compile(
    r"""(?:The\ engine\ said:\ )? (?:
          \S+\ is\ not\ a\ multi-?modal\ model                       # vLLM
        | at\ most\ 0\ image                                         # vLLM with images turned off
        | image\ input\ is\ not\ supported                           # llama.cpp
        | (?:this\ |the\ )?model\ only\ supports\ text
        | (?:this\ |the\ )?model\ does\ not\ support\ (?:image\ input|images|vision|multi-?modal)
        | no\ endpoints\ found\ that\ support\ image\ input          # OpenRouter
    )""",
    re.IGNORECASE | re.VERBOSE,
)
"""It has to start the message. Further on, an engine may be quoting a caller, who must not speak for the others."""

_PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def note_refusal(engine: Engine, model: str, error: EngineError) -> None:
    """Remembers that a model takes only text, if that is what the error says."""
    if model in (engine.models or ()) and _TEXT_ONLY.match(error.message):
        engine.learned.takes_images[model] = False


async def takes_images(engine: Engine, model: str, caller: Caller) -> bool | None:
    """None if the engine does not tell. It never generates."""
    known = engine.learned.takes_images
    try:
        return known[model]
    except KeyError:
        told = _in_card((engine.models or {}).get(model, {}))
    try:
        if told is None:
            told = await _ask(engine, model, caller)
    except EngineError as error:
        if error.retryable or error.status in (401, 403):
            raise
        told = False if _TEXT_ONLY.match(error.message) else None
    return known.setdefault(model, told)


def _in_card(card: Json) -> bool | None:
    match card:
        case {"input_modalities": list(kinds)} | {"architecture": {"input_modalities": list(kinds)}}:
            return "image" in kinds
        case {"capabilities": {"vision": bool(sees)}}:
            return sees
    return None


async def _ask(engine: Engine, model: str, caller: Caller) -> bool | None:
    answer: Any = None
    match engine.kind:
        case "llama.cpp":
            answer = await engine.request_json("/props", caller)
        case "ollama":
            answer = await engine.request_json("/api/show", caller, {"model": model})
        case "sglang":
            answer = await engine.request_json("/get_model_info", caller)
        case "vllm":  # No route describes the model, but the tokenizer refuses an image as a chat request would.
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": _PIXEL}}]}]
            await engine.request_json("/tokenize", caller, {"model": model, "messages": messages})
    match answer:
        case {"modalities": {"vision": bool(sees)}} | {"has_image_understanding": bool(sees)}:
            return sees
        case {"capabilities": list(abilities)}:
            return "vision" in abilities
    return None
