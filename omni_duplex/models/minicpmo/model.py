"""MiniCPM-o's two facets, conversations and text to speech, which share all its stages."""

from collections.abc import AsyncGenerator

from omni_duplex.core.model import Capabilities, SpeechChunk, SpeechRequest, SpeechToText
from omni_duplex.core.priority import Ticket
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Settings
from omni_duplex.models.minicpmo.config import RATE_HZ, UNIT_S
from omni_duplex.models.minicpmo.options import MiniCpmLoadOptions, SessionOptions
from omni_duplex.models.minicpmo.session.conversation import MiniCpmConversation
from omni_duplex.models.minicpmo.session.tts import read_aloud
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.vad import VoiceDetector


class MiniCpm:
    rate_hz = RATE_HZ
    frame_s: float | None = UNIT_S
    session_options: type[Schema] = SessionOptions
    voices = ("default",)

    def __init__(
        self,
        stages: Stages,
        options: ModelOptions,
        detector: VoiceDetector,
        speech_to_text: SpeechToText | None,
    ) -> None:
        self.stages = stages
        self.capabilities = Capabilities(
            decides_to_listen=True,
            clones_voices=True,
            sees_frames=True,
            follows_scripts=options.load_format == "dummy",
        )
        self._input = InputConfig(RATE_HZ, detector, options.max_pending_input_s, speech_to_text)
        self._max_image_pixels = MiniCpmLoadOptions.of(options).max_image_pixels

    @property
    def max_sessions(self) -> int:
        return self.stages.max_sessions

    async def open(self, settings: Settings) -> MiniCpmConversation:
        opened = MiniCpmConversation(self.stages, self._input, self._max_image_pixels, settings)
        await opened.start()
        return opened

    def speak(self, request: SpeechRequest, ticket: Ticket) -> AsyncGenerator[SpeechChunk, None]:
        return read_aloud(self.stages, request, ticket)
