"""Carries out a Realtime client's events on core's Session."""

import asyncio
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
from omni_duplex.entrypoints.realtime.playout import Cut, Packet
from omni_duplex.entrypoints.realtime.protocol import objects, requests
from omni_duplex.entrypoints.realtime.protocol.audio import AudioDecoder, WireFormat, decode_audio
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.items import read_frames, read_item
from omni_duplex.entrypoints.realtime.protocol.objects import Json
from omni_duplex.entrypoints.realtime.protocol.server_events import ServerEvents, error_event
from omni_duplex.entrypoints.realtime.protocol.translation import Translation
from omni_duplex.entrypoints.realtime.transports import base
from omni_duplex.runtime.images import measure_image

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


class ClientEvents(Translation):
    def __init__(
        self, session_id: str, session: Session, config: Config, links: base.Links
    ) -> None:
        super().__init__(session_id, session, config, links)
        self._server_events = ServerEvents(links, config.dialect, self._metrics)
        self._track = links.primary.open_audio(config.output_format) if config.has_track else None
        self._handlers = _DUPLEX_HANDLERS if config.dialect is Dialect.DUPLEX else _HANDLERS
        if config.dialect is Dialect.BETA:
            self._handlers = self._handlers | _BETA_HANDLERS
        if config.has_track:
            self._handlers = self._handlers | _TRACK_HANDLERS

    def begin(self) -> None:
        self.describe("session.created", **self.links.primary.credentials)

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

    def refuse(self, refusal: Refused, client_event_id: object = None) -> None:
        self._send(error_event(refusal, self._metrics, client_event_id))

    def finish(self, reason: base.CloseReason) -> None:
        is_duplex = self.config.dialect is Dialect.DUPLEX
        has_expired = reason in (base.IDLE, base.EXPIRED)
        if reason not in base.LEFT and not (has_expired and is_duplex):
            self.refuse(Refused(reason.code, reason.message))
        if is_duplex:
            kind = "session.expired" if has_expired else "session.closed"
            code = "client_close" if reason is base.CLOSED else reason.code  # vllm-omni's word
            self._send({"type": kind, "session_id": self._session_id, "reason": code})

    def greet(self, sideband: base.Transport) -> None:
        session = objects.session_object(self._session_id, self.config)
        sideband.send_event({"type": "session.created", "session": session})

    def describe(self, kind: str, **fields: object) -> None:
        """Send the whole session."""
        session = objects.session_object(self._session_id, self.config)
        if self.config.transcribes_only and self.config.dialect is Dialect.BETA:
            kind = f"transcription_{kind}"
        self._send({"type": kind, "session": session, **fields})
        self._log_warnings(objects.unmet_requests(self.config))

    def _report(self, told: Sequence[Event], config: Config) -> None:
        self._server_events.tell(told, config)

    def _report_packet(self, packet: Packet, start_s: float) -> None:
        self._report_buffer("started", packet.began)
        if self._track:
            self._track.write(packet.samples, {}, False)
        self._report_buffer("stopped", packet.drained)

    def _report_cleared(self, response_ids: Sequence[str], cuts: Sequence[Cut]) -> None:
        self._report_buffer("cleared", response_ids)
        for cut in cuts:
            end = {"item_id": cut.item_id, "content_index": 0, "audio_end_ms": cut.played_ms}
            self._send({"type": "conversation.item.truncated", **end})

    def _report_buffer(self, step: str, response_ids: Sequence[str]) -> None:
        for response_id in response_ids:
            self._send({"type": f"output_audio_buffer.{step}", "response_id": response_id})

    async def _clear_buffer(self, _: Json) -> None:
        self._clear_output()

    async def _update(self, event: Json) -> None:
        config = await self.config.updated(parse(requests.SessionUpdate, event).session)
        if config.facet is self.config.facet:
            self._session.configure(config.settings)
            self.config = config
            self.describe("session.updated")
        elif self._session.has_begun:
            message = "The type cannot change once there has been audio or a response."
            raise Refused("invalid_value", message, "session.type")
        else:
            self.asks_to_reopen = config

    async def _update_transcription(self, event: Json) -> None:
        if not self.config.transcribes_only:
            raise Refused("unsupported_event", "Connect with ?intent=transcription for it.", "type")
        await self._update(event)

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
        if self.playout.has_item(item_id):
            self._clear_output()
        self._send({"type": "conversation.item.truncated", **dict(truncate)})

    def _real_item_id(self, item_id: str) -> str:
        """vllm-omni's client guesses `item_` and the response's id."""
        return self._server_events.item_by_response.get(item_id.removeprefix("item_")) or item_id

    async def _create_response(self, event: Json) -> None:
        response = parse(requests.ResponseCreate, event).response
        context = parse(requests.ResponseContext, response, "response")
        config = await self.config.for_response(response)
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
        self.tell(told, config)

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
_BETA_HANDLERS = {"transcription_session.update": ClientEvents._update_transcription}
_TRACK_HANDLERS = {"output_audio_buffer.clear": ClientEvents._clear_buffer}
_DUPLEX_HANDLERS = _HANDLERS | {
    "playback.ack": ClientEvents._acknowledge_playback,
    "session.event_ack": ClientEvents._acknowledge_event,
    "session.heartbeat": ClientEvents._heartbeat,
    "session.close": ClientEvents._close_session,
}
