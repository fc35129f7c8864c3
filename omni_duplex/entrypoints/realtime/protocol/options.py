"""The session options of every model, with ranges and defaults. `dialect` says where each sits."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from omni_duplex.audio.pcm import Encoding
from omni_duplex.core.schema import Name, Schema

MAX_TEXT_CHARACTERS = 256_000

MEDIA_TYPES: dict[Encoding, str] = {
    "pcm16": "audio/pcm",
    "g711_ulaw": "audio/pcmu",
    "g711_alaw": "audio/pcma",
}

Text: TypeAlias = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
RateHz: TypeAlias = Annotated[int, Field(ge=8000, le=192_000)]
SliceCounts: TypeAlias = Annotated[
    list[Annotated[int, Field(ge=1, le=9)]],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]
_Temperature: TypeAlias = Annotated[float, Field(ge=0, le=2)]


class Format(Schema):
    encoding: Encoding
    rate: RateHz | None = None


def _named_format(value: object) -> object:
    match value:
        case Format():
            return value
        case "pcm16" | "pcm_f32le" | "g711_ulaw" | "g711_alaw":
            return {"encoding": value}
        case dict():
            for encoding, media_type in MEDIA_TYPES.items():
                if media_type == (value.get("type") or "audio/pcm"):
                    rate = value.get("rate")
                    return {"encoding": encoding, "rate": 24_000 if rate is None else rate}
    raise ValueError(
        "Use a type of audio/pcm, audio/pcmu or audio/pcma, "
        "or in a flat field pcm16, pcm_f32le, g711_ulaw or g711_alaw"
    )


NamedFormat: TypeAlias = Annotated[Format, BeforeValidator(_named_format)]


class Detection(Schema):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    idle_timeout_ms: int | None = None
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"


class InputTranscription(Schema):
    model: Name | None = None
    language: Name | None = None
    languages: list[Name] | None = Field(default=None, max_length=128)
    prompt: Text | None = None


class Function(Schema):
    type: Literal["function"] = "function"
    name: Annotated[Name, Field(min_length=1)]
    description: Text = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


def _tool_choice(value: object) -> object:
    match value:
        case "auto" | "none" | "required" | {"type": "function", "name": str()}:
            return value
    raise ValueError('Use "auto", "none", "required" or {"type": "function", "name": ...}')


class Options(Schema):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Name | None = None
    instructions: Text = ""
    modalities: list[Literal["text", "audio"]] = Field(
        default=["audio"], min_length=1, max_length=2
    )
    max_output_tokens: Annotated[
        Annotated[int, Field(ge=1, le=2**31)] | None,
        BeforeValidator(lambda value: None if value == "inf" else value),
    ] = None
    tools: list[Function] = Field(default=[], max_length=256)
    tool_choice: Annotated[str | dict[str, Any], BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool | None = None

    input_format: NamedFormat = Format(encoding="pcm16")
    input_rate_hz: RateHz | None = None
    transcription: InputTranscription | None = None
    turn_detection: Detection | None = None
    output_format: NamedFormat = Format(encoding="pcm16")
    output_rate_hz: RateHz | None = None
    voice: Annotated[
        Name | None,
        BeforeValidator(lambda value: value.get("id", value) if isinstance(value, dict) else value),
    ] = None
    speed: float = Field(default=1.0, ge=0.25, le=1.5)

    temperature: _Temperature | None = None
    talker_temperature: _Temperature | None = None
    top_k: int | None = Field(
        default=None, ge=-1, le=2**31 - 1
    )  # vLLM's clients turn it off with -1
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)

    language: Name | None = None
    spoken_forms: bool = True
    ref_audio: str | None = None
    seeded_text: Text = ""
    task_type: Name | None = None
    auto_response: bool = True
    force_listen_count: int = Field(default=0, ge=0)
    silence_gate: bool = True
    max_slice_nums: SliceCounts = Field(default=[1])
    idle_timeout_s: float | None = Field(default=None, gt=0)
    overlap_policy: Literal["listen_only", "barge_in_on_speech"] = "listen_only"
    playback_commit_policy: Literal["ack_only"] = "ack_only"

    # Echoed, and otherwise ignored.
    noise_reduction: dict[str, Any] | None = None
    tracing: Any = None
    truncation: Any = None
    reasoning: dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    include: list[str] | None = None
