"""What the OTEL_* variables turn on. In-memory exporters stand in for OTLP's."""

import io
import json
import sys
import threading

import pytest
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http import metric_exporter, trace_exporter
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from omni_duplex.entrypoints.telemetry import otlp

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

URL = "http://127.0.0.1:4318"
ON = {"EXPORTER_OTLP_ENDPOINT": URL}


class Process:
    """Stands for the process's providers, which can be set only once, and for the collector."""

    def __init__(self, patch):
        self.providers, self.spans, self.metrics = {}, InMemorySpanExporter(), io.StringIO()
        self._patch = patch
        patch.setattr(trace, "set_tracer_provider", lambda p: self.providers.update(traces=p))
        patch.setattr(metrics, "set_meter_provider", lambda p: self.providers.update(metrics=p))
        patch.setattr(trace_exporter, "OTLPSpanExporter", lambda: self.spans)
        to_text = ConsoleMetricExporter(self.metrics)
        patch.setattr(metric_exporter, "OTLPMetricExporter", lambda: to_text)

    def exporting(self, variables):
        for name, value in variables.items():
            self._patch.setenv(f"OTEL_{name}", value)
        return otlp.exporting()


@pytest.fixture
def process(monkeypatch):
    return Process(monkeypatch)


@pytest.mark.parametrize(
    ("variables", "signals", "warnings"),
    [
        ({}, set(), 0),
        ({"SERVICE_NAME": "voice"}, set(), 0),
        (ON, {"traces", "metrics"}, 0),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": URL}, {"traces"}, 0),
        ({"METRICS_EXPORTER": "otlp"}, {"metrics"}, 0),
        (ON | {"METRICS_EXPORTER": "none"}, {"traces"}, 0),
        (ON | {"SDK_DISABLED": "TRUE"}, set(), 0),
        (ON | {"EXPORTER_OTLP_PROTOCOL": "grpc"}, set(), 2),
        (ON | {"TRACES_EXPORTER": "zipkin"}, {"metrics"}, 1),
    ],
)
def test_the_variables_choose_the_signals(process, caplog, variables, signals, warnings):
    with process.exporting(variables):
        assert process.providers.keys() == signals
    assert sum("are exported" in message for message in caplog.messages) == warnings


@pytest.mark.parametrize("named", [{}, {"SERVICE_NAME": "voice"}])
def test_the_end_flushes_both_under_the_services_name(process, named):
    with process.exporting(ON | named):
        process.providers["traces"].get_tracer("test").start_span("turn").end()
        process.providers["metrics"].get_meter("test").create_histogram("wait").record(1)
    (span,) = process.spans.get_finished_spans()
    (sent,) = json.loads(process.metrics.getvalue())["resource_metrics"]
    for attributes in span.resource.attributes, sent["resource"]["attributes"]:
        assert attributes["service.name"] == named.get("SERVICE_NAME", "omni-duplex")


def test_a_stuck_collector_does_not_hold_up_the_exit(process, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(otlp, "FLUSH_TIMEOUT_S", 0.01)
    monkeypatch.setattr(process.spans, "export", lambda _: released.wait())
    with process.exporting(ON):
        process.providers["traces"].get_tracer("test").start_span("turn").end()
    released.set()
    assert "did not take the last spans" in caplog.text


def test_a_missing_extra_is_named(process, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with process.exporting({"TRACES_EXPORTER": "otlp"}):
        assert not process.providers and "omni-duplex[otel]" in caplog.text


def test_the_hosts_providers_are_left_alone(process, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", trace.NoOpTracerProvider)
    with process.exporting(ON):
        assert not process.providers
