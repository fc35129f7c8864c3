"""Result files, and the statistics that the benchmarks put in them."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from omni_duplex.client import ServerError

VERSION = 1  # keys may be added within a version
MS = 1000  # in a second

Result: TypeAlias = dict[str, Any]


class BenchError(Exception):
    """The benchmark cannot run. The message says what to change."""


def distribution(values: Sequence[float], scale: float = 1) -> dict[str, float] | None:
    """Mean, percentiles and maximum, times `scale`. None when nothing was measured."""
    if not values:
        return None
    p50, p95, p99, highest = np.percentile(values, [50, 95, 99, 100])
    figures = {"mean": np.mean(values), "p50": p50, "p95": p95, "p99": p99, "max": highest}
    return {name: round(float(value) * scale, 4) for name, value in figures.items()} | {
        "count": len(values)
    }


def percent(part: int, whole: int) -> float | None:
    return round(100 * part / whole, 4) if whole else None


def describe(error: ServerError) -> str:
    return f"{error.code}: {error.message}"


def recorded(options: Mapping[str, Any]) -> Result:
    """A file goes by its name alone."""
    return {name: each.name if isinstance(each, Path) else each for name, each in options.items()}


def new_result(benchmark: str, model: Mapping[str, Any], **fields: Any) -> Result:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return {"version": VERSION, "benchmark": benchmark, "date": started, "model": model, **fields}


def write_result(result: Result, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_result(path: Path, benchmark: str) -> Result:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as failure:
        raise BenchError(f"{path} is not JSON: {failure}") from failure
    if not isinstance(result, dict) or result.get("benchmark") != benchmark:
        raise BenchError(f"{path} is not a result of `bench {benchmark}`.")
    if result.get("version") != VERSION:
        raise BenchError(f"{path} has version {result.get('version')}; this build reads {VERSION}.")
    return result
