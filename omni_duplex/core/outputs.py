"""What a model's Conversation yields. Input positions count samples received since it opened."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from omni_duplex.core.items import Span
from omni_duplex.core.pcm import Samples


@dataclass(frozen=True)
class SpeechBegan:
    start_sample: int  # prefix padding included
    detected_sample: int  # how much input the detector had read when it decided


@dataclass(frozen=True)
class SpeechEnded:
    end_sample: int
    pause_samples: int = field(default=0, compare=False)  # of silence, before that


@dataclass(frozen=True)
class Scanned:
    """The detector has read this far. Sent about once a second, so that silence can be dropped."""

    sample: int


@dataclass(frozen=True)
class Transcript:
    clip_id: str
    text: str


@dataclass(frozen=True)
class TranscriptDelta:
    """More words of the turn that holds the input just before `end_sample`."""

    end_sample: int
    text: str


@dataclass(frozen=True)
class TranscriptFailed:
    clip_id: str
    message: str


@dataclass(frozen=True)
class InputRejected:
    """Part of an accepted append proved unusable, such as a damaged image. The rest was used."""

    code: str
    message: str
    param: str | None


@dataclass(frozen=True)
class Started:
    """The model began a response that nobody asked for. Requested ones are not announced."""

    response_id: str


@dataclass(frozen=True)
class FirstToken:
    """The chat model has begun to write. Only timed: its text follows once that is spoken."""

    response_id: str


@dataclass(frozen=True)
class Text:
    response_id: str
    text: str
    spoken_samples: int = 0  # how much of the audio that follows speaks this text
    spans: tuple[Span, ...] = ()  # or where its parts lie, counted from the end of the audio so far


@dataclass(frozen=True)
class Audio:
    response_id: str
    samples: Samples


@dataclass(frozen=True)
class CallArguments:
    """A piece of a function call's JSON arguments. A new `call_id` begins a new call."""

    response_id: str
    call_id: str
    name: str
    delta: str


class Ending(Enum):
    COMPLETED = "completed"
    TURN_DETECTED = "turn_detected"
    CLIENT_CANCELLED = "client_cancelled"
    MAX_OUTPUT_TOKENS = "max_output_tokens"
    FAILED = "failed"


@dataclass(frozen=True)
class Ended:
    response_id: str
    ending: Ending = Ending.COMPLETED
    error: str | None = None  # for the client, when it failed
    input_tokens: int = 0
    output_tokens: int = 0
    left_out: str = ""  # text that is in the transcript, and that the voice could not say


@dataclass(frozen=True)
class UnitEnded:
    """A duplex model finished a frame, which the wire calls a unit. Its output came before."""

    unit_index: int
    is_listen: bool
    text: str
    end_of_turn: bool
    latency_s: float  # since its last input sample reached the model


Output: TypeAlias = (
    SpeechBegan
    | SpeechEnded
    | Scanned
    | Transcript
    | TranscriptDelta
    | TranscriptFailed
    | InputRejected
    | Started
    | FirstToken
    | Text
    | Audio
    | CallArguments
    | Ended
    | UnitEnded
)
