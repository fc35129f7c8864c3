"""Turns the requests' records into one run's figures and verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from omni_duplex.bench.pacing import lag_figures
from omni_duplex.bench.player import buffer_needed_s, play
from omni_duplex.bench.results import MS, Result, distribution, percent
from omni_duplex.bench.speech.traffic import Trace

_ROUNDING_S = 1e-6  # far below one sample


@dataclass(frozen=True)
class Goal:
    """A limit of None is no part of the verdict."""

    jitter_buffer_ms: float = 0
    mark_ms: float | None = None  # an amount of audio whose arrival is timed too
    max_underrun_percent: float = 1  # of requests
    max_first_audio_ms: float | None = None  # at p95
    max_time_to_mark_ms: float | None = None  # at p95
    min_audio_s_per_s: float | None = None


def time_to_audio_s(trace: Trace, audio_s: float) -> float | None:
    """Until that much had arrived. None if the speech was shorter."""
    for chunk in trace.chunks:
        if (audio_s := audio_s - chunk.duration_s) < _ROUNDING_S:
            return chunk.arrived_at - trace.due_at
    return None


def score(traces: Sequence[Trace], duration_s: float, goal: Goal) -> Result:
    """Failed requests count as errors, and their audio counts for nothing."""
    done = [trace for trace in traces if not trace.error]
    ended_at = max(trace.ended_at for trace in traces)
    elapsed_s = max(ended_at - min(trace.due_at for trace in traces), duration_s)
    lengths_s = [sum(chunk.duration_s for chunk in trace.chunks) for trace in done]
    marks_s = [time_to_audio_s(trace, goal.mark_ms / MS) for trace in done] if goal.mark_ms else []
    underruns_s = [play(trace.chunks, goal.jitter_buffer_ms / MS) for trace in done]
    run: Result = {
        "requests": len(traces),
        "completed": len(done),
        "errors": Counter(trace.error for trace in traces if trace.error),
        "elapsed_s": round(elapsed_s, 3),
        "audio_s": round(sum(lengths_s), 2),
        "audio_s_per_s": round(sum(lengths_s) / elapsed_s, 3),
        "audio_duration_s": distribution(lengths_s),
        "first_audio_ms": distribution([t.chunks[0].arrived_at - t.due_at for t in done], MS),
        "time_to_mark_ms": distribution([each for each in marks_s if each is not None], MS),
        "last_audio_ms": distribution([t.chunks[-1].arrived_at - t.due_at for t in done], MS),
        "underruns": sum(map(len, underruns_s)),
        "underrun_total_ms": round(sum(map(sum, underruns_s)) * MS, 1),
        "requests_with_underruns": sum(map(bool, underruns_s)),
        "underrun_percent": percent(sum(map(bool, underruns_s)), len(done)),
        "buffer_needed_ms": distribution([buffer_needed_s(trace.chunks) for trace in done], MS),
        **lag_figures([trace.send_lag_s for trace in traces]),
    }
    run["shortfalls"] = _shortfalls(run, goal, marks_s.count(None))
    run["holds"] = not run["shortfalls"]
    return run


def _shortfalls(run: Result, goal: Goal, short_of_mark: int) -> list[str]:
    found = [f"{count} errors: {why}" for why, count in run["errors"].most_common(3)]
    if short_of_mark:
        found.append(f"{short_of_mark} requests had less audio than --mark-ms")
    if run["underruns"] and run["underrun_percent"] >= goal.max_underrun_percent:
        found.append(f"{run['underrun_percent']:.2f}% of requests had an underrun")
    for figures, name, limit_ms in (
        (run["first_audio_ms"], "first audio", goal.max_first_audio_ms),
        (run["time_to_mark_ms"], "the mark", goal.max_time_to_mark_ms),
    ):
        if figures and limit_ms is not None and figures["p95"] > limit_ms:
            found.append(f"{name} took {figures['p95']:.1f} ms at p95")
    if run["audio_s_per_s"] < (goal.min_audio_s_per_s or 0):
        found.append(f"only {run['audio_s_per_s']:.1f} s of speech a second")
    return found
