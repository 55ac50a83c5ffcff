"""LoRA adapters. SGLang lists one by its own name, but answers that name with the base model."""

import time

from proxy.engines.engine import Engine
from proxy.wire.caller import Caller

_FRESH_SECONDS = 1


def served_name(engine: Engine, model: str) -> str:
    """The name by which this engine selects the model."""
    if engine.kind == "sglang" and (parent := (engine.cards or {}).get(model, {}).get("parent")):
        return f"{parent}:{model}"
    return model


async def look_for_adapter(engine: Engine, model: str, caller: Caller) -> None:
    """Reads the engine's list again if the model could be an adapter that no probe has seen yet."""
    may_be_sglang = engine.kind == "sglang" or (engine.settings.models and not engine.probed)
    if may_be_sglang and model not in (engine.cards or ()) and engine.listed_at < time.monotonic() - _FRESH_SECONDS:
        await engine.probe(caller if engine.needs_caller_key else None)
