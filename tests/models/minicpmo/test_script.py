"""A script changes which tokens are committed, and none of the work."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from omni_duplex.core.outputs import Audio
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.minicpmo.stages.audio_encoder import EncodeRequest
from omni_duplex.models.minicpmo.stages.code2wav import Chunk
from omni_duplex.models.minicpmo.stages.talker import TalkerRequest
from omni_duplex.runtime.frame_queue import Frame
from tests.support import minicpmo as traces
from tests.support.priority import urgent
from tests.support.units import duplex, opened, unit

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]

UNITS = [
    {},
    {"tokens": 2, "codes": 12},
    {"tokens": 7, "misses_guess": True},
    {"tokens": 3, "ends_turn": True},
    {},
    {"tokens": 4, "codes": 4},
    {"tokens": 2, "ends_turn": True},
]


@pytest.fixture
def stages():
    return traces.tiny_model().conversations.stages


def work_of(item):
    """All that a work item's cost depends on."""
    match item:
        case EncodeRequest():
            return "audio", item.cached
        case ExtendRequest():
            steps = [replace(step, key=0) for step in item.steps]
            return "thinker", item.cached_len, traces.plain_ids(item.tokens), steps
        case TalkerRequest():
            return "talker", item.cached_len, len(item.inputs), item.unfiltered_draws
        case Chunk():
            return "code2wav", len(item.codes), len(item.history.dit), item.is_first, item.is_last
    return ("call",)


async def run(stages, settings, count):
    """The dialogue; and for each unit its work items, its tokens and its samples of audio."""
    slot, units = stages.take_slot(), []
    dialogue = Dialogue(stages, slot, settings)
    try:
        await dialogue.prepare(settings, urgent())
        for _ in range(count):
            log, frame = traces.watch(), Frame(traces.speech()[:16_000], is_speech=True)
            outcome = await dialogue.run_unit(frame, settings, None, urgent())
            rest = await dialogue.finish_turn(urgent()) if outcome.ends_turn else ()
            await dialogue.slide_window(urgent())
            work = [work_of(item) for item, _ in log]
            units.append((work, outcome.tokens, len(outcome.samples) + len(rest)))
    finally:
        dialogue.end_speech()
        stages.release_slot(slot)
    return dialogue, units


def make_the_model_choose(monkeypatch, stages, context, code_counts):
    """The Thinker's sampler proposes the next token of `context`; the Talker's ends on time."""
    think, talk, counts = stages.thinker.run, stages.speech.talker.run, iter(code_counts)

    def thinking(items):
        (item,), (result,) = items, think(items)
        after = item.cached_len + len(item.tokens) + 1
        return [result._replace(proposals=context[after - len(item.steps) : after])]

    def talking(items):
        (item,), count = items, next(counts)
        assert count == 25 or not item.blocked_draws
        (codes,) = talk([replace(item, blocked_draws=26)])
        return [[*codes[:count], stages.speech.talker.talker.end_code]]

    monkeypatch.setattr(stages.thinker, "run", thinking)
    monkeypatch.setattr(stages.speech.talker, "run", talking)


async def test_scripted_and_unscripted_units_do_the_same_work(stages, monkeypatch):
    settings = duplex(speaks=True, silence_gate=False, script=Script(units=UNITS))
    dialogue, scripted = await run(stages, settings, len(UNITS))

    code_counts = [each.get("codes", 25) for each in UNITS if each]
    make_the_model_choose(monkeypatch, stages, dialogue.context.tokens, code_counts)
    _, unscripted = await run(stages, duplex(speaks=True, silence_gate=False), len(UNITS))
    assert scripted == unscripted

    works, tokens, samples = zip(*scripted, strict=True)
    assert tokens == (0, 2, 7, 3 + 1, 0, 4, 2 + 1)  # the end of a turn is one
    passes = [[each[0] for each in work].count("thinker") for work in works]
    assert passes == [1, 3, 8 + 1, 5, 1, 5, 4]  # a missed guess costs one more
    assert (samples[1], samples[5]) == (12 * 960 - 3840, 0)  # the vocoder holds 160 ms back


async def test_history_leaves_a_session_as_if_its_units_had_run(stages, monkeypatch):
    monkeypatch.setattr(stages, "max_context", 512)
    units = [{}] * 5 + [{"tokens": 3}, {"tokens": 2, "ends_turn": True}]
    lived, expected = await run(stages, duplex(script=Script(units=units)), 42 + 1)
    begun, (first,) = await run(stages, duplex(script=Script(units=units, history_units=42)), 1)

    def shape(tokens):
        special = stages.tokens.special
        return [each if each in special else each < 0 for each in traces.plain_ids(tokens)]

    assert any(("call",) in work for work, *_ in expected), "the window never slid"
    assert shape(begun.context.tokens) == shape(lived.context.tokens)
    assert shape(begun.history) == shape(lived.history)
    (audio, (_, cached_len, fed, _)), _, _ = first
    assert audio == expected[-1][0][0] == ("audio", (42 - 29) * 50)
    assert (cached_len, len(fed)) == (len(begun.context.tokens) - 13, 12)  # only its own are new


@pytest.mark.parametrize(
    "script",
    [{"units": [{}] * 3601}, {"history_units": 3601}, {"units": [{"tokens": 1, "codes": 26}]}],
)
def test_a_script_is_bounded(script):
    with pytest.raises(ValidationError):
        Script.model_validate(script)


async def test_no_unit_waits_for_a_slide(stages, monkeypatch):
    monkeypatch.setattr(stages, "max_context", 512)
    _, units = await run(stages, duplex(script=Script(units=[{}], history_units=30)), 20)
    kinds = [[each[0] for each in work] for work, *_ in units]
    assert {tuple(each) for each in kinds} == {
        ("audio", "thinker"),
        ("audio", "thinker", "thinker", "call"),  # the closing tokens, and the move
    }


@pytest.mark.parametrize("codes", [25, 21, 12, 6])
async def test_a_turn_that_begins_late_in_a_unit_has_no_gap_inside_it(stages, codes):
    script = Script(units=[{"tokens": 2, "codes": codes}, {"tokens": 2}, {"tokens": 2}])
    async with opened(traces.tiny_model(), duplex(speaks=True, script=script)) as conversation:
        told = [each for _ in range(3) for each in await unit(conversation)]
    first, *rest = (each.samples for each in told if isinstance(each, Audio))
    assert [len(each) / OUTPUT_RATE_HZ for each in (first, *rest)] == [0.84, 1, 1]
    lead_in = (25 - codes) * 960
    assert not first[:lead_in].any() and first[lead_in:][:960].any()
