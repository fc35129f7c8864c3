import asyncio
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from omni_duplex.core.outputs import Scanned, SpeechBegan, SpeechEnded
from omni_duplex.core.pcm import INPUT_RATE_HZ as RATE
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import TurnDetection
from omni_duplex.engine.priority import SessionPriority
from omni_duplex.runtime import vad as listening
from omni_duplex.runtime.vad import VadStream, VoiceDetector

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

DETECTION = TurnDetection()


@pytest.fixture(scope="module")
def detector():
    detector = VoiceDetector()
    yield detector
    detector.close()


@pytest.fixture(scope="module")
def speech():
    """Two seconds of unbroken speech."""
    path = Path(__file__).parents[1] / "fixtures/minicpmo-traces/inputs/speech.wav"
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(10 * RATE), "<i2") / np.float32(32768)
    start = int(np.argmax(np.abs(samples) > 0.05))
    return samples[start : start + 2 * RATE]


async def boundaries(listener, samples, detection=DETECTION, append_samples=None):
    step = append_samples or len(samples)
    found = []
    for start in range(0, len(samples), step):
        found += (await listener.scan(samples[start : start + step], detection)).outputs
    return [each for each in found if not isinstance(each, Scanned)]


async def test_an_utterance_is_padded_and_ends_after_the_silence(detector, speech):
    audio = np.concatenate([silence(RATE), speech, silence(RATE)])
    began, ended = await boundaries(VadStream(detector), audio)
    assert began.start_sample / RATE == pytest.approx(0.7, abs=0.1)
    assert began.detected_sample / RATE == pytest.approx(1.15, abs=0.1)
    assert ended.end_sample / RATE == pytest.approx(3.55, abs=0.15)


async def test_boundaries_depend_on_neither_append_size_nor_other_sessions(detector, speech):
    turn = np.concatenate([speech, silence(RATE)])
    audios = [np.concatenate([silence(lead), turn, turn]) for lead in (0, 999, 4000, 7001, 9000)]
    alone = [await boundaries(VadStream(detector), audio) for audio in audios]
    together = await asyncio.gather(
        *(
            boundaries(VadStream(detector), audio, append_samples=size)
            for audio, size in zip(audios, (320, 512, 512, 101, 3200), strict=True)
        )
    )
    assert together == alone
    assert [len(each) for each in alone] == [4] * 5


@pytest.mark.parametrize("kind", ["silence", "hiss", "roar", "clicks", "hum", "beeps"])
async def test_noise_is_not_speech(detector, kind):
    time_s = np.arange(5 * RATE) / RATE
    noise = np.random.default_rng(0).normal(size=len(time_s))
    audio = {
        "silence": 0 * noise,
        "hiss": 0.005 * noise,
        "roar": 0.3 * noise,
        "clicks": 0.8 * noise * (time_s % 0.3 < 0.01),
        "hum": 0.3 * np.sin(2 * np.pi * 60 * time_s),
        "beeps": 0.5 * np.sin(2 * np.pi * 880 * time_s) * (time_s % 0.5 < 0.2),
    }[kind]
    scan = await VadStream(detector).scan(audio.astype(np.float32), DETECTION)
    assert not scan.has_speech
    assert {type(each) for each in scan.outputs} == {Scanned}


async def test_a_short_pause_stays_inside_the_turn(detector, speech):
    audio = np.concatenate([speech, silence(RATE * 3 // 4), speech, silence(2 * RATE)])
    patient = TurnDetection(silence_duration_ms=1000)
    assert len(await boundaries(VadStream(detector), audio, patient)) == 2
    assert len(await boundaries(VadStream(detector), audio)) == 4


async def test_speech_is_still_found_after_minutes_of_silence(detector, speech):
    audio = np.concatenate([silence(180 * RATE), speech, silence(RATE)])
    began, _ = await boundaries(VadStream(detector), audio)
    assert began.detected_sample / RATE == pytest.approx(180.15, abs=0.15)


async def test_without_detection_it_only_says_whether_there_was_speech(detector, speech):
    scan = await VadStream(detector).scan(speech, None)
    assert scan.has_speech
    assert {type(each) for each in scan.outputs} == {Scanned}


async def test_reset_forgets_the_utterance_and_keeps_the_count(detector, speech):
    listener = VadStream(detector)
    await listener.scan(speech, DETECTION)
    listener.reset()
    assert await boundaries(listener, silence(RATE)) == []
    (began,) = await boundaries(listener, speech)
    assert began.detected_sample > 3 * RATE


async def test_speech_that_never_pauses_is_cut_into_turns(detector, speech, monkeypatch):
    monkeypatch.setattr(listening, "MAX_UTTERANCE_SAMPLES", 3 * RATE)
    found = await boundaries(VadStream(detector), np.tile(speech, 2))
    assert [type(each) for each in found] == [SpeechBegan, SpeechEnded, SpeechBegan]


async def test_a_huge_append_does_not_hold_up_another_session(detector, speech):
    huge = asyncio.create_task(VadStream(detector).scan(silence(600 * RATE), DETECTION))
    await asyncio.sleep(0)
    assert (await VadStream(detector).scan(speech, DETECTION)).has_speech
    assert not huge.done()
    huge.cancel()


async def test_only_a_backlog_is_read_slowly_and_only_while_sessions_are_busy(
    detector, monkeypatch
):
    pauses_s, block = [], silence(listening.MAX_JOB_FRAMES * listening.FRAME_SAMPLES)

    async def sleep(seconds):
        pauses_s.append(seconds)

    monkeypatch.setattr(listening, "time", SimpleNamespace(monotonic=lambda: 0))
    # For this module alone: other tests' servers sleep on their own threads.
    monkeypatch.setattr(listening, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    listener = VadStream(detector)
    with SessionPriority().job():
        await listener.scan(np.tile(block, 30), DETECTION)
        assert not pauses_s
        await listener.scan(np.tile(block, 10), DETECTION)
    await listener.scan(np.tile(block, 10), DETECTION)
    assert pauses_s == [len(block) / RATE / 8] * 10
