"""Every session option, its range and its default. `dialect` says where each sits on the wire."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omni_duplex.audio.pcm import Encoding

MAX_TEXT_CHARACTERS = 256_000

_RENDERING_ARGUMENTS = frozenset(
    {"chat_template", "conversation", "messages", "tools", "documents", "tokenize", "padding"}
    | {"truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
    | {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "self"}
)

MEDIA_TYPES: dict[Encoding, str] = {
    "pcm16": "audio/pcm",
    "g711_ulaw": "audio/pcmu",
    "g711_alaw": "audio/pcma",
}

Name: TypeAlias = Annotated[str, Field(max_length=256)]
Text: TypeAlias = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
RateHz: TypeAlias = Annotated[int, Field(ge=8000, le=192_000)]
SliceCounts: TypeAlias = Annotated[
    list[Annotated[int, Field(ge=1, le=9)]],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]
_Temperature: TypeAlias = Annotated[float, Field(ge=0, le=2)]


class Schema(BaseModel):
    """JSON from a client. Types are exact, unknown fields are ignored, and null is the default."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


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


class TurnScript(Schema):
    listen_units: int = Field(default=5, ge=0, le=100_000)
    speak_units: int = Field(default=5, ge=0, le=100_000)
    offset_units: int = Field(default=0, ge=0)
    tokens_per_unit: int = Field(default=4, ge=1, le=18)

    @model_validator(mode="after")
    def _has_a_cycle(self) -> "TurnScript":
        if not self.listen_units + self.speak_units:
            raise ValueError("listen_units and speak_units cannot both be 0")
        return self


def _tool_choice(value: object) -> object:
    match value:
        case "auto" | "none" | "required" | {"type": "function", "name": str()}:
            return value
    raise ValueError('Use "auto", "none", "required" or {"type": "function", "name": ...}')


def _template_variable(name: str) -> str:
    # A server passes these to the function that renders the template, not to the template.
    if name in _RENDERING_ARGUMENTS:
        raise ValueError(f"{name} is not a variable of the chat template")
    return name


_TemplateVariable: TypeAlias = Annotated[
    str, Field(pattern=r"^\w{1,64}$"), AfterValidator(_template_variable)
]


class Options(Schema):
    type: Literal["realtime"] = "realtime"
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
    chat_template_kwargs: dict[_TemplateVariable, bool | int | float | Name] = Field(
        default={}, max_length=16
    )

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

    ref_audio: str | None = None
    voice_in_prompt: bool = True
    seeded_text: Text = ""
    task_type: Name | None = None
    auto_response: bool = True
    force_listen_count: int = Field(default=0, ge=0)
    silence_gate: bool = True
    listen_prob_scale: float = Field(default=1.0, ge=0, le=100)
    max_new_speak_tokens_per_chunk: int = Field(default=20, ge=2, le=20)
    max_slice_nums: SliceCounts = Field(default=[1])
    script: TurnScript | None = None
    idle_timeout_s: float | None = Field(default=None, gt=0)
    overlap_policy: Literal["listen_only", "barge_in_on_speech"] = "listen_only"
    playback_commit_policy: Literal["ack_only"] = "ack_only"

    sliding_window_mode: Literal["off", "basic", "context"] = "off"
    basic_window_high_tokens: int = Field(default=8000, ge=1)
    basic_window_low_tokens: int = Field(default=6000, ge=1)
    context_previous_max_tokens: int = Field(default=500, ge=0)
    context_max_units: int = Field(default=24, ge=1)

    # Echoed, and otherwise ignored.
    noise_reduction: dict[str, Any] | None = None
    tracing: Any = None
    truncation: Any = None
    reasoning: dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    include: list[str] | None = None
