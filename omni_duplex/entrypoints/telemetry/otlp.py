"""Sends spans and metrics to a collector, if the standard OTEL_* variables ask for that.

The SDK reads the other variables itself. Variables that cannot be followed do not stop the server,
since a platform may set them for every process; the log says what is not exported, and why.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import metrics, trace

from omni_duplex import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

logger = logging.getLogger(__name__)

FLUSH_TIMEOUT_S = 3.0  # a collector that is down must not hold up the exit
_PROTOCOL = "http/protobuf"


@contextmanager
def exporting() -> Iterator[None]:
    """Set the process's providers, and flush them after the block."""
    shutdowns = []
    # `opentelemetry-instrument`, or the host, may have set providers of its own.
    has_no_providers = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    for signal, start in ("traces", _export_traces), ("metrics", _export_metrics):
        try:
            if has_no_providers and _is_asked_for(signal):
                shutdowns.append(start())
                logger.info("Exporting %s over OTLP", signal)
        except ImportError:
            logger.warning("No %s are exported: pip install 'omni-duplex[otel]'", signal)
        except ValueError as error:
            logger.warning("No %s are exported: %s", signal, error)
    try:
        yield
    finally:
        threads = [threading.Thread(target=each, daemon=True) for each in shutdowns]
        deadline_s = time.monotonic() + FLUSH_TIMEOUT_S
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline_s - time.monotonic())
        if any(thread.is_alive() for thread in threads):
            logger.warning("The collector did not take the last spans and metrics in time.")


def _is_asked_for(signal: str) -> bool:
    def otlp(setting: str) -> str:
        return _variable(f"EXPORTER_OTLP_{signal}_{setting}") or _variable(
            f"EXPORTER_OTLP_{setting}"
        )

    exporter = _variable(f"{signal}_EXPORTER")
    if _variable("SDK_DISABLED") == "true" or exporter == "none":
        return False
    if not (exporter or otlp("ENDPOINT")):
        return False
    if exporter not in ("", "otlp") or otlp("PROTOCOL") not in ("", _PROTOCOL):
        raise ValueError(
            f"only the exporter otlp with the protocol {_PROTOCOL} is built in. "
            "For another, start the server with opentelemetry-instrument."
        )
    return True


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()


def _export_traces() -> Callable[[], object]:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _export_metrics() -> Callable[[], object]:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(OTLPMetricExporter())
    provider = MeterProvider([reader], _resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider.shutdown


def _resource() -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    defaults = Resource.create({"service.name": "omni-duplex", "service.version": __version__})
    return defaults.merge(OTELResourceDetector().detect())
