"""What only an engine's own routes can tell: its context length, a token count, and whether Ollama would cut."""

import re
from typing import Any

from proxy.engines.chat_request import SHAPING_FIELDS, ChatRequest
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.wire.caller import Caller
from proxy.wire.codec import Json, decode

_SMALLEST_OLLAMA_CONTEXT = 512
_DEFAULT_OLLAMA_CONTEXT = 4096
_COUNTING_ROUTES = (("/tokenize", "count"), ("/v1/chat/completions/input_tokens", "input_tokens"))


async def context_length(engine: Engine, model: str, caller: Caller) -> int | None:
    """The model's context length on this engine, if the engine tells it."""
    if engine.kind == "ollama":
        return await _ollama_context_length(engine, model, caller)
    cards = engine.cards or {}
    card = cards.get(model, {})
    return _length_on(card) or _length_on(cards.get(str(card.get("parent")), {}))  # An adapter has its parent's.


def _length_on(card: Json) -> int | None:
    meta = card.get("meta")
    length = card.get("max_model_len") or card.get("context_length") or (isinstance(meta, dict) and meta.get("n_ctx"))
    return length if type(length) is int else None


async def _ollama_context_length(engine: Engine, model: str, caller: Caller) -> int:
    """Asks Ollama, which knows only for a loaded model. For another, too small a guess only compacts early."""
    for loaded in listed(await try_route(engine, "/api/ps", caller), "models"):
        if (
            isinstance(loaded, dict)
            and loaded.get("name") in (model, f"{model}:latest")
            and type(loaded.get("context_length")) is int
        ):
            engine.context_lengths[model] = loaded["context_length"]
    if model in engine.context_lengths:
        return engine.context_lengths[model]
    parameters = (await try_route(engine, "/api/show", caller, {"model": model})).get("parameters")
    found = re.search(r"num_ctx\s+(\d+)", str(parameters))
    return int(found[1]) if found else _DEFAULT_OLLAMA_CONTEXT


async def check_for_silent_loss(engine: Engine, request: ChatRequest, body: list[bytes], caller: Caller) -> None:
    """Raises if Ollama would drop old messages, or images that its model cannot see, and still answer 200.

    Only its native route can be told to refuse an overflow, so that is asked first. The prompt that it reads for this
    stays in its cache, and the real request starts from there.
    """
    if engine.kind != "ollama":
        return
    if request.prompt.has_media:
        shown = await try_route(engine, "/api/show", caller, {"model": request.fields["model"]})
        if (can := listed(shown, "capabilities")) and "vision" not in can and "audio" not in can:
            raise EngineError(400, "engine_refused", "The model takes no image or audio input.")
    if sum(map(len, body)) < _SMALLEST_OLLAMA_CONTEXT:  # No token is shorter than a byte.
        return
    question = {
        "model": request.fields["model"],
        "messages": [_for_ollama(message) for message in request.prompt.messages],
        "tools": request.allowed_tools.declarations,
        "stream": False,
        "truncate": False,
        "options": {"num_predict": 1},
    }
    try:
        await engine.request_json("/api/chat", caller, question)
    except EngineError as error:
        if error.is_overflow or error.retryable:
            raise


def _for_ollama(message: Json) -> Json:
    native = {"role": message["role"], "content": message["content"] or "", "thinking": message.get("reasoning", "")}
    if isinstance(parts := message["content"], list):
        native["content"] = "\n\n".join(part["text"] for part in parts if "text" in part)
        native["images"] = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    native["tool_calls"] = [{"function": f | {"arguments": decode(f["arguments"])}} for f in functions]
    return native


async def count_tokens(engine: Engine, request: ChatRequest, caller: Caller) -> int | None:
    """The prompt's tokens by the engine's own tokenizer, or None if it has no route for that or there is media."""
    if engine.kind in ("ollama", "tensorrt-llm") or request.prompt.has_media:
        return None
    try:
        return await _ask_tokenizer(engine, request, caller)
    except EngineError as error:
        engine.excuse_repeat(error, request.prompt.encoded)
        raise


async def _ask_tokenizer(engine: Engine, request: ChatRequest, caller: Caller) -> int | None:
    question = shaping_fields(request)
    question["messages"] = request.prompt.messages
    if request.allowed_tools.tools:
        question["tools"] = request.declarations
    for path, field in _COUNTING_ROUTES:
        if type(count := (await try_route(engine, path, caller, question)).get(field)) is int:
            return count
    # Older llama.cpp builds render and tokenize in two steps.
    if prompt := (await try_route(engine, "/apply-template", caller, question)).get("prompt"):
        text = {"content": prompt, "add_special": True, "parse_special": True}
        return len(listed(await try_route(engine, "/tokenize", caller, text), "tokens")) or None
    return None


def shaping_fields(request: ChatRequest) -> Json:
    """The fields that decide how an engine renders the messages."""
    return {name: request.fields[name] for name in SHAPING_FIELDS if name in request.fields}


def listed(answer: Json, name: str) -> list[Any]:
    return value if isinstance(value := answer.get(name), list) else []


async def try_route(engine: Engine, path: str, caller: Caller, question: Json | None = None) -> Json:
    """The JSON object that a route answers with, or an empty one if the engine has no such route."""
    try:
        answer = await engine.request_json(path, caller, question)
    except EngineError as error:
        if error.retryable or error.status in (401, 403):
            raise
        return {}
    return answer if isinstance(answer, dict) else {}
