"""Fits a request to one engine, by what is known of it beforehand and by what it has just refused."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.wire.caller import Caller
from proxy.wire.codec import Json, encode

_NEARER_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high", "ultra": "high"}
_REFUSED_EFFORTS = {"ollama": ("minimal", "xhigh"), "tensorrt-llm": ("minimal", "xhigh")}
_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
_LARGEST_BOUND = 1000  # llama.cpp unrolls a bound into as many grammar rules, and refuses 2,000.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_DATA = ("enum", "const", "default", "examples")


def fit(request: ChatRequest, engine: Engine, caller: Caller) -> ChatRequest:
    """The request with the changes that this kind of engine, or this model, is known to need."""
    kind, fields = engine.kind, request.fields
    if (salt := cache_salt(engine, caller, fields.get("cache_salt"))) != fields.get("cache_salt"):
        request = request.with_fields(cache_salt=salt)
    if (effort := fields.get("reasoning_effort")) in _NEARER_EFFORT and (
        effort in _REFUSED_EFFORTS.get(kind, ()) or "gpt-oss" in fields["model"].lower()
    ):
        request = request.with_fields(reasoning_effort=_NEARER_EFFORT[effort])
    if kind == "llama.cpp" and request.allowed_tools.tools:
        if fields.get("logprobs"):
            request = request.with_fields(stream=False)
        if re.search(rb'"m(?:ax|in)(?:Length|Items)":\d{4}', request.allowed_tools.encoded):
            request = replace(request, tools=_relaxed_tools(request, _is_huge_bound))
    return request


def cache_salt(engine: Engine, caller: Caller, own: object) -> object:
    """The `cache_salt` to send: one for each tenant, so that none can time another's prompts.

    A caller's own salt is only ever mixed in.
    """
    if engine.kind in ("llama.cpp", "ollama") or (engine.kind == "generic" and not caller.name):
        return own
    return sha256(encode([caller.tenant, own])).hexdigest()


def refuses_salt(engine: Engine, error: EngineError) -> bool:
    """Whether the error is a refusal of `cache_salt`. Engines that are known to take one always get one."""
    return engine.kind == "generic" and error.status == 400 and "cache_salt" in error.message


def downgrade_request(request: ChatRequest, engine: Engine, error: EngineError) -> ChatRequest | None:
    """A weaker request that the engine may take where it refused this one, or None if there is none.

    Each downgrade removes something, so asking again comes to an end.
    """
    fields, message = request.fields, error.message.lower()
    if error.is_overflow:
        return _within_room(request, error) if "max_tokens" in fields else None
    if error.status not in (400, 500):
        return None
    if "reasoning_effort" in fields and re.search(r"effort|(reasoning|think) value|support thinking", message):
        return request.with_fields(reasoning_effort=_NEARER_EFFORT.get(fields["reasoning_effort"]))
    if fields.get("stream") and "logprobs" in message and "stream" in message:
        return request.with_fields(stream=False)
    if "cache_salt" in fields and refuses_salt(engine, error):
        return request.with_fields(cache_salt=None)
    for name in ("parallel_tool_calls", "tool_choice"):  # The gateway enforces these by itself.
        if name in fields and name in message:
            return request.with_fields(**{name: None})
    if request.allowed_tools.tools and re.search(
        r"grammar|generate parser|schema conversion|repetitions|initialize samplers", message
    ):
        for unwanted in (_is_huge_bound, _is_constraint, _is_not_basic):
            if (tools := _relaxed_tools(request, unwanted)) != (request.tools or request.allowed_tools.declarations):
                return replace(request, tools=tools)
    return None


def _within_room(request: ChatRequest, error: EngineError) -> ChatRequest | None:
    """The request with a `max_tokens` that fits. Some engines refuse a prompt and a limit that pass the window."""
    window = re.search(r"context length (?:is|of) (?:only )?\(?(\d+)", error.message)
    prompt = re.search(
        r"\b(\d+) (?:tokens )?(?:in|from) the (?:input )?messages|(?:has|contains) (\d+) input", error.message
    )
    if "n_ctx" in error.details:
        return None
    if window and prompt:
        room = int(window[1]) - int(prompt[1] or prompt[2]) - 1
        return request.with_fields(max_tokens=room) if 0 < room < request.fields["max_tokens"] else None
    # With no limit, the engine stops at the end of its window. The prompt did not leave room for the limit anyway.
    return request.with_fields(max_tokens=None)


def _is_huge_bound(keyword: str, value: Any) -> bool:
    return keyword in _BOUNDS and isinstance(value, int) and value > _LARGEST_BOUND


def _is_constraint(keyword: str, value: Any) -> bool:
    return keyword in (*_BOUNDS, "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def _is_not_basic(keyword: str, value: Any) -> bool:
    return keyword not in ("type", "description", "properties", "required", "items", "enum")


def _relaxed_tools(request: ChatRequest, unwanted: Callable[[str, Any], bool]) -> list[Json]:
    def relaxed(schema: Any) -> Any:
        if isinstance(schema, list):
            return [relaxed(member) for member in schema]
        if not isinstance(schema, dict):
            return schema
        kept = {keyword: value for keyword, value in schema.items() if not unwanted(keyword, value)}
        for keyword, value in kept.items():
            if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                kept[keyword] = {name: relaxed({} if member is True else member) for name, member in value.items()}
            elif keyword not in _SCHEMA_DATA:
                kept[keyword] = relaxed({} if value is True and keyword == "items" else value)
        return kept

    functions = (tool["function"] for tool in request.tools or request.allowed_tools.declarations)
    return [{"type": "function", "function": f | {"parameters": relaxed(f["parameters"])}} for f in functions]
