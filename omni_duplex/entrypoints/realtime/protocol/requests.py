"""The shapes of client events."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from omni_duplex.core.schema import Name, Schema
from omni_duplex.entrypoints.limits import MIB
from omni_duplex.entrypoints.realtime.protocol import options

MAX_EVENT_ID_CHARACTERS = 512

_Id: TypeAlias = Annotated[Name, Field(min_length=1)]
_Count: TypeAlias = Annotated[int, Field(ge=0)]
_Audio: TypeAlias = Annotated[str, Field(max_length=15 * MIB * 4 // 3)]
_Metadata: TypeAlias = dict[
    Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]
]


class SessionUpdate(Schema):
    session: dict[str, Any]


class SessionResume(Schema):
    session_id: _Id
    resume_token: _Id
    last_received_server_event_seq: _Count = 0


class EventAck(Schema):
    server_event_seq: _Count = 0


class Append(Schema):
    audio: _Audio
    format: options.NamedFormat | None = None
    sample_rate_hz: options.RateHz | None = None
    is_speech: bool | None = None
    force_listen: bool = False
    video_frames: list[str] | None = Field(None, max_length=2)
    max_slice_nums: options.SliceCounts | None = None


class Commit(Schema):
    response_create: bool | None = None


class Content(Schema):
    type: Literal[
        "input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"
    ]
    text: options.Text | None = None
    transcript: options.Text | None = None
    audio: _Audio | None = None


class ItemKind(Schema):
    type: Literal["message", "function_call", "function_call_output", "item_reference"] = "message"
    id: _Id | None = None


class MessageItem(Schema):
    role: Literal["system", "user", "assistant"]
    content: list[Content] = Field(max_length=256)


class CallItem(Schema):
    call_id: _Id | None = None
    name: _Id
    arguments: options.Text


class OutputItem(Schema):
    call_id: _Id
    output: options.Text


class ItemCreate(Schema):
    item: dict[str, Any]
    previous_item_id: Name | None = None


class ItemRequest(Schema):
    item_id: _Id


class Truncate(ItemRequest):
    content_index: Literal[0] = 0
    audio_end_ms: _Count


class ResponseCreate(Schema):
    response: dict[str, Any] = Field(default_factory=dict)


class ResponseContext(Schema):
    conversation: Literal["auto", "none"] = "auto"
    input: list[dict[str, Any]] | None = Field(None, max_length=1024)
    metadata: _Metadata | None = Field(None, max_length=16)


class Cancel(Schema):
    response_id: Name | None = None


class PlaybackAck(Schema):
    played_ms: Annotated[float, Field(ge=0)]
    committed_ms: Annotated[float, Field(ge=0)] | None = None
    response_id: Name | None = None
    item_id: Name | None = None
