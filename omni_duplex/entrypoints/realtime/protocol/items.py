"""Conversation items and camera frames from a client."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import ROOT, FunctionCall, FunctionOutput, Item, Message, new_id
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.limits import MIB
from omni_duplex.entrypoints.realtime.protocol import requests
from omni_duplex.entrypoints.realtime.protocol.audio import decode_base64
from omni_duplex.entrypoints.realtime.protocol.options import MAX_TEXT_CHARACTERS

MAX_FRAME_BYTES = 4 * MIB
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


def read_item(data: Mapping[str, Any], where: str) -> tuple[Item, str | None]:
    """The item, and the base64 clip of a user message that has one."""
    kind = parse(requests.ItemKind, data, where)
    if kind.id == ROOT:
        raise Refused("invalid_value", f"{ROOT!r} cannot be an item's id.", f"{where}.id")
    item_id = kind.id or new_id("item")
    match kind.type:
        case "message":
            return _read_message(item_id, parse(requests.MessageItem, data, where), where)
        case "function_call":
            call = parse(requests.CallItem, data, where)
            call_id = call.call_id or new_id("call")
            return FunctionCall(item_id, call_id, call.name, call.arguments), None
        case "function_call_output":
            output = parse(requests.OutputItem, data, where)
            return FunctionOutput(item_id, output.call_id, output.output), None
    raise Refused("invalid_value", "Only response.input takes an item_reference.", f"{where}.type")


def _read_message(
    item_id: str, message: requests.MessageItem, where: str
) -> tuple[Message, str | None]:
    texts = []
    for index, part in enumerate(message.content):
        param = f"{where}.content[{index}]"
        if part.type == "input_image":
            reason = "Items cannot hold images. Under duplex=1, an append takes video_frames."
            raise Refused("unsupported_content_type", reason, f"{param}.type")
        if part.audio and message.role == "user":
            if len(message.content) > 1:
                reason = "Audio must be the only content of its item. Send the rest as another."
                raise Refused("unsupported_content_type", reason, f"{where}.content")
            return Message(item_id, "user", None, is_audio=True), part.audio
        # Audio that comes as its transcript is history being restored.
        field, text = ("text", part.text) if "text" in part.type else ("audio", part.transcript)
        if text is None:
            reason = f"{param}.{field} is required."
            raise Refused("missing_required_parameter", reason, f"{param}.{field}")
        texts.append(text)
    if sum(map(len, texts)) > MAX_TEXT_CHARACTERS:
        reason = f"An item holds at most {MAX_TEXT_CHARACTERS} characters."
        raise Refused("invalid_value", reason, f"{where}.content")
    is_audio = message.role != "system" and any("audio" in part.type for part in message.content)
    return Message(item_id, message.role, "\n".join(texts), is_audio), None


def read_frames(frames: Sequence[str]) -> tuple[bytes, ...]:
    images = []
    for index, text in enumerate(frames):
        param = f"video_frames[{index}]"
        if len(text) > -(-MAX_FRAME_BYTES // 3) * 4:
            raise Refused("invalid_value", f"{param} is over {MAX_FRAME_BYTES} bytes.", param)
        if text.startswith("data:"):
            raise Refused("invalid_value", f"{param} must be bare base64, not a data URL.", param)
        images.append(decode_base64(text, param))
        if not images[-1].startswith(_IMAGE_SIGNATURES):
            raise Refused("invalid_value", f"{param} is not a JPEG or PNG image.", param)
    return tuple(images)
