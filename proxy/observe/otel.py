"""OpenTelemetry spans in the GenAI conventions. The SDK is an extra, so `open_tracer` is the only way in."""

import os
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.wire.caller import Headers

_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    """Exports one span for each turn to an OTLP collector."""

    def __init__(self, endpoint: str) -> None:
        self._provider = TracerProvider(
            resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "responses-gateway")})
        )
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces", timeout=3)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("responses-gateway")

    def start(self, trace: Headers) -> tuple[Span, Headers]:
        """Starts a span under the caller's. Returns it, with the headers that put the engine's spans under it."""
        parent = _PROPAGATOR.extract({name.decode(): value.decode("latin-1") for name, value in trace})
        span = self._tracer.start_span("chat", parent, SpanKind.CLIENT, {"gen_ai.operation.name": "chat"})
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, set_span_in_context(span, parent))
        return span, [(name.encode(), value.encode()) for name, value in carrier.items()]

    @staticmethod
    def end(span: Span, line: dict[str, Any]) -> None:
        """Ends a span, with attributes from the turn's log line."""
        attributes = {
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": line["model"],
            "gen_ai.response.id": line["response_id"],
            "gen_ai.usage.input_tokens": line["input_tokens"],
            "gen_ai.usage.output_tokens": line["output_tokens"],
            "gen_ai.usage.cache_read.input_tokens": line["cached_tokens"],
            "error.type": line["error"],
            **{
                f"responses_gateway.{name}": line[name]
                for name in ("status", "transport", "tenant", "engine", "request_id")
            },
        }
        span.update_name(f"chat {line['model']}")
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if line["error"]:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
