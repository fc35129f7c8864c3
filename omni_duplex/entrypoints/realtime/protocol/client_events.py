"""Carries out a client's events on core's Session."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from omni_duplex.core.errors import Refused
from omni_duplex.core.events import Event
from omni_duplex.core.items import Item, Message
from omni_duplex.core.model import Heard
from omni_duplex.core.session import Session
from omni_duplex.core.settings import ReadAloud, Settings
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.realtime.protocol import objects, requests
from omni_duplex.entrypoints.realtime.protocol.audio import AudioDecoder, WireFormat, decode_audio
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.items import read_frames, read_item
from omni_duplex.entrypoints.realtime.protocol.objects import Json
from omni_duplex.entrypoints.realtime.protocol.server_events import ServerEvents
from omni_duplex.entrypoints.realtime.transports.base import Transport
from omni_duplex.runtime.images import measure_image

logger = logging.getLogger(__name__)

_MANUAL_CONTROL = (
    "barge_in",
    "input.cancel",
    "input.text.append",
    "turn.signal",
    "overlap.decision",
)
# The protocol has no event for reading aloud, so Pipecat asks for it with these first words.
_READ_ALOUD_INSTRUCTIONS = "You are a text-to-speech engine."


def _text_to_read(settings: Settings, items: tuple[Item, ...] | None) -> ReadAloud | None:
    """A chat model that is told to repeat a question is apt to answer it instead."""
    instructions = settings.instructions.text if settings.instructions else ""
    if settings.speaks and instructions.startswith(_READ_ALOUD_INSTRUCTIONS):
        match items:
            case [Message(role="user", text=str(text))] if text.strip():
                return ReadAloud(text)
    return None


class ClientEvents:
    def __init__(
        self, session_id: str, session: Session, config: Config, transport: Transport
    ) -> None:
        self.config = config
        self.asks_to_close = False
        self._session_id = session_id
        self._session = session
        self._send = transport.send_event
        self._server_events = ServerEvents(transport, config.dialect, config.service.metrics)
        self._decoder = AudioDecoder(config.input_format.rate_hz, session.rate_hz)
        self._speech_hint: bool | None = None  # of the last append, for the resampler's tail
        self._logged_warnings: set[str] = set()
        self._handlers = _DUPLEX_HANDLERS if config.dialect is Dialect.DUPLEX else _HANDLERS

    async def handle(self, event: Json) -> None:
        kind = event.get("type")
        if not isinstance(kind, str):
            raise Refused("invalid_event", "An event needs a string as its type.", "type")
        if kind in self._handlers:
            await self._handlers[kind](self, event)
        elif kind == "session.resume":
            message = "session.resume is the first message of a socket with duplex=1&autostart=0."
            raise Refused("unsupported_session_resume", message, "type")
        elif kind in _MANUAL_CONTROL:
            message = f"{kind} is not supported. Use response.cancel, items or force_listen."
            raise Refused("unsupported_event", message, "type")
        else:
            known = ", ".join(self._handlers)
            raise Refused(
                "invalid_value", f"Unknown type {kind[:80]!r}. Use one of {known}.", "type"
            )

    def tell(self, told: Sequence[Event]) -> None:
        self._server_events.tell(told, self.config)

    async def hear(self, heard: Heard, rate_hz: int) -> None:
        if rate_hz != self._decoder.rate_hz:
            self._flush_decoder()
            self._decoder = AudioDecoder(rate_hz, self._session.rate_hz)
        samples = await self._decoder.resample(heard.samples)
        self._speech_hint = heard.is_speech
        self.tell(self._session.append_audio(replace(heard, samples=samples)))

    def describe(self, kind: str, **fields: object) -> None:
        """Send the whole session."""
        session = objects.session_object(self._session_id, self.config)
        self._send({"type": kind, "session": session, **fields})
        for code, message in objects.unmet_requests(self.config).items():
            if code not in self._logged_warnings:
                self._logged_warnings.add(code)
                logger.warning("%s: %s", self._session_id, message)

    async def _update(self, event: Json) -> None:
        config = await self.config.updated(parse(requests.SessionUpdate, event).session)
        self._session.configure(config.settings)
        self.config = config
        self.describe("session.updated")

    async def _append(self, event: Json) -> None:
        append = parse(requests.Append, event)
        frames, max_slices = self._frames(append) if append.video_frames else ((), ())
        sizes = [await asyncio.to_thread(measure_image, frame) for frame in frames]
        chosen = self.config.input_format
        if append.format or append.sample_rate_hz:
            encoding = append.format.encoding if append.format else chosen.encoding
            chosen = WireFormat.of(encoding, append.sample_rate_hz or chosen.rate_hz)
        samples = await decode_audio(append.audio, chosen.encoding, "audio")
        hints = append.is_speech, append.force_listen, frames, max_slices, tuple(sizes)
        await self.hear(Heard(samples, *hints), chosen.rate_hz)

    def _frames(self, append: requests.Append) -> tuple[tuple[bytes, ...], tuple[int, ...]]:
        if not self.config.service.model.capabilities.sees_frames:
            raise Refused("unsupported_parameter", "This model has no camera.", "video_frames")
        frames = read_frames(append.video_frames or ())
        counts = append.max_slice_nums or self.config.options.max_slice_nums[: len(frames)]
        if len(counts) > len(frames):
            message = "max_slice_nums must be one number, or a list with one for each frame."
            raise Refused("invalid_value", message, "max_slice_nums")
        return frames, tuple(counts * (len(frames) // len(counts)))

    def _flush_decoder(self) -> None:
        if len(tail := self._decoder.flush()):
            # A full buffer has no room for these few milliseconds, and must still be committed.
            with suppress(Refused):
                self.tell(self._session.append_audio(Heard(tail, self._speech_hint)))

    async def _commit(self, event: Json) -> None:
        responds = parse(requests.Commit, event).response_create
        self._flush_decoder()
        # Voice detection would have started the response, but the commit ended the turn first.
        is_overtaken = self.config.leaves_turns_to_model and bool(self.config.turn_detection)
        self.tell(self._session.commit_audio(answer_if_words=responds is None and is_overtaken))
        if responds:
            self.tell(self._session.respond_unless_busy())

    async def _clear(self, _: Json) -> None:
        self._flush_decoder()  # so that times still count every appended sample
        self._session.clear_audio()
        self._send({"type": "input_audio_buffer.cleared"})

    async def _create_item(self, event: Json) -> None:
        create = parse(requests.ItemCreate, event)
        item, clip = read_item(create.item, "item")
        samples = None
        if clip and isinstance(item, Message):
            chosen, param = self.config.input_format, "item.content[0].audio"
            decoder = AudioDecoder(chosen.rate_hz, self._session.rate_hz)
            samples = await decoder.resample(await decode_audio(clip, chosen.encoding, param), True)
            limit_s = self.config.service.limits.max_input_buffer_s
            if len(samples) > limit_s * self._session.rate_hz:
                raise Refused("audio_too_long", f"An item holds at most {limit_s:g} s.", param)
            item = replace(item, audio_samples=len(samples))
        self.tell(self._session.create_item(item, create.previous_item_id or None, samples))

    async def _retrieve_item(self, event: Json) -> None:
        item = self._session.retrieve_item(parse(requests.ItemRequest, event).item_id)
        body = objects.item_object(item, self.config.dialect)
        self._send({"type": "conversation.item.retrieved", "item": body})

    async def _delete_item(self, event: Json) -> None:
        item_id = parse(requests.ItemRequest, event).item_id
        self._session.delete_item(item_id)
        self._send({"type": "conversation.item.deleted", "item_id": item_id})

    async def _truncate_item(self, event: Json) -> None:
        truncate = parse(requests.Truncate, event)
        item_id = self._real_item_id(truncate.item_id)
        self.tell(self._session.truncate_item(item_id, truncate.audio_end_ms))
        self._send({"type": "conversation.item.truncated", **dict(truncate)})

    def _real_item_id(self, item_id: str) -> str:
        """vllm-omni's client guesses `item_` and the response's id."""
        return self._server_events.item_by_response.get(item_id.removeprefix("item_")) or item_id

    async def _create_response(self, event: Json) -> None:
        response = parse(requests.ResponseCreate, event).response
        context = parse(requests.ResponseContext, response, "response")
        config = self.config.for_response(response)
        items = None
        if context.input is not None:
            items = tuple(
                self._input_item(data, f"response.input[{index}]")
                for index, data in enumerate(context.input)
            )
        out_of_band = context.conversation == "none"
        to_read = _text_to_read(config.settings, items) if out_of_band else None
        told = self._session.create_response(
            config.settings, context.metadata, items, out_of_band, to_read
        )
        self._server_events.tell(told, config)

    def _input_item(self, data: Mapping[str, Any], where: str) -> Item:
        kind = parse(requests.ItemKind, data, where)
        if kind.type == "item_reference":
            return self._session.retrieve_item(kind.id or "")
        item, clip = read_item(data, where)
        if clip:
            message = "response.input takes audio by item_reference to a conversation item."
            raise Refused("unsupported_content_type", message, f"{where}.content")
        return item

    async def _cancel_response(self, event: Json) -> None:
        self.tell(self._session.cancel_response(parse(requests.Cancel, event).response_id))

    async def _acknowledge_playback(self, event: Json) -> None:
        ack = parse(requests.PlaybackAck, event)
        items = self._server_events.item_by_response
        response_id = ack.response_id
        if ack.item_id and not response_id:
            item_id = self._real_item_id(ack.item_id)
            guess = ack.item_id.removeprefix("item_")
            response_id = next((id_ for id_, each in items.items() if each == item_id), guess)
        if response_id and response_id not in items:
            param = "response_id" if ack.response_id else "item_id"
            raise Refused("playback_item_not_found", f"No recent response has this {param}.", param)
        response_id = response_id or next(reversed(items), None)
        played_item_id = items.get(response_id or "")
        committed_ms = int(ack.played_ms if ack.committed_ms is None else ack.committed_ms)
        if played_item_id:
            self._cut_if_interrupted(played_item_id, committed_ms)
        details = {
            "type": "playback.acknowledged",
            "response_id": response_id,
            "item_id": played_item_id,
            "played_ms": int(ack.played_ms),
            "committed_ms": committed_ms,
        }
        self._send({"type": "playback.acknowledged", "event": details})

    def _cut_if_interrupted(self, item_id: str, heard_ms: int) -> None:
        """Acknowledgements of a response that plays on are progress reports, and cut nothing."""
        with suppress(Refused):  # the item was deleted, has no audio, or was heard to its end
            if self._session.retrieve_item(item_id).status == "incomplete":
                self._session.truncate_item(item_id, heard_ms)

    async def _acknowledge_event(self, event: Json) -> None:
        parse(requests.EventAck, event)  # the transport, which keeps the replay, acts on it

    async def _heartbeat(self, _: Json) -> None:
        self._send({"type": "session.heartbeat_ack", "session_id": self._session_id})

    async def _close_session(self, _: Json) -> None:
        self.asks_to_close = True


# Unbound, since a reference cycle would keep a closed session's memory until a full collection.
_HANDLERS: dict[str, Callable[[ClientEvents, Json], Awaitable[None]]] = {
    "session.update": ClientEvents._update,
    "input_audio_buffer.append": ClientEvents._append,
    "input_audio_buffer.commit": ClientEvents._commit,
    "input_audio_buffer.clear": ClientEvents._clear,
    "conversation.item.create": ClientEvents._create_item,
    "conversation.item.retrieve": ClientEvents._retrieve_item,
    "conversation.item.delete": ClientEvents._delete_item,
    "conversation.item.truncate": ClientEvents._truncate_item,
    "response.create": ClientEvents._create_response,
    "response.cancel": ClientEvents._cancel_response,
}
_DUPLEX_HANDLERS = _HANDLERS | {
    "playback.ack": ClientEvents._acknowledge_playback,
    "session.event_ack": ClientEvents._acknowledge_event,
    "session.heartbeat": ClientEvents._heartbeat,
    "session.close": ClientEvents._close_session,
}
