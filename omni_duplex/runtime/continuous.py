"""A conversation with a model that answers every frame with a frame, silence included.

Such a model has no turns: it cannot be typed to, made to answer, or stopped. Its client gets all
the frames in one response, or responses that are cut from its speech. Cancelling withholds the rest
of the sentence, which the model still believes that it said.
"""

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from omni_duplex.core import outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import ResponseRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Settings
from omni_duplex.runtime.frame_loop import DuplexConversation, FrameOutput
from omni_duplex.runtime.frame_queue import Frame
from omni_duplex.runtime.input_pipeline import InputConfig

# Speech has ended after a pause without words whose end is quiet, or after a long one of any sound.
_PAUSE_S, _QUIET_S, _NOISY_PAUSE_S = 0.8, 0.3, 2.0
_QUIET_RMS = 0.01
_MAX_STALL_S = 2.0
_SENTENCE_ENDS = (".", "?", "!")
# Where the server plays the audio, pauses are left out beyond one lead, and the model waits beyond
# the other. So whatever lag is left shows in the input, where it is bounded.
_CATCH_UP_LEAD_S, _MAX_LEAD_S = 0.25, 1.0


class Said(NamedTuple):
    samples: Samples
    text: str
    has_word: bool  # or a part of one, or announces one


class ContinuousConversation(DuplexConversation, ABC):
    finishes_on_silence = False  # the client's audio is its only clock
    silence_lead_s = 0

    def __init__(self, config: InputConfig, settings: Settings) -> None:
        _check_opening(settings)
        super().__init__(config, settings)
        self.has_responded = False
        self._exchanged_frames = self._wordless_frames = self._quiet_frames = 0
        self._is_speaking = self._is_withheld = False
        self._playback = PlaybackClock()

    # What a model supplies

    @property
    @abstractmethod
    def max_lag_s(self) -> float:
        """By how much it may fall behind input that keeps coming."""

    @abstractmethod
    async def exchange(self, samples: Samples, ticket: Ticket) -> Said:
        """Hear a frame and say one."""

    # The frame loop's hooks

    async def step(
        self, frame: Frame, settings: Settings, token_budget: int | None, ticket: Ticket
    ) -> FrameOutput:
        said = await self.exchange(frame.samples, ticket)
        self._exchanged_frames += 1
        duplex, was_speaking = self.settings.duplex, self._is_speaking
        self._follow_speech(said)
        must_listen = frame.force_listen or self._exchanged_frames <= duplex.force_listen_count
        is_withheld = must_listen or (self._is_withheld and was_speaking)
        self._is_withheld = is_withheld and not said.text.endswith(_SENTENCE_ENDS)
        if is_withheld:
            said = Said(silence(len(said.samples)), "", False)
        is_in_speech = (was_speaking or self._is_speaking) and not is_withheld
        if not (duplex.is_continuous or (is_in_speech and (self.is_responding or said.has_word))):
            return FrameOutput()

        self.has_responded = True
        output = FrameOutput(is_listen=False, text=said.text, tokens=int(bool(said.text)))
        output.ends_turn = not (duplex.is_continuous or self._is_speaking)
        if token_budget is not None and token_budget <= output.tokens:
            output.ends_turn = output.is_cut_short = self._is_withheld = True
        is_behind = self._is_paced and self._playback.left_s > _CATCH_UP_LEAD_S
        if settings.speaks and (is_in_speech or not is_behind):
            output.samples = said.samples
            self._playback.add(len(said.samples) / OUTPUT_RATE_HZ)
        return output

    async def after_frame(self, ticket: Ticket) -> None:
        if self._is_paced and (wait_s := self._playback.left_s - _MAX_LEAD_S) > 0:
            await asyncio.sleep(wait_s)

    def between_steps(self) -> None:
        if skipped := self.frames.skip_stale(self.max_lag_s):
            self.frame_index += skipped
            message = (
                f"The model fell over {self.max_lag_s:g} s behind the input, and has skipped "
                f"{skipped * self.frame_s:.2f} s of it. Send audio at its own pace, or raise "
                "max_lag_s."
            )
            self.outputs.put_nowait(outputs.InputRejected("input_audio_skipped", message, "audio"))

    @property
    def max_stall_s(self) -> float | None:
        return None if self.settings.duplex.is_continuous else _MAX_STALL_S

    def request_start(self) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        self._is_withheld = True

    # Core's Conversation

    def configure(self, settings: Settings) -> None:
        _check_opening(settings)
        super().configure(settings)

    def respond(self, request: ResponseRequest) -> None:
        message = "This model cannot be made to answer: it speaks when it chooses to. Send audio."
        raise Refused("unsupported_feature", message)

    @property
    def _is_paced(self) -> bool:
        return self.settings.max_lead_s is not None

    def _follow_speech(self, said: Said) -> None:
        is_quiet = said.samples @ said.samples < _QUIET_RMS**2 * len(said.samples)
        self._quiet_frames = self._quiet_frames + 1 if is_quiet else 0
        self._wordless_frames = 0 if said.has_word else self._wordless_frames + 1
        pause_s = _PAUSE_S if self._quiet_frames * self.frame_s >= _QUIET_S else _NOISY_PAUSE_S
        has_ended = self._wordless_frames >= round(pause_s / self.frame_s)
        self._is_speaking = said.has_word or (self._is_speaking and not has_ended)


def _check_opening(settings: Settings) -> None:
    if settings.opening:
        message = "This model takes no typed messages, so no seeded text."
        raise Refused("unsupported_parameter", message, "session.initial_user_text")
