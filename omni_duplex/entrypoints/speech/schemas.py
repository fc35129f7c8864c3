"""What clients may say about speech. Fields that are not named here are ignored."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictStr,
    field_validator,
    model_validator,
)

from omni_duplex.audio.encoders import FileFormat
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Model, SpeechRequest
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.core.splitter import Granularity
from omni_duplex.core.spoken.markup import has_sound
from omni_duplex.entrypoints.json_values import check_value_count
from omni_duplex.models.voice_catalog import catalog_of
from omni_duplex.runtime.decoding import decode_reference

MAX_INPUT_CHARACTERS = 4096


def decode_json(data: str | bytes, too_large_code: str) -> object:
    """By the standard library, which takes half of an emoji."""
    try:
        if isinstance(data, bytes):
            data = data.decode(json.detect_encoding(data), "surrogatepass")
        check_value_count(data, too_large_code)
        return json.loads(data, parse_int=_integer)
    except (ValueError, RecursionError):
        raise Refused("invalid_json", "Invalid JSON message.") from None


def _integer(digits: str) -> float:
    """`int` takes quadratic time, and no field takes more than 64 bits."""
    return int(digits) if len(digits) <= 20 else float(digits)


def _without_surrogates(text: object) -> object:
    """JavaScript clients that slice a string may send half of an emoji."""
    return text.encode(errors="ignore").decode() if isinstance(text, str) else text


def _spoken(text: str) -> str:
    if not has_sound(text):
        raise ValueError("it has nothing to speak")
    return text


_Text = Annotated[StrictStr, BeforeValidator(_without_surrogates)]


class SpeechOptions(BaseModel):
    """The fields that HTTP and the socket share."""

    model: str | None = None
    voice: str | None = Field(
        None, max_length=256, validation_alias=AliasChoices("voice", "speaker")
    )
    language: _Text | None = Field(None, max_length=256)
    speed: float = Field(1.0, ge=0.25, le=4)
    spoken_forms: bool = True
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    ref_audio: str | None = None
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)
    talker_temperature: float | None = Field(None, ge=0, le=2)
    # To ignore these would give audio other than what was asked for.
    sample_rate: Literal[24_000] = 24_000
    speaker_embedding: Any = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: object) -> object:
        """SDKs merge `extra_body` into the request; other clients nest it. Null means unset."""
        if not isinstance(fields, dict):
            return fields
        if isinstance(extra := fields.get("extra_body"), dict):
            fields = extra | fields
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_id(cls, voice: object) -> object:
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    @field_validator("speaker_embedding")
    @classmethod
    def _no_embedding(cls, _: object) -> None:
        raise ValueError("no model here takes one; send the voice as ref_audio")

    async def request(self, model: Model, text: str = "") -> SpeechRequest:
        asked = Voice(self.voice, None, self.speed, self.spoken_forms)
        voice = catalog_of(model.text_to_speech).choose(asked, self.language)
        clip = None
        if self.ref_audio is not None:
            clip = await decode_reference(self.ref_audio, Ticket.issue(Priority.BACKGROUND))
        return SpeechRequest(
            ReadAloud(text),
            replace(voice, reference=clip),
            Sampling(talker_temperature=self.talker_temperature, seed=self.seed),
            self.max_new_tokens,
        )

    def unmet_language(self, model: Model, request: SpeechRequest) -> str | None:
        return catalog_of(model.text_to_speech).unmet_language(request.voice, self.language)


class SpeechBody(SpeechOptions):
    input: Annotated[
        StrictStr,
        Field(max_length=MAX_INPUT_CHARACTERS),
        BeforeValidator(_without_surrogates),
        AfterValidator(_spoken),
    ]
    response_format: FileFormat = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = None


class StreamConfig(SpeechOptions):
    response_format: Literal["wav", "pcm", "flac", "mp3", "opus"] = "wav"
    split_granularity: Granularity = "none"
    stream_audio: bool = False
    word_timestamps: bool = False

    @model_validator(mode="after")
    def _streams_plain_pcm(self) -> Self:
        if self.stream_audio and self.response_format != "pcm":
            raise ValueError("stream_audio needs response_format 'pcm'")
        if self.stream_audio and self.speed != 1:
            raise ValueError("stream_audio needs speed 1")
        return self


class InputText(BaseModel):
    text: _Text = ""
