import asyncio
import threading
import wave
from pathlib import Path

import numpy as np
import pytest

from omni_duplex.audio.resample import Resampler, resample
from omni_duplex.core.outputs import Scanned, SpeechBegan, SpeechEnded
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import TurnDetection
from omni_duplex.models.whisper import RATE_HZ as RATE
from omni_duplex.models.whisper.segments import find_speech
from omni_duplex.runtime import vad
from omni_duplex.runtime.vad import VadStream, VoiceDetector
from tests.support.priority import background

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


async def boundaries(stream, samples, detection=DETECTION, append_samples=None):
    step = append_samples or len(samples)
    found = []
    for start in range(0, len(samples), step):
        found += (await stream.scan(samples[start : start + step], detection)).outputs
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


async def test_streams_that_share_a_batch_are_rated_as_they_are_alone(detector, speech):
    async def rate(at, frame_count):
        framer, frames = vad._Framer(RATE), speech[: 40 * 512].reshape(40, 512)
        for piece in frames[at:][:9], frames[9 + at :][:frame_count]:
            framer.add(piece.flatten())
            probabilities = await detector.rate(framer)
        return probabilities, framer.state

    jobs = list(enumerate((3, 1, 20, 2, 1, 3)))
    together = await asyncio.gather(*(rate(*job) for job in jobs))
    for job, rated in zip(jobs, together, strict=True):
        for shared, alone in zip(rated, await rate(*job), strict=True):
            np.testing.assert_allclose(shared, alone, atol=1e-5)


async def test_nothing_is_resampled_or_framed_on_the_event_loop(detector, speech, monkeypatch):
    threads = set()

    def noted(function):
        return lambda *arguments: threads.add(threading.current_thread()) or function(*arguments)

    monkeypatch.setattr(Resampler, "process", noted(Resampler.process))
    monkeypatch.setattr(vad, "_frames_of", noted(vad._frames_of))
    assert await boundaries(VadStream(detector, 24_000), speech, append_samples=480)
    assert [each.name for each in threads] == ["voice-detector_0"]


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
    stream = VadStream(detector)
    await stream.scan(speech, DETECTION)
    stream.reset()
    assert await boundaries(stream, silence(RATE)) == []
    (began,) = await boundaries(stream, speech)
    assert began.detected_sample > 3 * RATE


async def test_speech_that_never_pauses_is_cut_into_turns(detector, speech, monkeypatch):
    monkeypatch.setattr(vad, "MAX_UTTERANCE_SAMPLES", 3 * RATE)
    found = await boundaries(VadStream(detector), np.tile(speech, 2))
    assert [type(each) for each in found] == [SpeechBegan, SpeechEnded, SpeechBegan]


async def test_a_huge_append_does_not_hold_up_another_session(detector, speech):
    huge = asyncio.create_task(VadStream(detector).scan(silence(600 * RATE), DETECTION))
    await asyncio.sleep(0)
    assert (await VadStream(detector).scan(speech, DETECTION)).has_speech
    assert not huge.done()
    huge.cancel()


async def test_a_recording_in_stripes_has_the_speech_of_a_stream(detector, speech):
    audio = np.tile(np.concatenate([0.9 * speech / speech.max(), silence(RATE + 77)]), 25)
    eager = TurnDetection(prefix_padding_ms=0, silence_duration_ms=96)
    found = await boundaries(VadStream(detector), audio, eager)
    starts = [each.start_sample for each in found[::2]]
    ends = [each.end_sample - each.pause_samples for each in found[1::2]]
    spans = await find_speech(detector, audio, eager.threshold, background())
    assert len(spans) >= 25
    np.testing.assert_allclose(spans, np.transpose([starts, ends]), atol=2 * vad.FRAME_SAMPLES)


async def test_positions_count_samples_at_the_sessions_rate(detector, speech):
    audio = np.concatenate([silence(RATE), speech, silence(RATE)])
    began, ended = await boundaries(VadStream(detector), audio)
    fast = resample(audio, RATE, 24_000)
    later = await boundaries(VadStream(detector, 24_000), fast, append_samples=1920)
    positions = [later[0].start_sample, later[1].end_sample]
    assert positions == pytest.approx([1.5 * began.start_sample, 1.5 * ended.end_sample], abs=768)
