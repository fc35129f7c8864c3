"""The family's one facet: conversations."""

from omni_duplex.core.model import Capabilities, SpeechToText
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Settings
from omni_duplex.models.moshi.config import FRAME_S, RATE_HZ
from omni_duplex.models.moshi.conversation import MoshiConversation
from omni_duplex.models.moshi.options import SessionOptions
from omni_duplex.models.moshi.stages.shared import Stages
from omni_duplex.models.moshi.voices import FILE_SUFFIX
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.voice_catalog import DEFAULT_ALIAS, VoiceCatalog
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.vad import VoiceDetector


class Moshi:
    rate_hz = RATE_HZ
    frame_s: float | None = FRAME_S
    session_options: type[Schema] = SessionOptions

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
            speaks_continuously=True,
            clones_voices=stages.config.takes_prompt,
            ignores_instructions=not stages.config.takes_prompt,
            follows_scripts=options.load_format == "dummy",
        )
        self.voices = tuple(stages.voices) or (DEFAULT_ALIAS,)
        self.catalog = VoiceCatalog(dict.fromkeys(self.voices, "en"), file_suffix=FILE_SUFFIX)
        self._input = InputConfig(
            RATE_HZ, detector, options.max_pending_input_s, speech_to_text, flags_speech=False
        )

    @property
    def max_sessions(self) -> int:
        return self.stages.max_sessions

    async def open(self, settings: Settings) -> MoshiConversation:
        opened = MoshiConversation(self.stages, self._input, settings)
        await opened.start()
        return opened
