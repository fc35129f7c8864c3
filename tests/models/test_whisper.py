import asyncio
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load, save

from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Transcription
from omni_duplex.engine.hub import fetch
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.whisper import RATE_HZ as RATE
from tests.support.audio_files import music
from tests.support.cascade import SMALL_LLM, shared_cascade, speech
from tests.support.priority import urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = "What is the capital of France?"
GREETING = "Good morning to you."
ANY = Transcription()


@pytest.fixture(scope="module")
def transcriber():
    return shared_cascade().speech_to_text


async def heard(transcriber, samples, options):
    return (await transcriber.transcribe(samples, options, urgent())).text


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
async def test_a_hypothesis_that_loops_is_redone_in_full_and_then_cut(
    transcriber, monkeypatch, looping_up_to_s, text
):
    from omni_duplex.models.whisper.decoding import GreedyDecoder

    async def decode(self, samples, window_s, *arguments):
        hypothesis = await real_decode(self, samples, window_s, *arguments)
        loop = replace(hypothesis, text=" Stop." * 12, end_probability=0)
        return loop if window_s <= looping_up_to_s else hypothesis

    real_decode = GreedyDecoder.decode
    monkeypatch.setattr(GreedyDecoder, "decode", decode)
    assert words(await heard(transcriber, speech("Thank you."), ANY)) == words(text)


@pytest.mark.parametrize(
    ("phrase", "word", "count", "pause_s"),
    [
        ("Testing one two three.", "testing", 4, 0.3),
        ("Hello? Can you hear me?", "hear", 4, 0.6),
        ("Thank you.", "thank", 2, 0),
    ],
)
async def test_every_repetition_is_kept(transcriber, phrase, word, count, pause_s):
    text = await heard(transcriber, np.tile(speech(phrase, pause_s=pause_s), count), ANY)
    assert words(text).count(word) == count, text


@pytest.mark.parametrize("prompt", [None, "Thanks for calling Acme support."])
async def test_music_before_between_and_after_speech_adds_no_words(transcriber, prompt):
    audio = np.concatenate([music(32), speech(GREETING), music(50), speech(QUESTION), music(32)])
    text = await heard(transcriber, audio, Transcription(prompt=prompt))
    assert words(text) == words(f"{GREETING} {QUESTION}")


async def test_soft_speech_between_loud_speech_is_kept(transcriber):
    loud = speech(GREETING, pause_s=3)
    audio = np.concatenate([loud, 0.005 * speech(QUESTION, pause_s=3), speech("Thank you.")])
    text = await heard(transcriber, audio, ANY)
    assert words(text) == words(f"{GREETING} {QUESTION} Thank you.")


async def test_long_audio_loses_no_word_and_lets_other_work_pass(transcriber):
    gap = silence(25 * RATE)
    audio = np.concatenate(
        [speech("Good morning to you."), gap, speech(QUESTION), silence(3 * RATE)]
    )
    reading, turns = asyncio.create_task(heard(transcriber, audio, ANY)), 0
    while not reading.done():
        await transcriber._decoder._scheduler.call(lambda: None, urgent(time.monotonic()))
        turns += 1
    assert words(await reading) == words(f"Good morning to you. {QUESTION}")
    assert turns > 3


async def test_an_unknown_language_is_refused(transcriber):
    with pytest.raises(Refused, match="klingon"):
        await transcriber.transcribe(silence(RATE), Transcription("klingon"), urgent())


def test_another_kind_of_checkpoint_is_named():
    with pytest.raises(SetupError, match="is a 'llama' model"):
        load_model(ModelOptions(stt=SMALL_LLM))


def without_a_tensor(path):
    tensors = load(path.read_bytes())
    del tensors["model.decoder.layers.1.fc1.weight"]
    return save(tensors, {"format": "pt"})


def first_half(path):
    return path.read_bytes()[: path.stat().st_size // 2]


@pytest.mark.parametrize(
    ("pattern", "damage", "named"),
    [
        ("model.safetensors", without_a_tensor, "missing.*layers.1.fc1.weight"),
        ("model.safetensors", first_half, "model.safetensors is damaged"),
        ("model.safetensors", lambda p: first_half(p).ljust(p.stat().st_size, b"\0"), "all zeros"),
        ("model.safetensors", None, "model.safetensors"),
        ("config.json", lambda p: p.read_bytes().replace(b"1536", b"1024"), "shape.*fc1"),
        ("tokenizer.json", first_half, "tokenizer.json"),
        ("[tv]o[kc]*", None, "tokenizer.json"),
        ("generation_config.json", None, "generation_config.json"),
    ],
    ids=["tensor", "cut", "zeros", "weights", "shape", "cut tokenizer", "tokenizer", "generation"],
)
def test_an_incomplete_folder_is_named(tmp_path, pattern, damage, named):
    source = fetch("openai/whisper-tiny", ["*.json", "merges.txt", "model*.safetensors"])
    for path in source.iterdir():
        if not path.match(pattern):
            (tmp_path / path.name).symlink_to(path)
        elif damage:
            (tmp_path / path.name).write_bytes(damage(path))
    with pytest.raises(SetupError, match=named):
        load_model(ModelOptions(str(tmp_path)))
