"""What clients may say about speech. Fields that are not named here go to the model's family."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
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
from omni_duplex.entrypoints.family_fields import read_family_fields
from omni_duplex.entrypoints.json_values import check_value_count
from omni_duplex.entrypoints.service import Service
from omni_duplex.models.voice_catalog import catalog_of
from omni_duplex.runtime.decoding import decode_reference

MAX_INPUT_CHARACTERS = 4096
MAX_BATCH_ITEMS = 32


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


def flatten(fields: dict[str, Any]) -> dict[str, Any]:
    """SDKs merge `extra_body` into the request; other clients nest it. Null means unset."""
    if isinstance(extra := fields.get("extra_body"), dict):
        fields = extra | fields | {"extra_body": None}
    return {name: value for name, value in fields.items() if value is not None}


class SpeechOptions(BaseModel):
    """The fields that HTTP and the socket share."""

    model_config = ConfigDict(extra="allow")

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

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: object) -> object:
        return flatten(fields) if isinstance(fields, dict) else fields

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_id(cls, voice: object) -> object:
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    async def request(self, service: Service, text: str = "") -> SpeechRequest:
        tts, ticket = service.model.text_to_speech, Ticket.issue(Priority.BACKGROUND)
        catalog = catalog_of(tts)
        named = await service.voices.find(self.voice, ticket)
        asked = named or Voice(None if catalog.takes_any_name else self.voice)
        asked = replace(asked, speed=self.speed, spoken_forms=self.spoken_forms)
        voice = catalog.choose(asked, self.language)
        if self.ref_audio is not None:
            voice = replace(voice, reference=await decode_reference(self.ref_audio, ticket))
        return SpeechRequest(
            ReadAloud(text),
            voice,
            Sampling(talker_temperature=self.talker_temperature, seed=self.seed),
            self.max_new_tokens,
            read_family_fields(tts, self._family_fields(), voice),
        )

    def _family_fields(self) -> dict[str, Any]:
        return self.model_extra or {}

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
    sample_rate: Literal[24_000, 8000] = 24_000
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = None


class BatchItem(SpeechBody):
    response_format: FileFormat = "wav"
    stream_format: None = None
    stream: Literal[False] = False


class BatchBody(BaseModel):
    """Any other field of a speech request is a default for the items."""

    model_config = ConfigDict(extra="allow")

    items: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_BATCH_ITEMS)


class StreamConfig(SpeechOptions):
    sample_rate: Literal[24_000] = 24_000
    response_format: Literal["wav", "pcm", "flac", "mp3", "opus"] = "wav"
    split_granularity: Granularity = "none"
    stream_audio: bool = False
    stream_text: bool = False
    word_timestamps: bool = False

    @model_validator(mode="after")
    def _streams_plain_pcm(self) -> Self:
        if self.stream_audio and self.response_format != "pcm":
            raise ValueError("stream_audio needs response_format 'pcm'")
        if self.stream_audio and self.speed != 1:
            raise ValueError("stream_audio needs speed 1")
        return self

    @model_validator(mode="after")
    def _streams_unsplit_text(self) -> Self:
        if self.stream_text and self.split_granularity != "none":
            raise ValueError("stream_text needs split_granularity 'none'")
        return self

    def _family_fields(self) -> dict[str, Any]:
        return super()._family_fields() | {"stream_text": self.stream_text}

    def without_payloads(self) -> Self:
        """Less what may be large, and is of no use once the request is made."""
        kept = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_construct(**kept | {"ref_audio": None})


class InputText(BaseModel):
    text: _Text = ""
