"""Turns the calls' records into one run's figures and verdict."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from omni_duplex.bench.duplex.calls import UNIT_CODES
from omni_duplex.bench.duplex.load import BASIC, STEADY, Load
from omni_duplex.bench.duplex.sessions import Trace
from omni_duplex.bench.pacing import lag_figures
from omni_duplex.bench.player import buffer_needed_s, play
from omni_duplex.bench.results import MS, Result, distribution, percent

_UNIT_S = 1
_MIN_SCRIPTED_AUDIO_RATIO = 0.9  # turns that the run's ends cut short may lack a unit


@dataclass(frozen=True)
class Goal:
    """A limit of None is no part of the verdict."""

    max_late_percent: float = 1
    max_first_audio_ms: float = 300  # at p95, of turns and of units
    jitter_buffer_ms: float = 300
    max_gap_percent: float | None = 1  # of turns
    max_first_audio_p50_ms: float | None = None  # of turns
    max_first_audio_p99_ms: float | None = None  # of turns


GOALS = {STEADY: Goal(), BASIC: Goal(max_gap_percent=None)}


def score(traces: Sequence[Trace], load: Load, goal: Goal) -> Result:
    admitted = [trace for trace in traces if trace.refusal is None]
    unit_s: list[float] = []
    first_audio_by_second: dict[int, list[float]] = defaultdict(list)
    turn_first_audio_s: list[float] = []
    turns = []
    for trace in admitted:
        unit_s += [end - trace.input_ended_at(i) for i, end in enumerate(trace.unit_ends)]
        for index, arrived_at in trace.first_audio_at.items():
            second = trace.call.start_s + index
            first_audio_by_second[second].append(arrived_at - trace.input_ended_at(index))
        for turn in trace.turns.values():
            if turn.chunks:
                turns.append(turn.chunks)
                began_at = trace.input_ended_at(turn.unit_index)
                turn_first_audio_s.append(turn.chunks[0].arrived_at - began_at)

    first_audio_s = [each for second in first_audio_by_second.values() for each in second]
    expected = sum(trace.call.duration_s for trace in admitted)
    missing = expected - len(unit_s)
    late = missing + sum(seconds > _UNIT_S for seconds in unit_s)
    gaps_s = [play(turn, goal.jitter_buffer_ms / MS) for turn in turns]
    opens_s = [each.open_s for each in admitted if each.call.start_s and each.open_s is not None]
    run: Result = {
        "sessions": sum(not trace.call.start_s for trace in traces),
        "admitted": sum(not trace.call.start_s for trace in admitted),
        "refusals": Counter(trace.refusal for trace in traces if trace.refusal),
        "errors": Counter(error for trace in traces for error in trace.errors),
        "units": expected,
        "missing_units": missing,
        "late_units": late,
        "late_percent": percent(late, expected),
        "units_with_audio": len(first_audio_s),
        "audio_s": round(sum(chunk.duration_s for turn in turns for chunk in turn), 2),
        "turns": len(turns),
        "unit_ms": distribution(unit_s, MS),
        "turn_first_audio_ms": distribution(turn_first_audio_s, MS),
        "first_audio_ms": distribution(first_audio_s, MS),
        "gaps": sum(map(len, gaps_s)),
        "gap_total_ms": round(sum(map(sum, gaps_s)) * MS, 1),
        "turns_with_gaps": sum(map(bool, gaps_s)),
        "gap_percent": percent(sum(map(bool, gaps_s)), len(turns)),
        "buffer_needed_ms": distribution([buffer_needed_s(turn) for turn in turns], MS),
        "calls_replaced": len(opens_s),
        "open_ms": distribution(opens_s, MS),
        "context_tokens": distribution([n for trace in admitted for n in trace.context_tokens]),
        **lag_figures([lag for trace in admitted for lag in trace.send_lags_s]),
        "first_audio_ms_by_second": [
            distribution(first_audio_by_second[index], MS) for index in range(load.duration_s)
        ],
    }
    run["shortfalls"] = _missed_goals(run, goal) + _departures_from_script(admitted)
    run["holds"] = not run["shortfalls"]
    return run


def _missed_goals(run: Result, goal: Goal) -> list[str]:
    found = [f"{count} refused: {why}" for why, count in run["refusals"].items()]
    found += [f"{count} errors: {why}" for why, count in run["errors"].most_common(3)]
    for key, limit, what in (
        ("late_percent", goal.max_late_percent, "units were late"),
        ("gap_percent", goal.max_gap_percent, "turns had a gap"),
    ):
        if run[key] and limit is not None and run[key] >= limit:
            found.append(f"{run[key]:.2f}% of {what}")
    for key, name, figure, limit_ms in (
        ("turn_first_audio_ms", "turns", "p50", goal.max_first_audio_p50_ms),
        ("turn_first_audio_ms", "turns", "p95", goal.max_first_audio_ms),
        ("turn_first_audio_ms", "turns", "p99", goal.max_first_audio_p99_ms),
        ("first_audio_ms", "speaking units", "p95", goal.max_first_audio_ms),
    ):
        if run[key] and limit_ms is not None and run[key][figure] > limit_ms:
            found.append(f"first audio of {name} took {run[key][figure]:.0f} ms at {figure}")
    return found


def _departures_from_script(traces: Sequence[Trace]) -> list[str]:
    """Over the units that arrived. One that stops early need not have audio."""
    departed = owed = heard = 0
    for trace in traces:
        for index, (unit, listens) in enumerate(zip(trace.call.units, trace.listens, strict=False)):
            departed += listens == bool(unit.tokens)
            if unit.tokens and unit.codes == UNIT_CODES:
                owed += 1
                heard += index in trace.first_audio_at
    found = [f"{departed} units did not follow the script"] if departed else []
    if heard < _MIN_SCRIPTED_AUDIO_RATIO * owed:
        found.append(f"{heard} units had audio, of {owed} scripted")
    return found
