"""A server with random weights in a process of its own, and what it did during a measurement."""

import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from omni_duplex.bench.results import BenchError, Result

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
SPEECH = ROOT / "omni_duplex/bench/data/speech.flac"


@dataclass(frozen=True)
class Launched:
    url: str
    http: httpx.Client
    process: psutil.Process
    log: Path
    start_up_s: float

    def turns(self) -> dict[str, Result]:
        """The log's line for each turn, by its response's id."""
        lines = self.log.read_text().splitlines()
        turns = (json.loads(line) for line in lines if '"event": "turn"' in line)
        return {turn["response_id"]: turn for turn in turns}

    @contextmanager
    def watching(self) -> Iterator[Result]:
        """Its result is filled at the end of the block."""
        usage: Result = {}
        metrics, threads_s, began_s = self._metrics(), self._threads_s(), time.monotonic()
        yield usage
        took_s, threads_s = time.monotonic() - began_s, self._threads_s() - threads_s
        now = self._metrics()
        new = now - metrics
        usage["batches"] = {
            stage: {"count": count, "mean_rows": round(new["batch_size_sum", stage] / count, 1)}
            for (name, stage), count in new.items()
            if name == "batch_size_count"
        }
        usage["loop_cores"] = round(threads_s.pop(self.process.pid, 0) / took_s, 2)
        usage["busiest_threads_cores"] = [round(s / took_s, 2) for _, s in threads_s.most_common(4)]
        usage["peak_memory_gb"] = round(now["device_memory_peak_bytes", None] / 1e9, 1)

    def rows(self, *stages: str) -> list[int]:
        """How many each stage has run since the start."""
        metrics = self._metrics()
        return [int(metrics["batch_size_sum", stage]) for stage in stages]

    def _threads_s(self) -> Counter[int]:
        return Counter({t.id: t.user_time + t.system_time for t in self.process.threads()})

    def _metrics(self) -> Counter[tuple[str, str | None]]:
        text = self.http.get("/metrics").text
        return Counter(
            {
                (each.name.removeprefix("omni_duplex_"), each.labels.get("stage")): each.value
                for family in text_string_to_metric_families(text)
                for each in family.samples
            }
        )


@contextmanager
def launch(words: Sequence[object], log: Path) -> Iterator[Launched]:
    """`words` follow `omni-duplex serve`."""
    fixed = "--load-format dummy --port 0 --log-format json".split()  # noqa: SIM905
    command = [sys.executable, "-m", "omni_duplex", "serve", *map(str, words), *fixed]
    began_s = time.monotonic()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (serving := re.search(r"Serving .* at (http://[\d.:]+)", log.read_text())):
                if process.poll() is not None:
                    raise BenchError(f"The server did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
            start_up_s = round(time.monotonic() - began_s, 1)
            print(f"{serving[0]}, after {start_up_s} s", flush=True)
            with httpx.Client(
                base_url=serving[1], trust_env=False, timeout=30, headers={"Connection": "close"}
            ) as http:
                yield Launched(serving[1], http, psutil.Process(process.pid), log, start_up_s)
        finally:
            process.kill()


def describe_usage(usage: Result) -> str:
    batches = (
        f"{name} {b['count']:.0f} x {b['mean_rows']}" for name, b in usage["batches"].items()
    )
    return (
        f"  batches x rows: {', '.join(batches)}\n  cores: event loop {usage['loop_cores']}, "
        f"next threads {usage['busiest_threads_cores']}; peak memory {usage['peak_memory_gb']} GB"
    )
