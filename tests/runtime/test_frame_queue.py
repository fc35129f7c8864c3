"""When a frame's audio goes to the voice detector, and what comes back."""

from contextlib import closing

import numpy as np
import pytest

from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import Scanned, SpeechBegan
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Settings, TurnDetection
from omni_duplex.runtime.frame_loop import DuplexConversation, FrameOutput
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.vad import RATE_HZ, VadStream, VoiceDetector
from tests.support.turn_taking import talk

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

APPEND = RATE_HZ // 5


class Listener(DuplexConversation):
    """Its frames stay in the queue, since only its input is started."""

    frame_s = silence_lead_s = 1

    async def step(self, *_):
        return FrameOutput()

    def request_start(self): ...

    def interrupt(self): ...

    def hear_in_appends(self, samples, **hints):
        for start in range(0, len(samples), APPEND):
            self.hear(Heard(samples[start : start + APPEND], **hints))

    async def next_of(self, kind):
        while not isinstance(output := await self.next_output(), kind):
            pass
        return output


@pytest.fixture
async def listener():
    with closing(VoiceDetector()) as detector:
        listener = Listener(InputConfig(RATE_HZ, detector, 60), Settings(turn_detection=None))
        listener.input.start()
        yield listener
        await listener.close()


@pytest.mark.parametrize(("detection", "appends"), [(None, [4, 1]), (TurnDetection(), [1] * 5)])
async def test_only_turn_detection_needs_a_scan_for_each_append(
    listener, monkeypatch, detection, appends
):
    scanned, scan = [], VadStream.scan
    monkeypatch.setattr(
        VadStream, "scan", lambda stream, x, *rest: scanned.append(len(x)) or scan(stream, x, *rest)
    )
    listener.configure(Settings(turn_detection=detection))
    listener.hear_in_appends(np.concatenate([talk(0.6), silence(2 * APPEND + RATE_HZ)]))
    assert [await listener.frames.take().has_speech() for _ in range(2)] == [True, False]
    assert scanned == [APPEND * count for count in appends] * 2


@pytest.mark.parametrize(("hint", "is_speech"), [(None, True), (False, False)])
async def test_a_hint_counts_for_its_own_appends_only(listener, hint, is_speech):
    listener.hear_in_appends(np.concatenate([talk(0.3), silence(3 * APPEND // 2)]), is_speech=hint)
    listener.hear_in_appends(silence(2 * APPEND), is_speech=False if hint is None else None)
    assert await listener.frames.take().has_speech() == is_speech


async def test_a_frame_that_a_commit_cuts_short_is_scanned(listener):
    listener.hear_in_appends(talk(0.4))
    listener.flush()
    assert await listener.frames.take().has_speech()


async def test_cleared_audio_still_counts_towards_positions(listener):
    listener.hear_in_appends(silence(3 * APPEND))
    listener.clear()
    listener.hear_in_appends(silence(RATE_HZ))
    assert (await listener.next_of(Scanned)).sample == 7 * APPEND // 512 * 512


async def test_turn_detection_finds_nothing_in_audio_from_before_it(listener):
    listener.hear_in_appends(np.concatenate([talk(0.4), silence(APPEND)]))
    listener.configure(Settings(turn_detection=TurnDetection()))
    listener.hear_in_appends(np.concatenate([silence(RATE_HZ), talk(1)]))
    assert (await listener.next_of(SpeechBegan)).detected_sample > 8 * APPEND
