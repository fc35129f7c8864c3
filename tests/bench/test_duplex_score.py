"""The duplex figures, from records whose times are chosen rather than measured."""

import base64

import pytest

from omni_duplex.bench.duplex.calls import Call, Unit
from omni_duplex.bench.duplex.command import search
from omni_duplex.bench.duplex.load import BASIC, Load
from omni_duplex.bench.duplex.score import GOALS, Goal, score
from omni_duplex.bench.duplex.sessions import Trace
from omni_duplex.bench.player import play
from omni_duplex.client import Event

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

UNSCRIPTED = Load(duration_s=4, scripted=False)
CALL = Call(0, 4)


def one_turn(*latencies_s, first_audio_s=0.84, call=CALL):
    """A call that speaks in every unit, each after the given latency."""
    trace = Trace(call, 100, send_lags_s=[0.001])
    trace.record(Event("response.created", {"response": {"id": "turn"}}, 101))
    for index, latency_s in enumerate(latencies_s):
        at = 101 + index + latency_s
        pcm = bytes(round(48_000 * (1 if index else first_audio_s)))
        delta = {"response_id": "turn", "delta": base64.b64encode(pcm)}
        trace.record(Event("response.output_audio.delta", delta, at))
        trace.record(Event("duplex.unit", {"unit_index": index, "is_listen": False}, at))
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
    turn = one_turn(0.1, 0.1, 0.1, 0.1).turns["turn"].chunks
    assert play(turn, 0) == pytest.approx([0.16], abs=1e-9)
    assert play(turn, 0.161) == []


def test_the_buffer_reported_is_the_least_that_avoids_every_gap():
    trace = one_turn(0.1, 0.3, 0.1, 0.5)
    run = score([trace], UNSCRIPTED, Goal(jitter_buffer_ms=300))
    assert (run["gaps"], run["gap_total_ms"]) == (2, 260)
    assert run["buffer_needed_ms"]["max"] == 560
    assert play(trace.turns["turn"].chunks, 0.559)
    assert not play(trace.turns["turn"].chunks, 0.561)


@pytest.mark.parametrize(
    ("other", "shortfall"),
    [
        (Trace(CALL, refusal="resource_exhausted: Full."), "1 refused: resource_exhausted: Full."),
        (Trace(CALL, errors=["server_error: No."]), "1 errors: server_error: No."),
        (one_turn(0.4, 0.1, 0.1, 0.1), "first audio of turns took 385 ms at p95"),
        (one_turn(0.1, 0.4, 0.4, 0.4), "first audio of speaking units took 400 ms at p95"),
    ],
)
def test_one_bad_session_fails_the_run(other, shortfall):
    run = score([one_turn(0.1, 0.1, 0.1, 0.1), other], UNSCRIPTED, Goal())
    assert shortfall in run["shortfalls"]
    assert not run["holds"]


def test_a_turn_is_timed_from_the_unit_that_began_it():
    run = score([one_turn(0.1, 0.15, 0.1, 0.1, first_audio_s=0)], UNSCRIPTED, Goal())
    assert run["turn_first_audio_ms"]["max"] == 1150
    assert run["first_audio_ms"]["max"] == 150


@pytest.mark.parametrize(("good_turns", "holds"), [(99, False), (100, True)])
def test_under_one_turn_in_a_hundred_may_have_a_gap(good_turns, holds):
    short = one_turn(0.1, 0.1, 0.2, 0.1, first_audio_s=0.32)
    traces = [short] + [one_turn(0.1, 0.1, 0.1, 0.1)] * good_turns
    run = score(traces, UNSCRIPTED, Goal())
    assert (run["gaps"], run["turns_with_gaps"], run["gap_total_ms"]) == (2, 1, 480)
    assert run["shortfalls"] == ([] if holds else ["1.00% of turns had a gap"])
    assert score(traces, UNSCRIPTED, GOALS[BASIC])["holds"]


def test_the_median_and_the_tail_can_have_goals():
    traces = [one_turn(first_s, 0.1, 0.1, 0.1) for first_s in (0.05, 0.07, 0.17)]
    goal = Goal(max_first_audio_p50_ms=69, max_first_audio_p99_ms=167)
    assert score(traces, UNSCRIPTED, goal)["shortfalls"] == [
        "first audio of turns took 70 ms at p50",
        "first audio of turns took 168 ms at p99",
    ]
    goal = Goal(max_first_audio_p50_ms=71, max_first_audio_p99_ms=169)
    assert score(traces, UNSCRIPTED, goal)["holds"]


def test_a_later_call_is_no_further_session_and_must_be_admitted():
    first, later = one_turn(0.1, call=Call(0, 1)), one_turn(0.2, 0.2, call=Call(2, 2))
    run = score([first, later], UNSCRIPTED, Goal())
    assert (run["sessions"], run["admitted"], run["units"], run["holds"]) == (1, 1, 3, True)
    assert [each and each["max"] for each in run["first_audio_ms_by_second"]] == [
        100,
        None,
        200,
        200,
    ]
    run = score([first, Trace(later.call, refusal="Full.")], UNSCRIPTED, Goal())
    assert (run["admitted"], run["shortfalls"]) == (1, ["1 refused: Full."])


def test_a_server_cannot_hold_by_skipping_the_scripted_speech():
    trace = one_turn(0.1, 0.1, 0.1, 0.1, call=Call(0, 4, units=[Unit(2, codes=4), *[Unit(2)] * 3]))
    trace.first_audio_at.clear()
    assert score([trace], Load(), Goal())["shortfalls"] == ["0 units had audio, of 3 scripted"]


def test_a_server_cannot_hold_with_turns_of_its_own():
    trace = one_turn(0.1, 0.1, 0.1, 0.1, call=Call(0, 4, units=[Unit(), Unit(), Unit(2), Unit(2)]))
    assert score([trace], Load(), Goal())["shortfalls"] == ["2 units did not follow the script"]


def test_a_lagging_client_is_named():
    trace = one_turn(0.1, 0.1, 0.1, 0.1)
    assert score([trace], UNSCRIPTED, Goal())["client_kept_up"]
    trace.send_lags_s = [0.05]
    assert not score([trace], UNSCRIPTED, Goal())["client_kept_up"]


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
