"""What saves time between batches changes no result: passes fed ahead, prefixes and held turns."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.outputs import Audio
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.models.minicpmo.memory.tts_context import TtsContext
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.session import turn_pacer
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.minicpmo.session.tts import read_aloud
from omni_duplex.models.minicpmo.session.turn_pacer import TurnPacer
from omni_duplex.runtime.frame_queue import Frame
from tests.support import minicpmo as traces
from tests.support.priority import urgent
from tests.support.units import duplex, opened, unit

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]

UNITS = [{}, {"tokens": 3}, {"tokens": 2, "misses_guess": True}, {"tokens": 1, "ends_turn": True}]


@pytest.fixture
def stages():
    return traces.tiny_model().conversations.stages


async def speak(stages):
    """The audio of `UNITS`, and for each of their Thinker requests whether it had been fed."""
    settings = duplex(speaks=True, script=Script(units=UNITS))
    settings = replace(settings, sampling=Sampling(temperature=0, seed=1))
    dialogue = Dialogue(stages, slot := stages.take_slot(), settings)
    try:
        await dialogue.prepare(settings, urgent())
        log, frame = traces.watch(), Frame(traces.speech()[:16_000], is_speech=True)
        outcomes = [await dialogue.run_unit(frame, settings, None, urgent()) for _ in UNITS]
    finally:
        dialogue.end_speech()
        stages.release_slot(slot)
    was_fed = [item.hidden is not None for item, _ in traces.of_kind(log, ExtendRequest)]
    return np.concatenate([each.samples for each in outcomes]), was_fed


async def test_every_pass_of_a_unit_but_the_first_is_fed_ahead_and_none_is_wasted(
    stages, monkeypatch
):
    passes, decode = [], stages.thinker._decode
    monkeypatch.setattr(stages.thinker, "_decode", lambda *a: passes.append(a) or decode(*a))
    _, was_fed = await speak(stages)
    assert was_fed == [False, *[False, True, True, True] * 2, False, True, True]
    assert len(passes) == 1 + len(was_fed)  # and the prompt's


@pytest.mark.parametrize("foreseen", [[], [7]], ids=["nothing", "the wrong token"])
async def test_a_turn_sounds_the_same_whatever_is_foreseen(stages, monkeypatch, foreseen):
    expected, _ = await speak(stages)

    def foresee(dialogue, said, scripted, proposals):
        return [stages.tokens.speak] * (len(proposals) - 1) + foreseen if foreseen else []

    monkeypatch.setattr(Dialogue, "_foresee", foresee)
    samples, was_fed = await speak(stages)
    assert not any(was_fed)
    assert len(samples) and np.array_equal(samples, expected)


async def test_a_second_text_in_a_voice_feeds_less_and_sounds_the_same(stages):
    async def read(voice):
        request = SpeechRequest(ReadAloud("Good morning."), voice, Sampling(seed=3))
        log = traces.watch()
        chunks = [each.samples async for each in read_aloud(stages, request, urgent())]
        return traces.of_kind(log, ExtendRequest)[0][0].cached_len, np.concatenate(chunks)

    cloned = Voice(reference=stages.voices.default)
    await read(Voice())
    (cold, expected), (warm, samples) = await read(cloned), await read(cloned)
    assert cold == 0 < warm
    traces.close_to(samples, torch.from_numpy(expected), traces.WAVEFORM)
    assert (await read(Voice()))[0] == 0


async def test_a_prefix_is_shared_only_once_it_is_whole_and_never_replaced_in_use():
    context = TtsContext(np.arange(1, 65, dtype=np.int32), 32)
    with pytest.raises(ZeroDivisionError):
        async with context.hold(100, "a", 70):
            raise ZeroDivisionError
    async with context.hold(100, "a", 70) as (first, cached_len):
        assert cached_len == 0
        async with context.hold(100, "a", 70) as (beside, cached_len):
            assert cached_len == 0 and not set(first) & set(beside)
    async with context.hold(100, "a", 70) as (again, cached_len):
        assert cached_len == 64 and list(again[:2]) == list(first[:2])
        async with context.hold(100, "b", 70) as (other, cached_len):
            assert cached_len == 0 and not set(again) & set(other)


@pytest.mark.parametrize(
    ("later_s", "first_s", "hold_s"),
    [
        ([], 0.05, 0),
        ([0.1, 0.1], 0.05, 0),
        ([0.1] * 20 + [0.9], 0.05, 0),  # an accident
        ([0.1, 0.2, 0.2], 0.1, 0.04),
        ([0.2, 0.2], 0.15, 0),
        ([0.9, 0.9], 0.1, 0.15),
    ],
)
def test_only_a_first_unit_far_quicker_than_later_ones_is_held(
    monkeypatch, later_s, first_s, hold_s
):
    pacer = TurnPacer()
    for each in later_s:
        pacer.note_later_unit(each)
    assert pacer.hold_s(first_s) == pytest.approx(hold_s)
    monkeypatch.setattr(turn_pacer, "_MEMORY_S", -1)
    assert pacer.hold_s(first_s) == 0


async def test_a_held_turn_keeps_its_audio_until_the_hold_ends(stages, monkeypatch):
    held, sleep = [], asyncio.sleep
    monkeypatch.setattr(stages, "pacer", TurnPacer())
    monkeypatch.setattr(stages.pacer, "hold_s", lambda _: 123.0)
    monkeypatch.setattr(asyncio, "sleep", lambda s: sleep(held.append(s) or 0 if s == 123 else s))
    async with opened(traces.tiny_model(), duplex(speaks=True, script=Script(units=UNITS))) as talk:
        holds = [(any(isinstance(o, Audio) for o in await unit(talk)), len(held)) for _ in UNITS]
    assert holds == [(False, 0), (True, 1), (True, 1), (True, 1)]
    assert len(stages.pacer._units) == 2
