"""Every way in which one engine or model differs from the rest. No request is adapted to an engine outside it."""

from proxy.engines.quirks.fitting import cache_salt, downgrade_request, fit, refuses_salt
from proxy.engines.quirks.native_routes import check_for_silent_loss, context_length, count_tokens
from proxy.engines.quirks.shapes import reshape_for

__all__ = [
    "cache_salt",
    "check_for_silent_loss",
    "context_length",
    "count_tokens",
    "downgrade_request",
    "fit",
    "refuses_salt",
    "reshape_for",
]
