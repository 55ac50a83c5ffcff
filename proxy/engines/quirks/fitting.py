"""Fits a request to one engine, by what is known of it beforehand."""

import re
from hashlib import sha256

from msgspec.structs import replace

from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import CHAT, Engine
from proxy.engines.quirks.adapters import served_name
from proxy.engines.quirks.priorities import priority_for
from proxy.engines.quirks.tool_schemas import is_huge_bound, relaxed_tools
from proxy.wire.caller import Caller
from proxy.wire.codec import encode

NEARER_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high", "ultra": "high"}
_REFUSED_EFFORTS = {"ollama": ("minimal", "xhigh"), "tensorrt-llm": ("minimal", "xhigh")}


def fit(request: ChatRequest, engine: Engine, caller: Caller) -> ChatRequest:
    """The request with the changes that this kind of engine, or this model, is known to need."""
    kind, fields = engine.kind, request.fields
    if (salt := cache_salt(engine, caller, fields.get("cache_salt"))) != fields.get("cache_salt"):
        request = request.with_fields(cache_salt=salt)
    if kind in ("sglang", "tensorrt-llm"):
        model, priority = served_name(engine, fields["model"]), priority_for(engine, fields.get("priority"))
        request = request.with_fields(model=model, priority=priority)
    if (effort := fields.get("reasoning_effort")) in NEARER_EFFORT and (
        effort in _REFUSED_EFFORTS.get(kind, ()) or "gpt-oss" in fields["model"].lower()
    ):
        request = request.with_fields(reasoning_effort=NEARER_EFFORT[effort])
    if kind == "llama.cpp" and request.allowed_tools.tools:
        if fields.get("logprobs"):
            request = request.with_fields(stream=False)
        if re.search(rb'"m(?:ax|in)(?:Length|Items)":\d{4}', request.allowed_tools.encoded):
            request = replace(request, tools=relaxed_tools(request, is_huge_bound))
    return request


def cache_salt(engine: Engine, caller: Caller, own: object, route: str = CHAT) -> object:
    """The `cache_salt` to send: one for each tenant, so that none can time another's prompts.

    A caller's own salt is only ever mixed in.
    """
    if engine.kind in ("llama.cpp", "ollama") or (engine.kind == "generic" and not caller.name):
        return own
    if engine.kind == "tensorrt-llm" and route == "/v1/completions":  # It refuses the field there.
        return own
    return sha256(encode([caller.tenant, own])).hexdigest()
