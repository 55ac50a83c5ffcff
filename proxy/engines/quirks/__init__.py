"""Every way in which one engine or model differs from the rest. No request is adapted to an engine outside it."""

from proxy.engines.quirks.adapters import look_for_adapter, served_name
from proxy.engines.quirks.fitting import cache_salt, fit
from proxy.engines.quirks.held_calls import patience_for_calls
from proxy.engines.quirks.modalities import note_refusal
from proxy.engines.quirks.native_routes import check_for_silent_loss, context_length, count_tokens
from proxy.engines.quirks.negotiation import Negotiation, refused_field
from proxy.engines.quirks.priorities import priority_for, priority_headers
from proxy.engines.quirks.shapes import number_calls, reshape_for
from proxy.engines.quirks.templates import open_reasoning_tag

__all__ = [
    "Negotiation",
    "cache_salt",
    "check_for_silent_loss",
    "context_length",
    "count_tokens",
    "fit",
    "look_for_adapter",
    "note_refusal",
    "number_calls",
    "open_reasoning_tag",
    "patience_for_calls",
    "priority_for",
    "priority_headers",
    "refused_field",
    "reshape_for",
    "served_name",
]
