"""What a Session tells its client. A dialect translates each into one or more wire events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from omni_duplex.core.items import FunctionCall, Item, Message, Span
from omni_duplex.core.outputs import Ended, InputRejected, UnitEnded
from omni_duplex.core.pcm import Samples
from omni_duplex.core.settings import Settings


@dataclass(frozen=True)
class Response:
    id: str
    settings: Settings
    metadata: Mapping[str, str] | None = None
    out_of_band: bool = False


@dataclass(frozen=True)
class Place:
    """Where in a response a piece of output belongs."""

    response_id: str
    item_id: str
    output_index: int


@dataclass(frozen=True)
class SpeechStarted:
    item_id: str
    audio_start_ms: int


@dataclass(frozen=True)
class SpeechStopped:
    item_id: str
    audio_end_ms: int


@dataclass(frozen=True)
class TimeoutTriggered:
    item_id: str
    audio_start_ms: int
    audio_end_ms: int


@dataclass(frozen=True)
class InputTranscriptDelta:
    item_id: str
    delta: str


@dataclass(frozen=True)
class InputCommitted:
    item_id: str
    previous_item_id: str | None


@dataclass(frozen=True)
class InputTranscribed:
    item_id: str
    transcript: str
    duration_s: float


@dataclass(frozen=True)
class TranscriptFailed:
    item_id: str
    message: str


@dataclass(frozen=True)
class ItemAdded:
    """A finished item joined the conversation."""

    item: Item
    previous_item_id: str | None


@dataclass(frozen=True)
class ResponseCreated:
    response: Response


@dataclass(frozen=True)
class OutputAdded:
    place: Place
    item: Message | FunctionCall
    in_conversation: bool
    previous_item_id: str | None


@dataclass(frozen=True)
class TextDelta:
    place: Place
    text: str
    is_transcript: bool
    spans: tuple[Span, ...] = ()  # where in the item's audio it is spoken


@dataclass(frozen=True)
class AudioDelta:
    place: Place
    samples: Samples


@dataclass(frozen=True)
class ArgumentsDelta:
    place: Place
    call_id: str
    delta: str


@dataclass(frozen=True)
class OutputDone:
    place: Place
    item: Message | FunctionCall  # its text equals the joined deltas
    in_conversation: bool
    previous_item_id: str | None


@dataclass(frozen=True)
class ResponseDone:
    response: Response
    output: tuple[Message | FunctionCall, ...]
    outcome: Ended


Event: TypeAlias = (
    SpeechStarted
    | SpeechStopped
    | TimeoutTriggered
    | InputTranscriptDelta
    | InputCommitted
    | InputTranscribed
    | TranscriptFailed
    | InputRejected
    | ItemAdded
    | ResponseCreated
    | OutputAdded
    | TextDelta
    | AudioDelta
    | ArgumentsDelta
    | OutputDone
    | ResponseDone
    | UnitEnded
)
