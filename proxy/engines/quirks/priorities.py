"""The gateway's priorities are vLLM's: whole numbers, 0 by default, and lower runs sooner. Other engines differ."""

from proxy.engines.engine import Engine
from proxy.wire.caller import Headers

_HALF_WAY = 10
"""The priority that TensorRT-LLM gets as half way between its default and its last."""


def priority_for(engine: Engine, priority: object) -> object:
    """The `priority` field that means the same to this engine, or None for no field."""
    if priority is not None and type(priority) is not int:
        return priority  # Only a passthrough request has such a one, which is in the engine's own terms.
    if engine.kind == "sglang":
        # It puts a request with no priority last. If it does not show its flags, they are taken to be the advised ones.
        if not engine.flags.get("enable_priority_scheduling", True):
            return None
        return (priority or 0) * (1 if engine.flags.get("schedule_low_priority_values_first", True) else -1)
    if engine.kind == "tensorrt-llm":  # From 0 to 1, with 0.5 the default, and higher runs sooner.
        return 0.5 - priority / (2 * (abs(priority) + _HALF_WAY)) if priority else None
    return priority


def priority_headers(engine: Engine, route: str, priority: object) -> Headers:
    """The headers for a route that takes no priority in its body."""
    if engine.kind == "vllm" and route == "/v1/messages" and type(priority) is int:
        return [(b"x-vllm-priority", b"%d" % priority)]
    return ()
