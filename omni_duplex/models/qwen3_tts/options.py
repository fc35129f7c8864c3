"""Qwen3-TTS's own fields of a speech request. The names are vllm-omni's and the authors'."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field

from omni_duplex.audio.files import MAX_REFERENCE_S
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import ReferenceClip, Voice
from omni_duplex.models.qwen3_tts.config import ModelConfig

_TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}

_Temperature: TypeAlias = Annotated[float, Field(ge=0, le=2)]  # 0 is greedy
_TopK: TypeAlias = Annotated[int, Field(ge=-1)]  # 0 and -1 turn it off
_TopP: TypeAlias = Annotated[float, Field(gt=0, le=1)]


class Script(Schema):
    """For random weights, which would not end by themselves."""

    frames: int = Field(ge=1, le=2048)  # of each passage


class FirstCodeSampling(Schema):
    temperature: _Temperature | None = None
    top_k: _TopK | None = None
    top_p: _TopP | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.5, le=2)


class SpeechOptions(FirstCodeSampling):
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    instructions: str = Field(default="", max_length=500)
    ref_text: str = Field(default="", max_length=1000)
    x_vector_only_mode: bool = False
    speaker_embedding: list[float] | None = Field(default=None, max_length=8192)
    non_streaming_mode: bool | None = None  # all of the text is in the prompt
    stream_text: bool = False  # the speech stream feeds the text as it arrives
    initial_codec_chunk_frames: int = Field(default=1, ge=0, le=256)  # 0 is the default too
    extra_params: FirstCodeSampling = FirstCodeSampling()  # these win
    subtalker_temperature: _Temperature | None = None
    subtalker_top_k: _TopK | None = None
    subtalker_top_p: _TopP | None = None
    script: Script | None = None

    @classmethod
    def of(cls, request: SpeechRequest) -> Self:
        """A caller that cannot set options, such as the cascade, clones with what it has."""
        if isinstance(request.model_options, cls):
            return request.model_options
        clip = request.voice.reference
        return cls(x_vector_only_mode=not (clip and clip.transcript)).filled_from(request.voice)

    def filled_from(self, voice: Voice) -> Self:
        """With what a named voice was uploaded with, where the request says nothing."""
        clip, filled = voice.reference, dict[str, object]()
        if clip and clip.transcript is not None:
            filled["ref_text"] = ref_text = (self.ref_text or clip.transcript).strip()
            filled["x_vector_only_mode"] = self.x_vector_only_mode or not ref_text
        elif voice.embedding and not clip:
            filled["speaker_embedding"] = self.speaker_embedding or list(voice.embedding)
        return self.model_copy(update=filled)

    def check(self, voice: Voice, config: ModelConfig) -> None:
        """Refuse what this checkpoint cannot do, or cannot do without."""
        task = _TASKS[config.tts_model_type]
        if self.task_type not in (None, task):
            raise _invalid("task_type", f"this checkpoint is a {task} model")
        if self.stream_text and self.non_streaming_mode:
            raise _invalid("non_streaming_mode", "it needs the whole text, which stream_text lacks")
        if task == "Base":
            self._check_cloning(voice, config.talker_config.decoder.width)
            return
        cloning = {
            "ref_audio": voice.reference,
            "ref_text": self.ref_text,
            "x_vector_only_mode": self.x_vector_only_mode,
            "speaker_embedding": self.speaker_embedding is not None,
        }
        for name in filter(cloning.get, cloning):
            raise _invalid(name, f"only a Base model clones voices, and this is a {task} model")
        if task == "VoiceDesign" and not self.instructions.strip():
            raise _missing("instructions", "a VoiceDesign model takes its voice from them")

    def _check_cloning(self, voice: Voice, width: int) -> None:
        if self.instructions.strip():
            raise _invalid("instructions", "a Base model takes none")
        if self.speaker_embedding is None:
            if voice.reference is None:
                raise _missing("ref_audio", "this is a Base model, and voice names no upload")
            if not self.x_vector_only_mode:
                self._check_transcript(voice.reference)
        elif voice.reference:
            raise _invalid("speaker_embedding", "it stands in for ref_audio, so send only one")
        elif len(self.speaker_embedding) != width:
            raise _invalid("speaker_embedding", f"this checkpoint takes {width} numbers")
        elif max(map(abs, self.speaker_embedding)) > 1e4:
            raise _invalid("speaker_embedding", "its numbers must be within 10000 of zero")

    def _check_transcript(self, clip: ReferenceClip) -> None:
        if not self.ref_text.strip():
            raise _missing("ref_text", "give the words of ref_audio, or set x_vector_only_mode")
        if len(clip.samples_24k) >= MAX_REFERENCE_S * OUTPUT_RATE_HZ:  # it was cut, its words not
            reason = f"with ref_text it must be shorter than {MAX_REFERENCE_S:g} s"
            raise _invalid("ref_audio", f"{reason}; shorten both, or clone by x-vector only")


def _invalid(param: str, reason: str) -> Refused:
    return Refused("invalid_value", f"Invalid {param}: {reason}.", param)


def _missing(param: str, reason: str) -> Refused:
    return Refused("missing_required_parameter", f"{param} is required: {reason}.", param)
