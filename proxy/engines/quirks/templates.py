"""Learns whether a chat template itself opens the block of reasoning, so that the model writes only its end."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from hashlib import sha256

from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import Engine
from proxy.engines.learned import LEARNED_SECONDS
from proxy.engines.quirks.native_routes import listed, shaping_fields, try_route
from proxy.translation.dialects import REASONING_TAGS
from proxy.wire.caller import Caller
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError

_MESSAGES = [{"role": "user", "content": "Hello."}]
_ASK_SECONDS = 2
_ASK_AGAIN_SECONDS = 30
_LAST_TOKENS = 32
_CALLERS_OWN_TROUBLE = (401, 403, 429)
_GO_ENDING = re.compile(r"\{\{-? ?(end|\.Response) ?-?\}\}")


async def open_reasoning_tag(engine: Engine, request: ChatRequest, caller: Caller) -> str | None:
    """The tag with which the engine's prompt for this request ends, if that opens a block of reasoning.

    None also if the engine cannot tell, or says that it takes reasoning out of the text by itself.
    """
    is_parsed = engine.flags.get("reasoning_parser") or request.fields.get("include_reasoning") is False
    if is_parsed or not (read_ending := _ENDINGS.get(engine.kind)):
        return None
    fields, known = shaping_fields(request), engine.learned.open_tags
    tag, until = known.get(key := sha256(encode(fields)).digest(), (None, 0.0))
    if time.monotonic() < until:
        return tag
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            ending = str(await read_ending(engine, fields, caller)).rstrip()
    except (TimeoutError, ApiError) as error:
        if not (isinstance(error, ApiError) and error.status in _CALLERS_OWN_TROUBLE):
            known[key] = tag, time.monotonic() + _ASK_AGAIN_SECONDS
        return tag
    tag = next((opener for opener in REASONING_TAGS if ending.endswith(opener)), None)
    known[key] = tag, time.monotonic() + LEARNED_SECONDS
    return tag


async def _by_tokenizer(engine: Engine, fields: Json, caller: Caller) -> object:
    tokens = listed(await try_route(engine, "/tokenize", caller, fields | {"messages": _MESSAGES}), "tokens")
    if not tokens:
        return ""
    question = {"model": fields["model"], "tokens": tokens[-_LAST_TOKENS:]}
    if engine.kind == "sglang":
        return (await try_route(engine, "/detokenize", caller, question | {"skip_special_tokens": False})).get("text")
    return (await try_route(engine, "/detokenize", caller, question)).get("prompt")


async def _by_rendering(engine: Engine, fields: Json, caller: Caller) -> object:
    return (await try_route(engine, "/apply-template", caller, fields | {"messages": _MESSAGES})).get("prompt")


async def _by_source(engine: Engine, fields: Json, caller: Caller) -> object:
    """Ollama shows only a template's source. It parses the reasoning of any model that it knows to think."""
    shown = await try_route(engine, "/api/show", caller, {"model": fields["model"]})
    source = str(shown.get("template"))
    return "" if "thinking" in listed(shown, "capabilities") or ".Think" in source else _GO_ENDING.sub("", source)


_ENDINGS: dict[str, Callable[[Engine, Json, Caller], Awaitable[object]]] = {
    "vllm": _by_tokenizer,
    "sglang": _by_tokenizer,
    "llama.cpp": _by_rendering,
    "ollama": _by_source,
}
"""How each kind of engine gives the end of its prompt, without generating."""
