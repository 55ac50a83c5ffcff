"""/v1/models: every engine's models, as OpenAI lists them and as Codex's catalogue."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import Response, json_response
from proxy.engines import quirks
from proxy.engines.engine import PROBE_SECONDS, Engine
from proxy.engines.errors import EngineError
from proxy.engines.fleet import Fleet
from proxy.engines.quirks.modalities import takes_images
from proxy.settings import ModelSettings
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
_PLAIN_CARD = {"object": "model", "created": 0, "owned_by": "responses-gateway"}
_UNKNOWN_MODALITIES = ("text", "image")
"""What Codex assumes. If it is wrong, a tool's image becomes a placeholder."""


class _Offer(NamedTuple):
    """A name that callers can use, with the model that serves it as the engines list it."""

    model: str
    card: Json
    settings: ModelSettings


async def _served(gateway: Gateway, caller: Caller) -> dict[str, Json]:
    fleet = gateway.fleet
    # A list that an engine shows to anyone is no secret, but one that it gave to another caller's key is.
    if any(engine.needs_caller_key for engine in fleet.engines) or not fleet.is_discovered():
        await gateway.upstream_auth.verify(caller)
    if fleet.is_stale() or not fleet.is_discovered():
        await fleet.refresh(caller)
    served = fleet.models()
    if not served and not any(engine.healthy for engine in fleet.engines):
        raise ApiError(503, "engine_unreachable", "No engine can be reached.", retry_after=1)
    return served


async def _offer(gateway: Gateway, caller: Caller, served: dict[str, Json], name: str) -> _Offer | None:
    """None unless the name is a model's or an alias, and a request for it would go to an engine."""
    router, settings = gateway.router, gateway.fleet.settings
    model = router.resolve(name)
    listed = next((known for known in (model, f"{model}:latest") if known in served), None)
    if not router.allows(caller, model) or (listed is None and model == name):
        return None
    if listed != model:
        try:
            model = (await router.route(caller, name)).model
        except ApiError:
            return None
    own = settings.for_model(name, model)
    card = (served[listed] if listed else _PLAIN_CARD) | {"id": name}
    if own.context_length:
        card |= dict.fromkeys(("context_length", *(card.keys() & {"max_model_len"})), own.context_length)
    return _Offer(listed or model, card, own)


async def list_models(request: Request, gateway: Gateway) -> Response:
    caller, fleet = request.caller, gateway.fleet
    served = await _served(gateway, caller)
    names = dict.fromkeys([*served, *(name for name in fleet.settings.aliases() if not set("*?[") & set(name))])
    offers = [offer for name in names if (offer := await _offer(gateway, caller, served, name))]
    catalogue = await asyncio.gather(*(_for_codex(fleet, caller, offer, rank) for rank, offer in enumerate(offers)))
    return json_response({"object": "list", "data": [offer.card for offer in offers], "models": catalogue})


async def retrieve_model(request: Request, gateway: Gateway) -> Response:
    name = request.path_param("model")
    if not (offer := await _offer(gateway, request.caller, await _served(gateway, request.caller), name)):
        raise ApiError(404, "model_not_found", f"The model {quoted(name)} is not served here.", param="model")
    return json_response(offer.card)


async def _ask_engines[T](
    fleet: Fleet, caller: Caller, model: str, ask: Callable[[Engine, str, Caller], Awaitable[T]]
) -> list[T]:
    """The answers of those of the model's engines that give one in time."""
    answers = []
    for engine in fleet.engines_for(model):
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                answers.append(await ask(engine, model, caller))
    return answers


async def _context_window(fleet: Fleet, caller: Caller, offer: _Offer) -> int | None:
    """The setting, or else the smallest among the model's engines, since any of them may get the request."""
    if offer.settings.context_length:
        return offer.settings.context_length
    return min(filter(None, await _ask_engines(fleet, caller, offer.model, quirks.context_length)), default=None)


async def _input_modalities(fleet: Fleet, caller: Caller, offer: _Offer) -> Sequence[str]:
    if offer.settings.input_modalities:
        return offer.settings.input_modalities
    return ("text",) if False in await _ask_engines(fleet, caller, offer.model, takes_images) else _UNKNOWN_MODALITIES


async def _for_codex(fleet: Fleet, caller: Caller, offer: _Offer, rank: int) -> Json:
    name = offer.card["id"]
    window, modalities = await asyncio.gather(
        _context_window(fleet, caller, offer), _input_modalities(fleet, caller, offer)
    )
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
        "input_modalities": modalities,
        "context_window": window,
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, window // 8) if window else 10_000},
        "base_instructions": _CODEX_INSTRUCTIONS,
    }
