"""The duplex figures, from records whose times are chosen rather than measured."""

import pytest

from omni_duplex.bench.duplex.command import search
from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.duplex.score import Goal, play, score
from omni_duplex.bench.duplex.sessions import Delta, Trace

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

UNSCRIPTED = Load(duration_s=4, scripted=False)


def one_turn(*latencies_s, started_at=100):
    """A session that speaks in every unit, each after the given latency."""
    trace = Trace(started_at, send_lags_s=[0.001])
    for index, latency_s in enumerate(latencies_s):
        arrived_at = started_at + index + 1 + latency_s
        trace.deltas.append(Delta(index, "turn", arrived_at, 1 if index else 0.84))
        trace.unit_ends.append(arrived_at)
    return trace


def test_first_audio_counts_from_the_units_last_sample():
    run = score([one_turn(0.25, 0.1, 0.1, 0.1)], UNSCRIPTED, Goal())
    assert (run["turn_first_audio_ms"]["p50"], run["turn_first_audio_ms"]["count"]) == (250, 1)
    assert (run["first_audio_ms"]["p50"], run["first_audio_ms"]["count"]) == (100, 4)
    assert run["holds"]


def test_slow_and_missing_units_are_both_late():
    run = score([one_turn(0.1, 0.99, 1.01), one_turn(0.1, 0.1, 0.1, 0.1)], UNSCRIPTED, Goal())
    assert (run["units"], run["missing_units"], run["late_units"]) == (8, 1, 2)
    assert run["late_percent"] == 25
    assert "25.00% of units were late" in run["shortfalls"]


def test_an_unpadded_turn_needs_160_ms_of_buffer_even_without_jitter():
    turn = one_turn(0.1, 0.1, 0.1, 0.1).deltas
    assert play(turn, 0) == pytest.approx([0.16], abs=1e-9)
    assert play(turn, 0.161) == []


def test_the_buffer_reported_is_the_least_that_avoids_every_gap():
    trace = one_turn(0.1, 0.3, 0.1, 0.5)
    run = score([trace], UNSCRIPTED, Goal(jitter_buffer_ms=300))
    assert (run["gaps"], run["gap_total_ms"]) == (2, 260)
    assert run["buffer_needed_ms"]["max"] == 560
    assert play(trace.deltas, 0.559)
    assert not play(trace.deltas, 0.561)


@pytest.mark.parametrize(
    ("other", "shortfall"),
    [
        (Trace(refusal="resource_exhausted: Full."), "1 refused: resource_exhausted: Full."),
        (Trace(errors=["server_error: No."]), "1 errors: server_error: No."),
        (one_turn(0.4, 0.1, 0.1, 0.1), "first audio of turns took 385 ms at p95"),
        (one_turn(0.1, 0.4, 0.4, 0.4), "first audio of speaking units took 400 ms at p95"),
    ],
)
def test_one_bad_session_fails_the_run(other, shortfall):
    run = score([one_turn(0.1, 0.1, 0.1, 0.1), other], UNSCRIPTED, Goal())
    assert shortfall in run["shortfalls"]
    assert not run["holds"]


def test_a_server_cannot_hold_by_skipping_the_scripted_speech():
    trace = one_turn(0.1, 0.1, 0.1, 0.1)
    trace.deltas.clear()
    run = score([trace], Load(duration_s=4, speaking_share=1), Goal())
    assert run["shortfalls"] == ["0 units had audio, of 4 scripted"]


def test_a_lagging_client_is_named():
    trace = one_turn(0.1, 0.1, 0.1, 0.1)
    assert score([trace], UNSCRIPTED, Goal())["client_kept_up"]
    trace.send_lags_s = [0.05]
    assert not score([trace], UNSCRIPTED, Goal())["client_kept_up"]


@pytest.mark.parametrize(("share", "cycle"), [(0.5, (5, 5)), (1, (0, 5)), (0, (1, 0))])
def test_turns_spread_evenly_over_the_cycle(share, cycle):
    scripts = [Load(speaking_share=share).script(index) for index in range(20)]
    assert {(each["listen_units"], each["speak_units"]) for each in scripts} == {cycle}
    offsets = [each["offset_units"] for each in scripts]
    assert {offsets.count(place) for place in range(sum(cycle))} == {20 // sum(cycle)}


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(("fast", "room"), [(0, 99), (3, 99), (70, 999), (999, 101), (9, 0)])
def test_the_search_ends_within_a_step_of_the_limit(fast, room, step):
    runs = []

    def attempt(count):
        holds = count <= min(fast, room)
        runs.append({"sessions": count, "admitted": min(count, room), "holds": holds})

    attempt(8)
    for count in search(runs, step):
        assert count not in [run["sessions"] for run in runs]
        attempt(count)
    best = max((run["sessions"] for run in runs if run["holds"]), default=0)
    assert 0 <= min(fast, room) - best < step
    assert len(runs) <= 12
