"""What is measured of one turn, for the metrics, the log and the trace."""

import logging
from time import perf_counter
from typing import TYPE_CHECKING

from msgspec import Struct, field

from proxy.observe import metrics
from proxy.observe.logs import Fields, log
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError
from proxy.wire.response import Usage

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from proxy.observe.otel import Tracer


class TurnReport(Struct):
    """The measurements of one turn, filled in as it runs. Its times are from `perf_counter`."""

    caller: Caller
    transport: str
    started: float = field(default_factory=perf_counter)
    response_id: str | None = None
    model: str = metrics.OTHER
    """Only ever a name that an engine lists or the settings declare."""
    engine: str | None = None
    usage: Usage = field(default_factory=Usage)
    unreported_tokens: int = 0
    """An estimate for work whose usage never came. It counts against a budget, and nowhere else."""
    repairs: tuple[str, ...] = ()
    """The kind of each slip of the model's that was mended or asked again."""
    sent_at: float | None = None
    first_token_at: float | None = None
    answered_at: float | None = None
    between_tokens: float | None = None
    queued: float = 0.0
    """The seconds that a background turn waited to start."""
    waited: float = 0.0
    """The seconds that its generations waited for room on an engine."""
    recomputed_tokens: int = 0
    """Those of its prompts that an engine had computed before, and computed again."""
    _waited_to_send: float = 0.0
    _trace: "tuple[Tracer, Span] | None" = None

    def trace_with(self, tracer: "Tracer") -> None:
        span, self.caller.trace = tracer.start(self.caller.trace)
        self._trace = tracer, span

    def note_wait(self, seconds: float) -> None:
        self.waited += seconds
        self._waited_to_send += 0 if self.sent_at else seconds

    def publish(self, status: str, error: ApiError | None = None) -> None:
        """Writes the turn's metrics and its log line, and ends its span."""
        now, model, usage = perf_counter(), self.model, self.usage
        if error:
            error.logged = True
        metrics.turns(model, status, self.transport).inc()
        if self.sent_at and self.answered_at:
            metrics.turn_duration(model).observe(now - self.started)
            before = self.sent_at - self.started - self.queued - self._waited_to_send
            metrics.added_latency.observe(before + now - self.answered_at)
        if self.waited:
            metrics.wait(model, self.caller.name or "unnamed").observe(self.waited)
        if self.recomputed_tokens:
            metrics.recomputed_tokens(model).inc(self.recomputed_tokens)
        if self.first_token_at:
            metrics.first_token(model).observe(self.first_token_at - self.started - self.queued)
        if self.between_tokens is not None:
            metrics.between_tokens(model).observe(self.between_tokens)
        for kind, count in (("input", usage.input), ("output", usage.output), ("cached", usage.cached)):
            if count:
                metrics.tokens(model, self.caller.name or "unnamed", kind).inc(count)
        for kind in self.repairs:
            metrics.repairs(model, kind).inc()
        line = {
            "request_id": self.caller.request_id,
            "response_id": self.response_id,
            "tenant": self.caller.name or None,
            "model": model,
            "transport": self.transport,
            "status": status,
            "error": error.code if error and status != "cancelled" else None,
            "limit": error.limit if error else None,
            "engine": self.engine,
            "repairs": ",".join(dict.fromkeys(self.repairs)) or None,
            "input_tokens": usage.input,
            "cached_tokens": usage.cached,
            "recomputed_tokens": self.recomputed_tokens or None,
            "output_tokens": usage.output,
            "wait_ms": round(self.waited * 1000) if self.waited else None,
            "first_token_ms": round((self.first_token_at - self.started) * 1000) if self.first_token_at else None,
            "duration_ms": round((now - self.started) * 1000),
        }
        level = logging.WARNING if status == "failed" else logging.INFO
        if log.isEnabledFor(level):
            # Built by hand to skip the search for the calling frame, which is half of what `log.log` costs.
            log.handle(log.makeRecord(log.name, level, "", 0, Fields("turn", line), (), None))
        if self._trace:
            self._trace[0].end(self._trace[1], line)
