"""Murmurs, unfinished turns and idle timeouts. The detector is real; the judges are scripts."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.core import events
from omni_duplex.core.model import Recognition
from omni_duplex.core.settings import TurnDetection
from omni_duplex.runtime.murmurs import is_murmur
from omni_duplex.runtime.vad import RATE_HZ, VoiceDetector
from tests.support.turn_taking import count, open_call, pause, talk

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SEMANTIC = TurnDetection(longest_silence_ms=2000, ignores_murmurs=True)


class Judges:
    """Both the recogniser and the turn model."""

    rate_hz, text, sounds_finished = RATE_HZ, "Hello.", True

    async def transcribe(self, *_):
        if isinstance(self.text, Exception):
            raise self.text
        return Recognition(self.text)

    def ask(self, samples):
        (verdict := asyncio.get_running_loop().create_future()).set_result(self.sounds_finished)
        return verdict


@asynccontextmanager
async def call_with(detection):
    with closing(VoiceDetector(judges := Judges())) as detector:
        async with open_call(detector, judges, detection) as call:
            call.judges = judges
            yield call


@pytest.mark.parametrize(
    "text", ["", "Mm-hmm.", "Uh-huh", "Yeah, yeah.", "Oh, okay.", "I see.", "[coughs]", "嗯嗯。"]
)
def test_murmurs(text):
    assert is_murmur(text)


def test_a_laugh_or_sneeze_adds_no_words():
    assert is_murmur("Hehehe. Ha ha ha ha ha ha ha. Tch. Yeah.")
    assert not is_murmur("Ha ha ha ha ha ha ha. Stop.")


@pytest.mark.parametrize(
    "text", ["Stop.", "No, wait.", "Yeah, but", "What?", "Hey!", "Okay, stop", "Nope", "5", "等等"]
)
def test_words_that_count(text):
    assert not is_murmur(text)


async def test_a_murmur_during_an_answer_goes_unnoticed_and_after_it_is_a_turn():
    async with call_with(SEMANTIC) as call:
        await call.answer()
        call.judges.text = "Yeah."
        assert await call.hear(talk(0.4), pause(0.8)) == []
        call.conversation.answer_s = 0
        call.session.create_response()
        call.session.cancel_response()
        told = await call.hear(talk(0.4), pause(0.8))
    assert count(told, events.SpeechStarted) == count(told, events.ResponseCreated) == 1


@pytest.mark.parametrize(
    ("text", "speech_s", "pause_s"),
    [("Stop.", 0.4, 0.3), ("No, wait", 1.0, 0), ("Mmm", 1.7, 0), (OSError(), 0.4, 0.3)],
)
async def test_anything_else_counts_before_it_is_over(text, speech_s, pause_s):
    async with call_with(SEMANTIC) as call:
        await call.answer()
        call.judges.text = text
        (started,) = await call.hear(talk(speech_s), pause(pause_s))
        assert started.audio_start_ms == 0
        assert count(await call.hear(pause(0.8)), events.ResponseCreated) == 1


@pytest.mark.parametrize(
    ("then", "speech_s"), [("Ha ha, stop", 0.8), ("Ha ha, yeah", 1.6), ("", 1.6), ("Ha ha", 4)]
)
async def test_a_long_laugh_is_held_but_not_what_follows_it_nor_for_ever(then, speech_s):
    voice = np.tile(talk(1), 7)
    async with call_with(SEMANTIC) as call:
        await call.answer()
        call.judges.text = "Ha ha ha."
        assert await call.hear(voice[: 3 * RATE_HZ]) == []
        call.judges.text = then
        assert count(await call.hear(voice[: round(speech_s * RATE_HZ)]), events.SpeechStarted) == 1


async def test_a_truncated_answer_is_no_longer_playing():
    async with call_with(SEMANTIC) as call:
        call.session.create_response()
        *_, done = await call.settle()
        call.session.truncate_item(done.output[0].id, 500)
        call.judges.text = "Yeah."
        assert count(await call.hear(talk(0.4)), events.SpeechStarted) == 1


async def test_server_vad_lets_any_speech_interrupt():
    async with call_with(TurnDetection()) as call:
        await call.answer()
        call.judges.text = "Yeah."
        assert count(await call.hear(talk(0.4)), events.SpeechStarted) == 1


@pytest.mark.parametrize(("detection", "turns"), [(SEMANTIC, 1), (TurnDetection(), 2)])
async def test_a_turn_that_sounds_unfinished_is_waited_for(detection, turns):
    async with call_with(replace(detection, ignores_murmurs=False)) as call:
        call.judges.sounds_finished = False
        told = await call.hear(talk(1), pause(1))
        call.judges.sounds_finished = True
        told += await call.hear(talk(1), pause(0.7))
    assert count(told, events.SpeechStopped) == turns


async def test_that_wait_has_a_bound():
    async with call_with(SEMANTIC) as call:
        call.judges.sounds_finished = False
        assert not count(await call.hear(talk(1), pause(1.5)), events.SpeechStopped)
        assert count(await call.hear(pause(0.7)), events.SpeechStopped) == 1


async def test_an_idle_timeout_counts_from_the_end_of_the_answer_and_prompts_the_model():
    async with call_with(TurnDetection(idle_timeout_ms=2000)) as call:
        call.conversation.answer_s = 1.5
        await call.answer()
        assert await call.hear(pause(3.4)) == []
        triggered, committed, _, created, *_ = await call.hear(pause(0.3))
        assert (triggered.audio_start_ms, triggered.item_id) == (1500, committed.item_id)
        assert 3500 <= triggered.audio_end_ms <= 3700
        assert isinstance(created, events.ResponseCreated)
        assert "said nothing" in call.conversation.asked[-1].text
        told = await call.hear(pause(3), talk(1), pause(0.7))
    assert not count(told, events.TimeoutTriggered) and count(told, events.SpeechStopped) == 1
