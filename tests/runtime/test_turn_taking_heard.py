"""Turn-taking with the real Smart Turn and Whisper, on synthetic speech in three voices.

The texts are model-written and model-labelled. The turn model comes from its makers' wheel, which
holds the same file as the hub.
"""

import asyncio
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.core import events
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.settings import ReadAloud, Sampling, TurnDetection
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.runtime.vad import RATE_HZ
from tests.support.cascade import load_piper
from tests.support.priority import urgent
from tests.support.realtime import of_type, raw_client
from tests.support.server import serve
from tests.support.turn_taking import count, open_call, pause

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]

VOICES = "en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"
SEMANTIC = TurnDetection(longest_silence_ms=2500, ignores_murmurs=True)
PAUSED = [  # at the bar
    "I would like to change my delivery address to | the one on Baker Street.",
    "Could you please tell me whether | the shop is open on Sunday?",
    "My card was charged twice, and | I want one of them back.",
    "We need a table for four people at | half past seven.",
    "The problem began when I tried to | install the update.",
    "I am calling because my | parcel has not arrived.",
    "Please send the invoice to the | office in Leeds.",
    "It works in the morning, but | it stops in the evening.",
]
QUESTION = "Could you tell me where my order is?"
MURMURS = "Yeah.", "Okay.", "Uh-huh.", "Right.", "I see.", "Oh.", "Hmm.", "Sure."
INTERRUPTIONS = "Stop.", "No, wait.", "Hold on.", "Sorry, what?", "Yeah, but that is not my order."


async def say(voice, text):
    """Its samples, and the sample at which each word ends."""
    request = SpeechRequest(ReadAloud(text), sampling=Sampling(seed=1))
    chunks = [chunk async for chunk in voice.text_to_speech.speak(request, urgent())]
    samples = resample(np.concatenate([each.samples for each in chunks]), OUTPUT_RATE_HZ, RATE_HZ)
    return samples, [word.end_ms * RATE_HZ // 1000 for each in chunks for word in each.words]


def buzz(pitch_hz):
    phase = 2 * np.pi * np.cumsum(pitch_hz) / RATE_HZ
    return sum(np.sin(n * phase) / n for n in range(1, 25))


def resonate(source, formants):
    """Each formant is a centre and a half width in Hz, and a gain."""
    hz = np.fft.rfftfreq(len(source), 1 / RATE_HZ)
    response = sum(gain / (1 + 1j * (hz - centre) / width) for centre, width, gain in formants)
    samples = np.fft.irfft(np.fft.rfft(source) * response, len(source))
    return samples / samples.std()


def synthetic_hum(rng, seconds):
    t = np.linspace(0, 1, round(seconds * RATE_HZ))
    pitch = rng.uniform(100, 220) * (1 + 0.15 * np.sin(np.pi * t * rng.uniform(1, 2.5)) - 0.1 * t)
    pitch *= 1 + 0.01 * np.interp(t, np.linspace(0, 1, 60), rng.normal(size=60))
    nasal = resonate(buzz(pitch), [(250, 50, 1), (1100, 100, 0.1), (2300, 150, 0.1)])
    return (0.1 * nasal * np.sin(np.pi * t) ** 0.5).astype(np.float32)


def synthetic_cough(rng, bursts):
    """Each burst is a puff of noise that fades into a falling voice."""
    pieces = []
    for _ in range(bursts):
        t = np.linspace(0, 1, round(rng.uniform(0.3, 0.45) * RATE_HZ))
        mouth = (
            (rng.uniform(450, 700), 80, 1),
            (rng.uniform(1200, 1600), 120, 0.6),
            (2600, 200, 0.3),
        )
        puff = resonate(rng.normal(size=len(t)), mouth) * np.exp(-5 * t)
        voice = resonate(buzz(rng.uniform(180, 300) * (1 - 0.35 * t)), mouth)
        pieces += [0.15 * (puff + 0.5 * voice * np.sin(np.pi * t) ** 2), pause(0.1)]
    return np.concatenate(pieces).astype(np.float32)


@pytest.fixture(scope="module")
def clips():
    """By text, in each voice. A bar becomes a pause of a second inside the spoken sentence."""

    async def record(voice, text):
        samples, ends = await say(voice, text.replace("| ", ""))
        if "|" not in text:
            return samples
        at = ends[text.split().index("|") - 1]
        return np.concatenate([samples[:at], pause(1), samples[at:]])

    found = {text: [] for text in (QUESTION, *PAUSED, *MURMURS, *INTERRUPTIONS)}
    for name in VOICES:
        with closing(load_piper(name)) as voice:
            for text, in_voices in found.items():
                in_voices.append(asyncio.run(record(voice, text)))
    return found


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smart-turn")
    download = ["download", "--quiet", "--no-deps", "--dest", folder, "pipecat-ai==1.15.0"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        name = next(name for name in wheel.namelist() if name.endswith("v3.2-cpu.onnx"))
        path = wheel.extract(name, folder)
    with closing(load_model(ModelOptions("openai/whisper-base", turn_model=path))) as model:
        yield model


def call_on(model, detection, speech_to_text=None):
    return open_call(model.transcription_sessions._input.detector, speech_to_text, detection)


async def count_turns(model, clip, detection):
    async with call_on(model, detection) as call:
        return count(await call.hear(pause(0.3), clip, pause(2.7)), events.SpeechStopped)


async def test_pauses_in_mid_sentence_end_half_as_many_turns_as_with_the_timer(model, clips):
    paused = [clip for text in PAUSED for clip in clips[text]]
    early = {}
    for name, detection in (
        ("timer", replace(SEMANTIC, longest_silence_ms=None)),
        ("model", SEMANTIC),
    ):
        turns = [await count_turns(model, clip, detection) for clip in paused]
        assert all(turns)
        early[name] = sum(each > 1 for each in turns)
    print(f"Of {len(paused)} pauses, these ended a turn: {early}")
    assert early["model"] <= early["timer"] / 2 > 0


async def test_murmurs_are_ignored_and_every_interruption_counts(model, clips):
    counted = []
    for index, voice in enumerate(VOICES):
        async with call_on(model, SEMANTIC, model.speech_to_text) as call:
            await call.hear(clips[QUESTION][index], pause(2.7))
            for text in (*MURMURS, *INTERRUPTIONS):
                assert call.conversation.input.answer.is_under_way
                told = await call.hear(clips[text][index], pause(2.7))
                counted += [(text, voice)] * bool(count(told, events.SpeechStarted))
    murmurs = [each for each in counted if each[0] in MURMURS]
    interruptions = set(counted) - set(murmurs)
    print(f"Of {len(MURMURS) * len(VOICES)} murmurs, these counted: {murmurs}")
    assert interruptions == {(text, voice) for text in INTERRUPTIONS for voice in VOICES}
    assert len(murmurs) <= 0.1 * len(MURMURS) * len(VOICES)


@pytest.mark.parametrize(
    ("make", "sizes"), [(synthetic_hum, (0.4, 0.7, 1, 1.5, 2)), (synthetic_cough, (1, 2, 2, 3, 3))]
)
async def test_hums_and_coughs_are_ignored(model, make, sizes):
    """Each has a call of its own: later in a call, the detector takes fewer for a voice."""
    rng = np.random.default_rng(0)
    sounds = [make(rng, size) for size in sizes * 2]
    voiced = sum([bool(await count_turns(model, sound, TurnDetection())) for sound in sounds])
    noticed = 0
    for sound in sounds:
        async with call_on(model, SEMANTIC, model.speech_to_text) as call:
            call.conversation.input._language = "en"  # as after a turn in English
            await call.answer()
            noticed += bool(await call.hear(pause(0.3), sound, pause(2.7)))
    print(f"Of {len(sounds)} by {make.__name__}, {voiced} pass for a voice and {noticed} counted")
    assert voiced >= len(sounds) / 2  # or Whisper would hardly be asked
    assert noticed <= 0.1 * len(sounds)


async def test_a_transcription_session_sends_words_before_the_turn_ends(model, clips):
    samples = np.concatenate([clips[text][0] for text in PAUSED[:2]])
    audio = encode_pcm(resample(samples, RATE_HZ, OUTPUT_RATE_HZ), "pcm16")
    kind = "conversation.item.input_audio_transcription"
    with serve(model) as served:
        async with raw_client(served, "intent=transcription") as client:
            await client.update(type="transcription", audio={"input": {"turn_detection": None}})
            for start in range(0, len(audio), 9600):
                await client.append(audio[start : start + 9600])
                await asyncio.sleep(0.2)
            await client.next(f"{kind}.delta")
            await client.send("input_audio_buffer.commit")
            text = (await client.next(f"{kind}.completed"))["transcript"]
    print(deltas := [event["delta"] for event in of_type(client.log, f"{kind}.delta")])
    assert text == "".join(deltas)
    assert all(text.lower().count(word) == 1 for word in ("delivery", "baker", "shop", "sunday"))
