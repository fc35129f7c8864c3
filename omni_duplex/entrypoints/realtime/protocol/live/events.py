"""Carries out Live's client events on core's Session, and tells the client what happens.

The session's timeline is the playout's clock. Input keeps up with it, since the model hears silence
whenever the client sends nothing.
"""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import pybase64
from pydantic import Field

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import Resampler
from omni_duplex.core import events
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import MAX_ITEMS, FunctionOutput, Message, new_id
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import Ending, InputRejected
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.schema import Name, Schema
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Instructions, Settings, Tool
from omni_duplex.entrypoints.errors import parse, speech_warnings
from omni_duplex.entrypoints.metrics import Metrics
from omni_duplex.entrypoints.realtime.playout import Packet
from omni_duplex.entrypoints.realtime.protocol import requests
from omni_duplex.entrypoints.realtime.protocol.audio import decode_audio
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.items import read_item
from omni_duplex.entrypoints.realtime.protocol.live import backend
from omni_duplex.entrypoints.realtime.protocol.live.setup import (
    Setup,
    notices,
    read_update,
    refuse_feature,
    session_resource,
)
from omni_duplex.entrypoints.realtime.protocol.live.transcripts import (
    InputTranscript,
    OutputTranscript,
)
from omni_duplex.entrypoints.realtime.protocol.objects import Json
from omni_duplex.entrypoints.realtime.protocol.options import MAX_TEXT_CHARACTERS
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.protocol.translation import Translation
from omni_duplex.entrypoints.realtime.transports import base

_USAGE_INTERVAL_S = 10
_MAX_APPEND_S = 60  # sidebands get a copy, which is made on the event loop
_MAX_APPEND_CHARACTERS = 4000  # twice what OpenAI's 500 tokens usually hold

DELEGATE = Tool(
    "delegate",
    "Hand the user's request to the application, which can look things up and take actions. "
    "Its result arrives later, in a message. Answer by yourself whenever you can.",
    {"type": "object", "properties": {}},
)
_DELEGATED = "The application is working on it. Do not guess the result: say that you are checking."
_COMMENTARY = "(From the application, not from the user. Act on it aloud, in your own words.) "
_THINKING = "Background for you, not to be announced: "

_CLOSE_REASONS = {
    base.CLOSED: "close_requested",
    base.HUNG_UP: "remote_hangup",
    base.IDLE: "expired",
    base.EXPIRED: "expired",
}
_UNSUPPORTED_EVENTS = {
    "decision.": "Decisions",
    "transport.": "SIP",
    "session.output_audio.fixture.": "audio fixtures",
}


class _Context(Schema):
    content: str = Field(min_length=1, max_length=_MAX_APPEND_CHARACTERS)
    delegation_id: Name | None = None


def live_error(refusal: Refused, metrics: Metrics, client_event_id: object = None) -> Json:
    error = error_event(refusal, metrics, client_event_id)["error"]
    error["client_event_id"] = error.pop("event_id")
    return {"type": "error", "error": error, "client_event_id": error["client_event_id"]}


class LiveEvents(Translation):
    def __init__(
        self,
        session_id: str,
        session: Session,
        config: Config,
        links: base.Links,
        setup: Setup,
        start_event_id: object = None,
    ) -> None:
        super().__init__(session_id, session, config, links)
        self._setup = setup
        self._start_event_id = start_event_id
        self._close_event_id: object = None
        self._expires_at_s = int(time.time() + config.service.limits.max_session_s)
        self._audio = links.primary.open_audio(config.output_format)
        self._now_s = self._usage_reported_s = 0.0
        self._is_muted = False
        self._reflector: tuple[int, Resampler] | None = None
        self._added_instructions = ""
        self._input_transcript, self._output_transcript = InputTranscript(), OutputTranscript()
        self._client_delegation_ids: deque[str] = deque(maxlen=MAX_ITEMS)
        self._acknowledge_at_s: float | None = None
        self._open_calls = backend.OpenCalls()
        self._is_continuing = False  # the next response belongs to the backend
        self._backend_response: tuple[str, str | None] | None = None  # its id and its delegation's

    def begin(self) -> None:
        self._session.configure(self._settings(self.config, self._setup, ""))
        if not self.config.service.model.capabilities.speaks_continuously:
            for message in self._setup.history:
                self._session.create_item(message)
        self._describe("session.started", self._start_event_id)
        self._setup = self._setup.model_copy(update={"input": []})

    async def handle(self, event: Json) -> None:
        kind = event.get("type")
        if not isinstance(kind, str):
            raise Refused("invalid_event", "An event needs a string as its type.", "type")
        if kind in _HANDLERS:
            return await _HANDLERS[kind](self, event)
        if kind == "session.start":
            raise Refused("session_already_started", "This session has already started.", "type")
        for prefix, feature in _UNSUPPORTED_EVENTS.items():
            if kind.startswith(prefix):
                refuse_feature(feature, "type")
        message = f"Unknown type {kind[:80]!r}. Use one of {', '.join(_HANDLERS)}."
        raise Refused("invalid_value", message, "type")

    def refuse(self, refusal: Refused, client_event_id: object = None) -> None:
        self._send(live_error(refusal, self._metrics, client_event_id))

    def finish(self, reason: base.CloseReason) -> None:
        if reason not in (*_CLOSE_REASONS, base.DISCONNECTED):
            self.refuse(Refused(reason.code, reason.message))
        if reason in (base.SHUTDOWN, base.FAILED):
            return  # clients take `session.closed` for an orderly end, and would not call again
        self._reply(
            "session.closed",
            self._close_event_id,
            reason=_CLOSE_REASONS.get(reason, "connection_lost"),
            session=self._resource(),
            usage={"seconds": int(self._now_s)},
        )

    # From the client

    async def _update(self, event: Json) -> None:
        changes = parse(requests.SessionUpdate, event).session
        config, setup = await read_update(self.config, self._setup, changes)
        self._session.configure(self._settings(config, setup, self._added_instructions))
        self.config, self._setup = config, setup
        self._describe("session.updated", event.get("event_id"))

    async def _append_audio(self, event: Json) -> None:
        if self.config.has_track:
            raise Refused("unsupported_event", "Audio goes on the call's media track.", "type")
        encoding, rate_hz = self.config.input_format
        samples = await decode_audio(parse(requests.Append, event).audio, encoding, "audio")
        if len(samples) > _MAX_APPEND_S * rate_hz:
            raise Refused("invalid_value", f"An append holds at most {_MAX_APPEND_S} s.", "audio")
        await self.hear(Heard(self._admit_stream(samples, rate_hz)), rate_hz)

    async def _mute(self, event: Json) -> None:
        self._is_muted = event["type"].endswith(".mute")
        self._reply(f"{event['type']}d", event.get("event_id"))

    async def _append_instructions(self, event: Json) -> None:
        content = self._read_context(event)
        if (
            self.config.service.model.capabilities.decides_to_listen
            or not self.config.settings.instructions
        ):
            self._add_message("system", content)
        else:  # where they outlast the window's slides
            added = f"{self._added_instructions}\n\n{content}"
            if len(added) > MAX_TEXT_CHARACTERS:
                message = f"Appended instructions hold at most {MAX_TEXT_CHARACTERS} characters."
                raise Refused("context_length_exceeded", message, "content")
            self._session.configure(self._settings(self.config, self._setup, added))
            self._added_instructions = added
        self._acknowledge_context(event)

    async def _append_thinking(self, event: Json) -> None:
        self._add_message("system", _THINKING + self._read_context(event))
        self._acknowledge_at_s = None
        self._acknowledge_context(event)

    async def _append_commentary(self, event: Json) -> None:
        self._add_message("user", _COMMENTARY + self._read_context(event))
        self._acknowledge_at_s = None
        self._acknowledge_context(event)
        self._speak_next()

    async def _create_item(self, event: Json) -> None:
        self._check_backend()
        item, clip = read_item(_as_realtime_item(parse(requests.ItemCreate, event).item), "item")
        if clip:
            raise Refused("unsupported_content_type", "The backend takes text.", "item.content")
        if isinstance(item, FunctionOutput):
            self._open_calls.check_open(item.call_id)
        self._session.create_item(item)
        if isinstance(item, FunctionOutput):
            self._open_calls.answer(item.call_id)

    async def _create_response(self, _: Json) -> None:
        self._check_backend()
        self._open_calls.check_complete()
        self._is_continuing = True
        self._speak_next()

    async def _close(self, event: Json) -> None:
        self.asks_to_close, self._close_event_id = True, event.get("event_id")

    def _admit_stream(self, samples: Samples, rate_hz: int) -> Samples:
        if self.links.sidebands:
            if not (self._reflector and self._reflector[0] == rate_hz):
                self._reflector = rate_hz, Resampler(rate_hz, OUTPUT_RATE_HZ)
            for start in range(0, len(samples), rate_hz):
                audio = _encoded(self._reflector[1].process(samples[start : start + rate_hz]))
                self.links.send_to_sidebands({"type": "session.input_audio.append", "audio": audio})
        return silence(len(samples)) if self._is_muted else samples

    def _read_context(self, event: Json) -> str:
        context = parse(_Context, event)
        if context.delegation_id not in (None, *self._client_delegation_ids):
            message = "No client delegation has this id. Use null for general context."
            raise Refused("invalid_value", message, "delegation_id")
        return context.content

    def _acknowledge_context(self, event: Json) -> None:
        now_ms = round(self._now_s * 1000)
        self._reply(f"{event['type']}ed", event.get("event_id"), start_ms=now_ms, end_ms=now_ms)

    def _add_message(self, role: Literal["system", "user"], text: str) -> None:
        self._session.create_item(Message(new_id("item"), role, text))

    def _check_backend(self) -> None:
        if self._setup.delegation.type != "responses":
            message = "This event needs a session whose delegation has the type responses."
            raise Refused("invalid_event", message, "type")

    def _speak_next(self) -> None:
        """The model is to speak, so it is neither forced to call a tool nor may delegate again."""
        settings = self._session.settings
        is_free = self._setup.delegation.type == "responses" and settings.tool_choice != "none"
        settings = replace(settings, tool_choice="auto" if is_free else "none")
        self.tell(self._session.respond_when_free(settings))

    def _settings(self, config: Config, setup: Setup, added_instructions: str) -> Settings:
        """One model is both the voice and its backend, so it gets the instructions of both."""
        settings, delegation = config.settings, setup.delegation
        texts = [config.options.instructions + added_instructions]
        if not config.service.model.capabilities.calls_tools:
            settings = replace(settings, tools=(), tool_choice="auto")
        elif delegation.type == "responses":
            texts.append(delegation.responses.instructions)
        else:
            settings = replace(settings, tools=(DELEGATE,), tool_choice="auto")
        text = "\n\n".join(filter(str.strip, texts))
        return replace(settings, instructions=Instructions(text) if text else None)

    # To the client

    def _report(self, told: Sequence[events.Event], config: Config) -> None:
        for event in told:
            for fragment in self._input_transcript.fragments(event):
                self._send(fragment)
            match event:
                case events.TranscriptFailed(_, message):
                    self.refuse(Refused("transcription_failed", message))
                case InputRejected(code, message, param):
                    self.refuse(Refused(code, message, param))
                case events.ResponseCreated(response) if self._is_continuing:
                    self._backend_response = response.id, self._open_calls.answered_delegation_id
                    self._is_continuing, self._open_calls.answered_delegation_id = False, None
                case events.ResponseDone():
                    self._report_response(event)

    def _report_response(self, done: events.ResponseDone) -> None:
        calls = backend.calls_of(done)
        if self._backend_response and self._backend_response[0] == done.response.id:
            self._report_backend(done, self._backend_response[1])
        elif calls and self._setup.delegation.type == "responses":
            self._report_backend(done, self._delegate("responses", response_id=done.response.id))
        elif calls:
            self._client_delegation_ids.append(self._delegate("client"))
            for call in calls:
                self._session.create_item(FunctionOutput(new_id("item"), call.call_id, _DELEGATED))
            if not any(isinstance(item, Message) for item in done.output):
                delay_s = self._setup.delegation.acknowledgement_delay_ms / 1000
                self._acknowledge_at_s = self._now_s + delay_s
        elif done.outcome.ending is Ending.FAILED:
            self.refuse(Refused("server_error", done.outcome.error or "The response failed."))
        for warning in speech_warnings(done.outcome.left_out).get("warnings", ()):
            self._send({"type": "info", "code": warning["code"], "message": warning["message"]})

    def _delegate(self, target: str, **fields: str) -> str:
        delegation = {"type": "delegation", "id": new_id("dlg"), "target": target, **fields}
        offset_ms = round(self._now_s * 1000)
        self._send(
            {"type": "session.delegation.created", "delegation": delegation, "offset_ms": offset_ms}
        )
        return delegation["id"]

    def _report_backend(self, done: events.ResponseDone, delegation_id: str | None) -> None:
        for call in backend.calls_of(done):
            self._open_calls.add(call.call_id, delegation_id)
        for event in backend.response_events(done, self.config.service.model.name):
            self._send({"type": "response.event", "delegation_id": delegation_id, "event": event})

    def _report_packet(self, packet: Packet, start_s: float) -> None:
        self._now_s = start_s + len(packet.samples) / OUTPUT_RATE_HZ
        for fragment in self._output_transcript.fragments(packet, start_s):
            self._send(fragment)
        event: Json = {"type": "session.output_audio.delta"}
        self._audio.write(packet.samples, event, False)
        if self.links.sidebands:
            times = {"start_ms": round(1000 * start_s), "end_ms": round(1000 * self._now_s)}
            self.links.send_to_sidebands({**event, "delta": _encoded(packet.samples), **times})
        if self._now_s >= self._usage_reported_s + _USAGE_INTERVAL_S:
            self._usage_reported_s = self._now_s
            self._send({"type": "session.usage.updated", "usage": {"seconds": int(self._now_s)}})
        if self._acknowledge_at_s is not None and self._now_s >= self._acknowledge_at_s:
            self._acknowledge_at_s = None
            if not self._session.is_responding:
                self._speak_next()

    def _describe(self, kind: str, client_event_id: object) -> None:
        self._reply(kind, client_event_id, session=self._resource())
        found = notices(self.config, self._setup)
        for code in found.keys() - (self._logged_warnings - {"settings_ignored"}):
            self._send({"type": "info", "code": code, "message": found[code]})
        self._log_warnings(found)

    def _resource(self) -> Json:
        return session_resource(self._session_id, self.config, self._setup, self._expires_at_s)

    def _reply(self, kind: str, client_event_id: object, **fields: object) -> None:
        if isinstance(client_event_id, str):
            fields["client_event_id"] = client_event_id[: requests.MAX_EVENT_ID_CHARACTERS]
        self._send({"type": kind, **fields})


def _encoded(samples: Samples) -> str:
    return pybase64.b64encode_as_string(encode_pcm(samples, "pcm16"))


def _as_realtime_item(item: dict[str, Any]) -> Json:
    """The Responses API also has developers, content as plain text, and outputs in parts."""
    match item:
        case {"role": "developer"}:
            return _as_realtime_item(item | {"role": "system"})
        case {"content": str(text)}:
            return item | {"content": [{"type": "text", "text": text}]}
        case {"output": [{"type": "input_text", "text": str(text)}]}:
            return item | {"output": text}
    return item


# Unbound, since a reference cycle would keep a closed session's memory until a full collection.
_HANDLERS: dict[str, Callable[[LiveEvents, Json], Awaitable[None]]] = {
    "session.update": LiveEvents._update,
    "session.input_audio.append": LiveEvents._append_audio,
    "session.input_audio.mute": LiveEvents._mute,
    "session.input_audio.unmute": LiveEvents._mute,
    "session.instructions.append": LiveEvents._append_instructions,
    "session.thinking.append": LiveEvents._append_thinking,
    "session.commentary.append": LiveEvents._append_commentary,
    "response.item.create": LiveEvents._create_item,
    "response.create": LiveEvents._create_response,
    "session.close": LiveEvents._close,
}
