"""Turns tracing on, if the settings ask for it."""

from typing import TYPE_CHECKING

from proxy.settings import Settings, SettingsError

if TYPE_CHECKING:
    from proxy.observe.otel import Tracer


def open_tracer(settings: Settings) -> "Tracer | None":
    if not settings.otlp_endpoint:
        return None
    try:
        from proxy.observe.otel import Tracer
    except ImportError:
        raise SettingsError("--otlp-endpoint needs the tracing extra: pip install '.[tracing]'") from None
    return Tracer(settings.otlp_endpoint)
