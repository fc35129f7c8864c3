"""What the duplex loads ask of a server, from their plans alone."""

from dataclasses import asdict, replace
from itertools import groupby, pairwise
from statistics import fmean

import pytest

from omni_duplex.bench.duplex.calls import plan_calls
from omni_duplex.bench.duplex.command import load_and_goal
from omni_duplex.bench.duplex.inputs import Inputs
from omni_duplex.bench.duplex.load import Load
from omni_duplex.models.minicpmo.options import Script
from tests.bench.commands import bench, parse

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


def load_of(*words):
    return load_and_goal(parse("duplex", *words))[0]


def calls_of(load, sessions):
    return [call for index in range(sessions) for call in plan_calls(load, index)]


def whole_turns(calls):
    """Without each call's first and last run of units, which may be cut short."""
    for call in calls:
        runs = [list(units) for _, units in groupby(call.units, lambda unit: bool(unit.tokens))]
        yield from (units for units in runs[1:-1] if units[0].tokens)


@pytest.fixture(scope="module")
def standard():
    return calls_of(load_of(), 128)


def test_the_standard_loads_turns(standard):
    units, turns = [unit for call in standard for unit in call.units], list(whole_turns(standard))
    spoken = [unit for unit in units if unit.tokens]
    assert len(spoken) / len(units) == pytest.approx(0.5, abs=0.02)
    assert {len(turn) for turn in turns} == set(range(2, 11))
    assert {unit.tokens for unit in spoken} == set(range(2, 8))
    assert fmean(unit.misses_guess for unit in spoken) == pytest.approx(0.05, abs=0.01)
    assert fmean(turn[0].codes < 25 for turn in turns) == pytest.approx(0.2, abs=0.04)
    assert {turn[0].codes for turn in turns} == set(range(1, 26))
    assert {unit.codes for turn in turns for unit in turn[1:]} == {25}
    assert all([unit.ends_turn for unit in turn].index(True) == len(turn) - 1 for turn in turns)


def test_calls_are_of_all_ages_and_are_replaced_throughout(standard):
    ages_s = [call.script["history_units"] for call in standard if not call.start_s]
    assert {age_s // 60 for age_s in ages_s} == set(range(10))
    assert {call.start_s // 20 for call in standard if call.start_s} == set(range(6))
    for index in range(128):
        for call, following in pairwise(plan_calls(Load(call_duration_s=30), index)):
            assert call.script["history_units"] + call.duration_s == (20 if index == 7 else 30)
            assert following.start_s == call.start_s + call.duration_s + 1


def test_eight_voices_are_in_use_and_new_ones_keep_coming(standard):
    for second in range(120):
        live = [
            each for each in standard if each.start_s <= second <= each.start_s + each.duration_s
        ]
        assert len({call.voice for call in live}) == 8
    assert all(6 <= call.voice.duration_s <= 10 for call in standard)
    new = [call for call in standard if call.voice.is_new]
    assert len(new) >= 6

    inputs = Inputs(Load())
    assert inputs.session(standard[0]) == inputs.session(standard[0])
    assert inputs.session(new[0])["ref_audio"] != inputs.session(new[0])["ref_audio"]


def test_a_seed_fixes_the_load_and_a_longer_run_extends_it():
    (short,), (longer, *_) = plan_calls(Load(duration_s=30), 3), plan_calls(Load(), 3)
    assert short.units == longer.units[:30]
    assert plan_calls(Load(), 3) == plan_calls(Load(), 3) != plan_calls(Load(seed=1), 3)


@pytest.mark.parametrize("name", ["steady", "basic"])
def test_the_server_reads_a_script_as_the_plan_means_it(name):
    for call in calls_of(load_of("--load", name, "--duration", 40), 12):
        script = Script.model_validate(call.script)
        read = [script.unit(index).model_dump() for index in range(call.duration_s)]
        assert read == list(map(asdict, call.units))


@pytest.mark.parametrize("name", ["steady", "basic"])
def test_released_options_keep_their_meaning(name):
    words = (
        "--turn-units",
        3,
        "--tokens-per-unit",
        9,
        "--speaking-share",
        0.25,
        "--voice",
        "a.wav",
    )
    load = load_of("--load", name, *words)
    calls = calls_of(load, 12)
    units = [unit for call in calls for unit in call.units]
    assert {len(turn) for turn in whole_turns(calls)} == {3}
    assert {unit.tokens for unit in units} == {0, 9}
    assert fmean(bool(unit.tokens) for unit in units) == pytest.approx(0.25, abs=0.01)
    assert len({call.voice for call in calls}) == 1

    assert (
        len({each.voice.pitch_step for each in calls_of(replace(load, distinct_voices=True), 12)})
        == 12
    )
    assert {call.script for call in calls_of(replace(load, scripted=False), 12)} == {None}
    for share in 0, 1:
        calls = calls_of(replace(load, speaking_share=share), 2)
        assert {bool(unit.tokens) for call in calls for unit in call.units} == {share}


@pytest.mark.parametrize(("share", "cycle"), [(0.5, (5, 5)), (1, (0, 5)), (0, (1, 0))])
def test_the_basic_loads_turns_spread_evenly_over_the_cycle(share, cycle):
    calls = calls_of(load_of("--load", "basic", "--speaking-share", share), 20)
    assert {(call.start_s, call.duration_s, call.voice.duration_s) for call in calls} == {
        (0, 120, 6)
    }
    scripts = [call.script for call in calls]
    assert {(each["listen_units"], each["speak_units"]) for each in scripts} == {cycle}
    offsets = [each["offset_units"] for each in scripts]
    assert {offsets.count(place) for place in range(sum(cycle))} == {20 // sum(cycle)}


def test_a_run_can_last_a_number_of_turns():
    units = [unit for call in plan_calls(load_of("--turns", 20), 0) for unit in call.units]
    assert (sum(unit.ends_turn for unit in units), units[-1].ends_turn) == (20, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--load", "basic", "--seed", 0), "--seed does not apply"),
        (("--early-stop-share", 2), "--early-stop-share must be from 0 to 1"),
        (("--call-duration", 3601), "at most 3600"),
        (("--turns", 3, "--no-script"), "scripts 0 turns"),
    ],
)
def test_a_load_that_cannot_be_is_explained(words, message, capsys):
    assert bench("duplex", *words) == 2
    assert message in capsys.readouterr().err
