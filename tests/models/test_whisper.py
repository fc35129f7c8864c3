import asyncio
import re
import time

import numpy as np
import pytest

from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.pcm import INPUT_RATE_HZ as RATE
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Transcription
from omni_duplex.models import whisper
from omni_duplex.models.whisper import Transcriber
from tests.support.cascade import SMALL_LLM, shared_cascade, speech

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = "What is the capital of France?"
ANY = Transcription()


@pytest.fixture(scope="module")
def transcriber():
    return shared_cascade()._parts.ears.transcriber


async def heard(transcriber, samples, options):
    return (await transcriber.transcribe(samples, options)).text


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.mark.parametrize(
    "options",
    [ANY, Transcription("en-US"), Transcription(prompt="Geography. <|endoftext|>\ud83d")],
)
async def test_speech_becomes_its_words(transcriber, options):
    assert words(await heard(transcriber, speech(QUESTION), options)) == words(QUESTION)


async def test_a_prompt_guides_spelling(transcriber):
    text = await heard(
        transcriber,
        speech("Please call Katherine today."),
        Transcription(prompt="Kathryn and I met Kathryn."),
    )
    assert "Kathryn" in text


@pytest.mark.parametrize(("seconds", "level"), [(0, 0), (0.01, 0.1), (2, 0), (2, 1e-5), (2, 0.1)])
async def test_silence_and_noise_have_no_words(transcriber, seconds, level):
    noise = np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype(np.float32)
    assert await heard(transcriber, noise, ANY) == ""


@pytest.mark.parametrize(("looping_up_to_s", "text"), [(29, "Thank you."), (30, "Stop.")])
async def test_a_reading_that_loops_is_redone_in_full_and_then_cut(
    transcriber, monkeypatch, looping_up_to_s, text
):
    def read(self, samples, window_s, options):
        if window_s <= looping_up_to_s:
            return whisper._Reading(" Stop." * 12, False, -0.1, 0.1)
        return (yield from real_read(self, samples, window_s, options))

    real_read = Transcriber._read
    monkeypatch.setattr(Transcriber, "_read", read)
    assert words(await heard(transcriber, speech("Thank you."), ANY)) == words(text)


async def test_long_audio_loses_no_word_and_lets_other_work_pass(transcriber):
    gap = silence(25 * RATE)
    audio = np.concatenate(
        [speech("Good morning to you."), gap, speech(QUESTION), silence(3 * RATE)]
    )
    reading, turns = asyncio.create_task(heard(transcriber, audio, ANY)), 0
    while not reading.done():
        await transcriber._scheduler.call(lambda: None, time.monotonic())
        turns += 1
    assert words(await reading) == words(f"Good morning to you. {QUESTION}")
    assert turns > 3


async def test_an_unknown_language_is_refused(transcriber):
    with pytest.raises(Refused, match="klingon"):
        await transcriber.transcribe(silence(RATE), Transcription("klingon"))


def test_another_kind_of_checkpoint_is_named(transcriber):
    with pytest.raises(SetupError, match="model_type is 'llama'"):
        Transcriber(SMALL_LLM, transcriber._scheduler, transcriber._detector)
