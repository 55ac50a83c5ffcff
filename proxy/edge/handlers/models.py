"""/v1/models: every engine's models, as OpenAI lists them and as Codex's catalogue."""

import asyncio
from contextlib import suppress

from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import Response, json_response
from proxy.engines import quirks
from proxy.engines.engine import PROBE_SECONDS
from proxy.engines.errors import EngineError
from proxy.engines.fleet import Fleet
from proxy.wire.caller import Caller
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError, quoted

_CODEX_INSTRUCTIONS = """\
You are a coding agent working in the user's project, with tools to run commands and edit files.

Read the code that matters before you change it, and follow its conventions. Make the smallest change that does the \
whole job, and edit files with the patch tool. Then run the project's tests or checks, and fix what you broke. Keep \
going until the task is done; ask only when a wrong guess would be costly. Do not discard changes that you did not \
make, and run no destructive command unless asked to.

End with a short account of what you changed, how you checked it and what is left."""


async def _cards(request: Request, gateway: Gateway) -> dict[str, tuple[str, Json]]:
    """For each name that the caller may use, the model that serves it and its card."""
    caller, fleet, router = request.caller, gateway.fleet, gateway.router
    # A list that an engine shows to anyone is no secret, but one that it gave to another caller's key is.
    if any(engine.needs_caller_key for engine in fleet.engines) or not fleet.is_discovered():
        await gateway.upstream_auth.verify(caller)
    if fleet.is_stale() or not fleet.is_discovered():
        await fleet.refresh(caller)
    served = fleet.models()
    if not served and not any(engine.healthy for engine in fleet.engines):
        raise ApiError(503, "engine_unreachable", "No engine can be reached.", retry_after=1)
    aliases = {
        name: model for name, model in fleet.settings.alias.items() if model in served and not set("*?[") & set(name)
    }
    names = {name: name for name in served} | aliases
    return {
        name: (model, served[model] | {"id": name}) for name, model in names.items() if router.allows(caller, model)
    }


async def list_models(request: Request, gateway: Gateway) -> Response:
    cards = await _cards(request, gateway)
    windows = await asyncio.gather(
        *(_context_window(gateway.fleet, request.caller, model) for model, _ in cards.values())
    )
    catalogue = [_for_codex(name, rank, window) for rank, (name, window) in enumerate(zip(cards, windows, strict=True))]
    return json_response({"object": "list", "data": [card for _, card in cards.values()], "models": catalogue})


async def retrieve_model(request: Request, gateway: Gateway) -> Response:
    cards = await _cards(request, gateway)
    if (name := request.path_param("model")) not in cards:
        raise ApiError(404, "model_not_found", f"The model {quoted(name)} is not served here.", param="model")
    return json_response(cards[name][1])


async def _context_window(fleet: Fleet, caller: Caller, model: str) -> int | None:
    """The smallest among the model's engines, since any of them may get the request."""
    lengths = []
    for engine in fleet.engines_for(model):
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                lengths.append(await quirks.context_length(engine, model, caller))
    return min(filter(None, lengths), default=None)


def _for_codex(name: str, rank: int, window: int | None) -> Json:
    return {
        "slug": name,
        "display_name": name,
        "priority": rank,
        "visibility": "list",
        "supported_in_api": True,
        "supported_reasoning_levels": [],
        "support_verbosity": False,
        "experimental_supported_tools": [],
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "context_window": window,
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, window // 8) if window else 10_000},
        "base_instructions": _CODEX_INSTRUCTIONS,
    }
