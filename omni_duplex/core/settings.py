"""What a client may choose about a session. Dialects validate; these types are then trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omni_duplex.core.pcm import Samples


@dataclass(frozen=True)
class Instructions:
    """System text: obeyed, never answered."""

    text: str


@dataclass(frozen=True)
class UserMessage:
    """Text that the model may answer, or not."""

    text: str


@dataclass(frozen=True)
class ReadAloud:
    """Text to be spoken as it stands."""

    text: str


@dataclass(frozen=True)
class ReferenceClip:
    """A voice to clone. Each rate is resampled from the original, so neither loses bandwidth."""

    digest: str  # of the original bytes: clips with one digest share their prepared state
    samples_16k: Samples = field(compare=False, repr=False)
    samples_24k: Samples = field(compare=False, repr=False)
    transcript: str | None = field(default=None, kw_only=True)  # of a named voice; may be empty


@dataclass(frozen=True)
class Voice:
    name: str | None = None  # one of `Model.voices`; None is the model's default
    reference: ReferenceClip | None = None  # ignored by a model that cannot clone
    speed: float = 1.0
    spoken_forms: bool = True  # "$5" is "five dollars", for a voice that cannot read it itself
    # The OpenAI name that `name` stands in for, if the client left the language open.
    alias: str | None = None
    language: str | None = None  # as the client named it, for a voice that speaks several
    embedding: tuple[float, ...] = field(default=(), repr=False)  # if there is no `reference`


@dataclass(frozen=True)
class TurnDetection:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    create_response: bool = True
    interrupt_response: bool = True
    longest_silence_ms: int | None = None  # that is waited for, if the turn sounds unfinished
    ignores_murmurs: bool = False  # during an answer
    idle_timeout_ms: int | None = None  # after so long without speech, the model speaks up


@dataclass(frozen=True)
class Transcription:
    language: str | None = None
    prompt: str | None = None


@dataclass(frozen=True)
class Sampling:
    """None leaves a value to the model. A temperature of 0 is greedy."""

    temperature: float | None = None
    top_k: int | None = None  # 0 turns it off
    top_p: float | None = None
    talker_temperature: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Duplex:
    """Who takes turns, and when the model may speak. Fixed once input has begun."""

    model_decides: bool = False  # the model starts responses by itself, if it is able to
    force_listen_count: int = 0  # opening frames; for a turn-based model, seconds
    silence_gate: bool = True
    is_continuous: bool = False  # every frame goes in one response, which never ends by itself


@dataclass(frozen=True)
class Settings:
    instructions: Instructions | None = None
    opening: UserMessage | ReadAloud | None = None  # seeded text, never blank
    speaks: bool = True  # False for text-only output
    voice: Voice = Voice()
    turn_detection: TurnDetection | None = TurnDetection()
    transcription: Transcription | None = None  # the client wants its own words back
    sampling: Sampling = Sampling()
    max_output_tokens: int | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None
    duplex: Duplex = Duplex()
    max_lead_s: float | None = None  # of speech ahead of its listener, where the server plays it
    model_options: object = None  # the family's `session_options`, which core never reads
    session_id: str | None = field(default=None, compare=False)  # the server's; for tracing
