"""Reports an ended turn: one log line, Prometheus series, and OpenTelemetry's spans and histogram.

Only OpenTelemetry's API is used, which does nothing until the process has providers.
"""

import logging
import time
from collections.abc import Sequence

from opentelemetry import metrics, trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from omni_duplex import __version__
from omni_duplex.core.outputs import Ending
from omni_duplex.entrypoints.telemetry.request_ids import request_id
from omni_duplex.entrypoints.telemetry.turn_timer import Turn

logger = logging.getLogger(__name__)

_SCOPE = "omni_duplex"
_STAGE_HELP = "From the start of a turn to one of its stages."


class TurnReporter:
    def __init__(self, registry: CollectorRegistry, buckets_s: Sequence[float]) -> None:
        self._turns = Counter(
            "omni_duplex_turns", "Ended turns.", ["trigger", "ending"], registry=registry
        )
        self._stage_seconds = Histogram(
            "omni_duplex_turn_stage_seconds",
            _STAGE_HELP,
            ["stage", "trigger"],
            registry=registry,
            buckets=buckets_s,
        )
        self._tracer = trace.get_tracer_provider().get_tracer(_SCOPE, __version__)
        meter = metrics.get_meter_provider().get_meter(_SCOPE, __version__)
        self._stage_duration = meter.create_histogram(
            "omni_duplex.turn.stage.duration",
            "s",
            _STAGE_HELP,
            explicit_bucket_boundaries_advisory=buckets_s,
        )

    def report(self, turn: Turn) -> None:
        """Call it as the turn ends."""
        kind = {"trigger": turn.trigger, "ending": turn.ending.value}
        self._turns.labels(**kind).inc()
        for stage, elapsed_s in turn.stages_s.items():
            self._stage_seconds.labels(stage, turn.trigger).observe(elapsed_s)
            self._stage_duration.record(elapsed_s, {"stage": stage, **kind})
        fields: dict[str, str | int] = {"response_id": turn.response_id, **kind}
        fields |= {f"{stage}_ms": round(each_s * 1000) for stage, each_s in turn.stages_s.items()}
        if turn.input_tokens or turn.output_tokens:  # a cancelled response has no count
            fields |= {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        context = self._trace(turn, fields)
        if context.trace_flags.sampled:
            fields["trace_id"] = trace.format_trace_id(context.trace_id)
        pairs = " ".join(f"{name}={value}" for name, value in fields.items())
        logger.info("%s: turn %s", turn.session_id, pairs, extra={"event": "turn", **fields})

    def _trace(self, turn: Turn, fields: dict[str, str | int]) -> trace.SpanContext:
        """The spans are made after the fact, so none stays open in a session."""
        start_ns = time.time_ns() - round(turn.stages_s["total"] * 1e9)
        attributes = {f"{_SCOPE}.turn.{name}": value for name, value in fields.items()}
        attributes["session.id"] = turn.session_id
        if current := request_id.get():
            attributes[f"{_SCOPE}.request_id"] = current
        span = self._tracer.start_span("turn", attributes=attributes, start_time=start_ns)
        if turn.ending is Ending.FAILED:
            span.set_status(trace.StatusCode.ERROR)
        parent, since_ns = trace.set_span_in_context(span), start_ns
        for stage, elapsed_s in turn.stages_s.items():
            reached_ns = start_ns + round(elapsed_s * 1e9)
            if stage == "total":
                span.end(reached_ns)
            else:
                self._tracer.start_span(stage, parent, start_time=since_ns).end(reached_ns)
            since_ns = reached_ns
        return span.get_span_context()
