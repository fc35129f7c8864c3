"""What `/metrics` exports. Each Service has its own registry, so a process can hold several."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from omni_duplex.core.model import Model
from omni_duplex.core.upstream import UpstreamHealth, UpstreamState
from omni_duplex.entrypoints.telemetry.turn_reporter import TurnReporter

_LATENCY_BUCKETS_S = (0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10, 30)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, float("inf"))


class _ModelUsage(Collector):
    """Reads the model's own counters at each scrape."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        usage = self._model.usage()
        yield GaugeMetricFamily(
            "omni_duplex_sessions_max", "Sessions that fit.", self._model.max_sessions
        )
        yield GaugeMetricFamily(
            "omni_duplex_device_memory_peak_bytes",
            "Most device memory in use at once.",
            usage.device_memory_peak_bytes,
        )
        caches = GaugeMetricFamily(
            "omni_duplex_cache_used_ratio", "Share of a cache pool in use.", labels=["pool"]
        )
        for pool, ratio in usage.cache_used_ratio.items():
            caches.add_metric([pool], ratio)
        yield caches
        batches = HistogramMetricFamily(
            "omni_duplex_batch_size", "Sessions in one batch of a stage.", labels=["stage"]
        )
        for stage, runs_by_size in list(usage.batches.items()):
            runs = list(runs_by_size.items())
            buckets = [
                (f"{bound:g}".replace("inf", "+Inf"), sum(n for size, n in runs if size <= bound))
                for bound in _BATCH_BUCKETS
            ]
            batches.add_metric([stage], buckets, sum(size * n for size, n in runs))
        yield batches
        if usage.upstream:
            yield from _upstream_metrics(usage.upstream)


def _upstream_metrics(upstream: UpstreamHealth) -> Iterator[Metric]:
    states = GaugeMetricFamily(
        "omni_duplex_llm_upstream_state", "1 for the state of --llm-url.", labels=["state"]
    )
    for state in get_args(UpstreamState):
        states.add_metric([state], state == upstream.state)
    yield states
    requests = CounterMetricFamily(
        "omni_duplex_llm_upstream_requests", "Ended requests to --llm-url.", labels=["outcome"]
    )
    for outcome, count in upstream.requests.items():
        requests.add_metric([outcome], count)
    yield requests


class Metrics:
    def __init__(self, model: Model) -> None:
        conversations = model.facets.conversations
        self._frame_s = conversations.frame_s if conversations else None
        self.registry = registry = CollectorRegistry()
        registry.register(_ModelUsage(model))
        ProcessCollector(registry=registry)
        gauge = partial(Gauge, namespace="omni_duplex", registry=registry)
        counter = partial(Counter, namespace="omni_duplex", registry=registry)
        latency = partial(
            Histogram, namespace="omni_duplex", registry=registry, buckets=_LATENCY_BUCKETS_S
        )
        self.sessions_active = gauge("sessions_active", "Connected realtime sessions.")
        self.sessions_parked = gauge("sessions_parked", "Dropped sessions awaiting a resume.")
        self.speech_streams_active = gauge("speech_streams_active", "Open speech streams.")
        self.http_requests_active = gauge(
            "http_requests_active", "Speech and transcription requests running or queued."
        )
        self.transcription_sessions_active = gauge(
            "transcription_sessions_active", "Sessions that only transcribe."
        )
        self.webrtc_calls_active = gauge("webrtc_calls_active", "WebRTC calls, connected or not.")
        self.key_sessions_active = gauge("key_sessions_active", "Sessions of an API key.", ["key"])
        self.key_requests = counter("key_requests", "Requests and sockets of an API key.", ["key"])
        self.sessions_closed = counter("sessions_closed", "Ended sessions.", ["reason"])
        self.refusals = counter("refusals", "Refused requests and events.", ["code"])
        self.reading_paused_seconds = counter(
            "reading_paused_seconds", "Time for which sockets that sent too much were not read."
        )
        self.responses = counter("responses", "Ended realtime responses.", ["status"])
        self.first_audio_seconds = latency(
            "first_audio_seconds",
            "From a request or the creation of a response to its first audio.",
            ["route"],
        )
        self.turns = TurnReporter(registry, _LATENCY_BUCKETS_S)
        self.unit_seconds = latency(
            "unit_seconds", "From the last input sample of a duplex model's frame to its end."
        )
        self.late_units = counter("late_units", "Frames that took longer than they last.")

    def count_unit(self, latency_s: float) -> None:
        self.unit_seconds.observe(latency_s)
        if self._frame_s and latency_s > self._frame_s:
            self.late_units.inc()
