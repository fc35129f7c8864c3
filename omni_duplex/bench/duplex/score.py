"""Turns the sessions' records into one run's figures and verdict."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.duplex.sessions import Delta, Trace
from omni_duplex.bench.results import Result, distribution

_MS = 1000
_UNIT_S = 1
_MAX_SEND_LAG_P99_MS = 20
_MIN_SCRIPTED_AUDIO_RATIO = 0.9  # turns that the run's ends cut short may lack a unit


@dataclass(frozen=True)
class Goal:
    max_late_percent: float = 1
    max_first_audio_ms: float = 300  # at p95
    jitter_buffer_ms: float = 300


def play(turn: Sequence[Delta], buffer_s: float) -> list[float]:
    """The gaps, in seconds, of a player that starts `buffer_s` after a turn's first delta.

    When it runs dry it goes on the moment that the next delta arrives.
    """
    gaps = []
    dry_at = turn[0].arrived_at + buffer_s
    for delta in turn:
        if delta.arrived_at > dry_at:
            gaps.append(delta.arrived_at - dry_at)
        dry_at = max(dry_at, delta.arrived_at) + delta.duration_s
    return gaps


def score(traces: Sequence[Trace], load: Load, goal: Goal) -> Result:
    admitted = [trace for trace in traces if trace.refusal is None]
    unit_s: list[float] = []
    first_audio_s: list[float] = []
    turn_first_audio_s: list[float] = []
    first_audio_by_second: dict[int, list[float]] = defaultdict(list)
    turns: list[list[Delta]] = []
    for trace in admitted:
        unit_s += [end - trace.input_ended_at(i) for i, end in enumerate(trace.unit_ends)]
        for index, deltas in groupby(trace.deltas, lambda delta: delta.unit_index):
            first_audio_s.append(next(deltas).arrived_at - trace.input_ended_at(index))
            first_audio_by_second[index].append(first_audio_s[-1])
        for _, deltas in groupby(trace.deltas, lambda delta: delta.response_id):
            turns.append(list(deltas))
            first = turns[-1][0]
            turn_first_audio_s.append(first.arrived_at - trace.input_ended_at(first.unit_index))

    expected = len(admitted) * load.duration_s
    missing = expected - len(unit_s)
    late = missing + sum(seconds > _UNIT_S for seconds in unit_s)
    gaps_s = [gap for turn in turns for gap in play(turn, goal.jitter_buffer_ms / _MS)]
    send_lag_ms = distribution([lag for trace in admitted for lag in trace.send_lags_s], _MS)
    run: Result = {
        "sessions": len(traces),
        "admitted": len(admitted),
        "refusals": Counter(trace.refusal for trace in traces if trace.refusal),
        "errors": Counter(error for trace in traces for error in trace.errors),
        "units": expected,
        "missing_units": missing,
        "late_units": late,
        "late_percent": round(100 * late / expected, 4) if expected else None,
        "units_with_audio": len(first_audio_s),
        "audio_s": round(sum(delta.duration_s for turn in turns for delta in turn), 2),
        "turns": len(turns),
        "unit_ms": distribution(unit_s, _MS),
        "turn_first_audio_ms": distribution(turn_first_audio_s, _MS),
        "first_audio_ms": distribution(first_audio_s, _MS),
        "gaps": len(gaps_s),
        "gap_total_ms": round(sum(gaps_s) * _MS, 1),
        # Without a buffer, a turn's stalls add up to the delay that would have hidden them all.
        "buffer_needed_ms": distribution([sum(play(turn, 0)) for turn in turns], _MS),
        "send_lag_ms": send_lag_ms,
        "client_kept_up": not send_lag_ms or send_lag_ms["p99"] <= _MAX_SEND_LAG_P99_MS,
        "first_audio_ms_by_second": [
            distribution(first_audio_by_second[index], _MS) for index in range(load.duration_s)
        ],
    }
    run["shortfalls"] = _shortfalls(run, goal, _scripted_units(traces, load))
    run["holds"] = not run["shortfalls"]
    return run


def _scripted_units(traces: Sequence[Trace], load: Load) -> int:
    """How many of the units that arrived should have spoken."""
    count = 0
    for index, trace in enumerate(traces if load.scripted else ()):
        script = load.script(index)
        cycle = script["listen_units"] + script["speak_units"]
        places = ((script["offset_units"] + unit) % cycle for unit in range(len(trace.unit_ends)))
        count += sum(place >= script["listen_units"] for place in places)
    return count


def _shortfalls(run: Result, goal: Goal, scripted_units: int) -> list[str]:
    found = [f"{count} refused: {why}" for why, count in run["refusals"].items()]
    found += [f"{count} errors: {why}" for why, count in run["errors"].most_common(3)]
    if run["late_units"] and run["late_percent"] >= goal.max_late_percent:
        found.append(f"{run['late_percent']:.2f}% of units were late")
    for key, name in ("turn_first_audio_ms", "turns"), ("first_audio_ms", "speaking units"):
        if run[key] and run[key]["p95"] > goal.max_first_audio_ms:
            found.append(f"first audio of {name} took {run[key]['p95']:.0f} ms at p95")
    if run["units_with_audio"] < _MIN_SCRIPTED_AUDIO_RATIO * scripted_units:
        found.append(f"{run['units_with_audio']} units had audio, of {scripted_units} scripted")
    return found
