"""Speech of a lifelike length from a voice with random weights, which would not end by itself."""

import math
from collections.abc import AsyncGenerator
from dataclasses import replace

from omni_duplex.core.model import SpeechChunk, SpeechRequest, TextToSpeech
from omni_duplex.core.priority import Ticket
from omni_duplex.models.speech_options import read_options

_FRAMES_PER_CHARACTER = 12.5 / 15  # Qwen3-TTS's frames, and English letters, in a second


class ScriptedVoice:
    def __init__(self, tts: TextToSpeech) -> None:
        self._tts = tts
        self.capabilities, self.voices = tts.capabilities, tts.voices

    def speak(self, request: SpeechRequest, ticket: Ticket) -> AsyncGenerator[SpeechChunk, None]:
        script = {"frames": math.ceil(_FRAMES_PER_CHARACTER * len(request.text.text))}
        options = read_options(self._tts, {"script": script}, request.voice)
        return self._tts.speak(replace(request, model_options=options), ticket)
