"""What `/metrics` exports. Each Service has its own registry, so a process can hold several."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from omni_duplex.core.model import Model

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


class Metrics:
    def __init__(self, model: Model) -> None:
        conversations = model.facets.conversations
        self._frame_s = conversations.frame_s if conversations else None
        self.registry = registry = CollectorRegistry()
        registry.register(_ModelUsage(model))
        ProcessCollector(registry=registry)
        self.sessions_active = Gauge(
            "omni_duplex_sessions_active", "Connected realtime sessions.", registry=registry
        )
        self.sessions_parked = Gauge(
            "omni_duplex_sessions_parked", "Dropped sessions awaiting a resume.", registry=registry
        )
        self.speech_streams_active = Gauge(
            "omni_duplex_speech_streams_active", "Open speech streams.", registry=registry
        )
        self.http_requests_active = Gauge(
            "omni_duplex_http_requests_active",
            "Speech and transcription requests running or queued.",
            registry=registry,
        )
        self.sessions_closed = Counter(
            "omni_duplex_sessions_closed", "Ended sessions.", ["reason"], registry=registry
        )
        self.refusals = Counter(
            "omni_duplex_refusals", "Refused requests and events.", ["code"], registry=registry
        )
        self.reading_paused_seconds = Counter(
            "omni_duplex_reading_paused_seconds",
            "Time for which sockets that sent too much were not read.",
            registry=registry,
        )
        self.responses = Counter(
            "omni_duplex_responses", "Ended realtime responses.", ["status"], registry=registry
        )
        self.first_audio_seconds = Histogram(
            "omni_duplex_first_audio_seconds",
            "From a request or the creation of a response to its first audio.",
            ["route"],
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.unit_seconds = Histogram(
            "omni_duplex_unit_seconds",
            "From the last input sample of a duplex model's frame to its end.",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.late_units = Counter(
            "omni_duplex_late_units", "Frames that took longer than they last.", registry=registry
        )

    def count_unit(self, latency_s: float) -> None:
        self.unit_seconds.observe(latency_s)
        if self._frame_s and latency_s > self._frame_s:
            self.late_units.inc()
