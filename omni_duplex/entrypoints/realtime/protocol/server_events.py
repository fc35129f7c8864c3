"""Tells a client what happened: core's events as the Realtime protocol's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import assert_never

from omni_duplex.core import events
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import FunctionCall, Item, Message, new_id
from omni_duplex.core.outputs import InputRejected, UnitEnded
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.entrypoints.errors import error_fields
from omni_duplex.entrypoints.metrics import Metrics
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.objects import (
    STATUS_BY_ENDING,
    Json,
    content_part,
    item_object,
    response_object,
)
from omni_duplex.entrypoints.realtime.protocol.requests import MAX_EVENT_ID_CHARACTERS
from omni_duplex.entrypoints.realtime.protocol.stage_metrics import TextTimes
from omni_duplex.entrypoints.realtime.transports.base import AudioSink, Links

_REMEMBERED_RESPONSES = 256
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


def error_event(refusal: Refused, metrics: Metrics, client_event_id: object = None) -> Json:
    metrics.refusals.labels(refusal.code).inc()
    event_id = (
        client_event_id[:MAX_EVENT_ID_CHARACTERS] if isinstance(client_event_id, str) else None
    )
    return {"type": "error", "error": {**error_fields(refusal), "event_id": event_id}}


@dataclass
class _Speaking:
    """A response in progress, which keeps the format that it began with."""

    config: Config
    audio: AudioSink | None  # None where the playout takes it
    text_times: TextTimes
    characters: int = 0  # of its open item's transcript
    marks: list[Json] = field(default_factory=list)  # for its next audio


class ServerEvents:
    def __init__(self, links: Links, dialect: Dialect, metrics: Metrics) -> None:
        self.item_by_response: dict[str, str | None] = {}  # the latest, oldest first
        self._transport = links.primary
        self._send = links.send_event
        self._dialect = dialect
        self._metrics = metrics
        self._conversation_id = new_id("conv")
        self._responses: dict[str, _Speaking] = {}
        self._output = "response." if dialect is Dialect.BETA else "response.output_"

    def tell(self, told: Sequence[events.Event], config: Config) -> None:
        """`config` is what a response that begins among these events runs with."""
        for event in told:
            match event:
                case events.AudioDelta():
                    self._audio(event.place, event.samples)
                case events.TextDelta():
                    self._text(event)
                case UnitEnded():
                    self._unit(event)
                case events.ArgumentsDelta():
                    self._arguments("delta", event.place, call_id=event.call_id, delta=event.delta)
                case events.ResponseCreated():
                    self._response_created(event.response, config)
                case events.OutputAdded():
                    self._output_added(event)
                case events.OutputDone():
                    self._output_done(event, _cancels(told))
                case events.ResponseDone():
                    self._response_done(event)
                case events.ItemAdded():
                    self._item_added(event.item, event.previous_item_id)
                    self._item_done(event.item, event.previous_item_id)
                case events.SpeechStarted():
                    self._send({"type": "input_audio_buffer.speech_started", **vars(event)})
                case events.SpeechStopped():
                    self._send({"type": "input_audio_buffer.speech_stopped", **vars(event)})
                case events.TimeoutTriggered():
                    self._send({"type": "input_audio_buffer.timeout_triggered", **vars(event)})
                case events.InputTranscriptDelta():
                    self._transcription("delta", event.item_id, delta=event.delta)
                case events.InputCommitted():
                    self._send({"type": "input_audio_buffer.committed", **vars(event)})
                case events.InputTranscribed():
                    usage = {"type": "duration", "seconds": event.duration_s}
                    self._transcription(
                        "completed", event.item_id, transcript=event.transcript, usage=usage
                    )
                case events.TranscriptFailed():
                    error = {"type": "transcription_error", "code": "transcription_failed"}
                    self._transcription(
                        "failed", event.item_id, error=error | {"message": event.message}
                    )
                case InputRejected():
                    refusal = Refused(event.code, event.message, event.param)
                    self._send(error_event(refusal, self._metrics))
                case _:
                    assert_never(event)

    def _text(self, delta: events.TextDelta) -> None:
        speaking = self._responses[delta.place.response_id]
        speaking.text_times.add_text(time.monotonic())
        if delta.is_transcript and self._dialect is Dialect.DUPLEX:
            for span in delta.spans:
                speaking.characters += len(span.text)
                end_ms = span.end_sample * 1000 // OUTPUT_RATE_HZ
                speaking.marks.append({"text_chars": speaking.characters, "audio_end_ms": end_ms})
        kind = "audio_transcript" if delta.is_transcript else "text"
        self._content(f"{self._output}{kind}.delta", delta.place, delta=delta.text)

    def _audio(self, place: events.Place, samples: Samples, last: bool = False) -> None:
        speaking = self._responses[place.response_id]
        marks, speaking.marks = speaking.marks, []
        event: Json = {"type": f"{self._output}audio.delta", **vars(place), "content_index": 0}
        if self._dialect is Dialect.DUPLEX:
            event["metadata"] = {"model_speak": True, "audio_text_marks": marks}
        if speaking.audio:
            speaking.audio.write(samples, event, last)

    def _unit(self, unit: UnitEnded) -> None:
        if self._dialect is not Dialect.DUPLEX:
            return
        if unit.is_listen:
            # With a response id, a client would take this for the end of that response.
            decision = {"status": "listening", "metadata": {"model_listen": True}}
            self._send({"type": "response.listen", "response": decision})
        else:
            for speaking in self._responses.values():
                speaking.text_times.add_unit(unit.latency_s)
        self._send(
            {
                "type": "duplex.unit",
                "unit_index": unit.unit_index,
                "is_listen": unit.is_listen,
                "text": unit.text,
                "end_of_turn": unit.end_of_turn,
            }
        )

    def _response_created(self, response: events.Response, config: Config) -> None:
        audio = None if config.is_paced else self._transport.open_audio(config.output_format)
        is_unasked = config.settings.duplex.model_decides and not response.out_of_band
        text_times = TextTimes(None if is_unasked else time.monotonic())
        self._responses[response.id] = _Speaking(config, audio, text_times)
        self.item_by_response[response.id] = None
        if len(self.item_by_response) > _REMEMBERED_RESPONSES:
            del self.item_by_response[next(iter(self.item_by_response))]
        body = response_object(response, config, self._conversation_id)
        self._send({"type": "response.created", "response": body})

    def _response_done(self, done: events.ResponseDone) -> None:
        speaking = self._responses.pop(done.response.id)
        body = response_object(done.response, speaking.config, self._conversation_id, done)
        event: Json = {"type": "response.done", "response": body}
        if self._dialect is Dialect.DUPLEX:  # not all of vllm-omni's benchmarks ask for them
            event["vllm_omni"] = {"stage_metrics": {"0": speaking.text_times.report(done.outcome)}}
        self._send(event)

    def _output_added(self, added: events.OutputAdded) -> None:
        is_duplex = self._dialect is Dialect.DUPLEX  # vllm-omni lists the item first, OpenAI second
        if added.in_conversation and is_duplex:
            self._item_added(added.item, added.previous_item_id)
        self._output_item("added", added.place, added.item)
        if added.in_conversation and not is_duplex:
            self._item_added(added.item, added.previous_item_id)
        if isinstance(added.item, Message):
            self._responses[added.place.response_id].characters = 0
            self._content("response.content_part.added", added.place, part=content_part(added.item))
            if added.in_conversation:
                self.item_by_response[added.place.response_id] = added.item.id
        if is_duplex and added.in_conversation and added.place.output_index == 0:
            self._send({"type": "response.speak", "response_id": added.place.response_id})

    def _output_done(self, done: events.OutputDone, is_cancelled: bool) -> None:
        item, place = done.item, done.place
        if isinstance(item, FunctionCall):
            self._arguments(
                "done", place, call_id=item.call_id, name=item.name, arguments=item.arguments
            )
        else:
            if item.is_audio:
                if not is_cancelled:
                    self._audio(place, silence(0), last=True)
                self._content(f"{self._output}audio.done", place)
                self._content(f"{self._output}audio_transcript.done", place, transcript=item.text)
            else:
                self._content(f"{self._output}text.done", place, text=item.text)
            self._content("response.content_part.done", place, part=content_part(item))
        self._output_item("done", place, item)
        if done.in_conversation:
            self._item_done(item, done.previous_item_id)

    def _item_added(self, item: Item, previous_item_id: str | None) -> None:
        if self._dialect is not Dialect.BETA:
            self._item("added", item, previous_item_id)
        if self._dialect is not Dialect.GA:
            self._item("created", item, previous_item_id)

    def _item_done(self, item: Item, previous_item_id: str | None) -> None:
        if self._dialect is not Dialect.BETA:
            self._item("done", item, previous_item_id)

    def _item(self, step: str, item: Item, previous_item_id: str | None) -> None:
        fields = {"previous_item_id": previous_item_id, "item": item_object(item, self._dialect)}
        self._send({"type": f"conversation.item.{step}", **fields})

    def _output_item(self, step: str, place: events.Place, item: Item) -> None:
        self._send(
            {
                "type": f"response.output_item.{step}",
                "response_id": place.response_id,
                "output_index": place.output_index,
                "item": item_object(item, self._dialect),
            }
        )

    def _content(self, kind: str, place: events.Place, **fields: object) -> None:
        self._send({"type": kind, **vars(place), "content_index": 0, **fields})

    def _arguments(self, step: str, place: events.Place, **fields: object) -> None:
        self._send({"type": f"response.function_call_arguments.{step}", **vars(place), **fields})

    def _transcription(self, step: str, item_id: str, **fields: object) -> None:
        kind = f"{_TRANSCRIPTION}.{step}"
        self._send({"type": kind, "item_id": item_id, "content_index": 0, **fields})


def _cancels(told: Sequence[events.Event]) -> bool:
    endings = (event.outcome.ending for event in told if isinstance(event, events.ResponseDone))
    return any(STATUS_BY_ENDING[ending] == "cancelled" for ending in endings)
