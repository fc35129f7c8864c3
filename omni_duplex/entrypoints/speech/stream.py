"""The /v1/audio/speech/stream socket.

Four loops run it: one reads messages into a queue, one obeys them in order and makes utterances,
one synthesises and one sends. The reader waits for none of the others, so a cancel acts at once
however much is queued, and the next unit is made while this one is sent.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import MoreText, SpeechRequest
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.settings import ReadAloud
from omni_duplex.core.utterance import Unit, Utterance, UtterancePhase
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.schemas import StreamConfig
from omni_duplex.entrypoints.speech.stream_input import Input, InputQueue, Signal, parse_input
from omni_duplex.entrypoints.speech.stream_wire import UnitOnWire, Wire
from omni_duplex.entrypoints.speech.synthesis import Piece, synthesise
from omni_duplex.entrypoints.speech.tasks import first_of

_MAX_UTTERANCES = 32  # each may hold a decoded voice, so later ones wait as messages
_MESSAGE_BYTES = 1024  # what a message counts for in the output buffer, beside its audio


@dataclass(frozen=True)
class _Configured:
    config: StreamConfig
    request: SpeechRequest  # without its text
    unmet_language: str | None


@dataclass
class _MoreText:
    take: Callable[[], str | None]
    wait: Callable[[], Coroutine[Any, Any, None]]


@dataclass(eq=False)
class _Job:
    """An utterance, from its first text until its `session.done` is sent."""

    index: int
    configured: _Configured
    utterance: Utterance
    # For each unit: its text, then its pieces or its failure.
    unsent: deque[str | Piece | Refused] = field(default_factory=deque)
    is_synthesised: bool = False

    def is_cancelled(self) -> bool:
        return self.utterance.phase is UtterancePhase.CANCELLED


async def serve_stream(service: Service, socket: WebSocket) -> None:
    await socket.accept()
    wire = Wire(service, socket)
    try:
        with service.admit("speech stream"):
            await _Stream(service, wire, await _opening(service, wire)).run()
            await wire.close(None)
    except Refused as reason:
        await wire.close(reason)
    except WebSocketDisconnect:
        pass


async def _opening(service: Service, wire: Wire) -> _Configured:
    try:
        message = await asyncio.wait_for(wire.receive(), service.limits.configure_timeout_s)
    except TimeoutError:
        raise Refused("configure_timeout", "Timeout waiting for session.config.") from None
    if (kind := message.get("type")) != "session.config":
        raise Refused("invalid_value", f"Expected session.config first, got {kind!r}.", "type")
    return await _configure(service, parse(StreamConfig, message))


async def _configure(service: Service, config: StreamConfig) -> _Configured:
    request = await config.request(service)
    unmet_language = config.unmet_language(service.model, request)
    return _Configured(config.without_payloads(), request, unmet_language)


class _Stream:
    def __init__(self, service: Service, wire: Wire, configured: _Configured) -> None:
        self._service = service
        self._limits = service.limits
        self._wire = wire
        self._configured = configured
        self._inputs = InputQueue()
        self._overflow_count = 0  # messages that found no room and have had no error yet
        self._jobs: deque[_Job] = deque()
        self._job_count = 0
        self._unsent_bytes = 0
        self._is_speaking = False
        self._heard_at_s = time.monotonic()
        self._playback = PlaybackClock()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Returns after `session.close`. `Refused` is the server's reason to close."""
        await first_of(
            self._read(),
            self._report_overflow(),
            self._obey_inputs(),
            self._synthesise(),
            self._send(),
            self._until(lambda: self._inputs.is_closed and self._is_finished()),
            self._watch_idleness(),
            self._watch_shutdown(),
        )

    def _is_finished(self) -> bool:
        return not (self._inputs or self._overflow_count or self._jobs)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    # Reading

    async def _read(self) -> None:
        while True:
            try:
                self._accept(parse_input(await self._wire.receive()))
            except Refused as refusal:  # copied, since its traceback holds the whole frame
                self._accept(Refused(refusal.code, refusal.message, refusal.param))
            self._heard_at_s = time.monotonic()

    def _accept(self, entry: Input) -> None:
        if not self._inputs.put(entry):
            self._overflow_count += 1
        if entry is Signal.CANCEL:
            self._playback = PlaybackClock()
            for job in self._jobs:
                if job is not self._open_job():  # which queued messages may still belong to
                    job.utterance.cancel()
        self._notify()

    async def _report_overflow(self) -> None:
        message = (
            "Too many messages wait for earlier utterances, so one was not taken. "
            "Wait for session.done and send it again."
        )
        while True:
            await self._until(lambda: self._overflow_count)
            await self._wire.refuse(Refused("input_queue_full", message))
            self._overflow_count -= 1
            self._notify()
            await asyncio.sleep(0)

    async def _obey_inputs(self) -> None:
        while True:
            await self._until(
                lambda: self._inputs and (len(self._jobs) < _MAX_UTTERANCES or self._open_job())
            )
            try:
                await self._obey(self._inputs.first)
            except Refused as refusal:
                await self._wire.refuse(refusal)
            self._inputs.drop_first()
            self._notify()
            await asyncio.sleep(0)

    async def _obey(self, entry: Input) -> None:
        """Utterances ahead of a cancel get their index and `session.done`, but no text."""
        job = self._open_job()
        match entry:
            case Refused():
                await self._wire.refuse(entry)
            case str() if entry:
                text = "" if self._inputs.cancel_count else entry
                self._check_room(text)
                (job or self._begin_job()).utterance.add(text)
            case Signal.DONE if self._inputs.cancel_count:
                (job or self._begin_job()).utterance.cancel()
            case Signal.DONE:
                (job or self._begin_job()).utterance.complete()
            case Signal.CANCEL | Signal.CLOSE if job:
                job.utterance.cancel()
            case StreamConfig() if job:
                raise Refused(
                    "utterance_in_progress",
                    "The settings stay fixed while an utterance is in progress. "
                    "End it with input.done or input.cancel, then repeat this session.config.",
                )
            case StreamConfig():
                self._configured = await _configure(self._service, entry)

    def _open_job(self) -> _Job | None:
        is_open = self._jobs and self._jobs[-1].utterance.phase is UtterancePhase.OPEN
        return self._jobs[-1] if is_open else None

    def _begin_job(self) -> _Job:
        utterance = Utterance(self._configured.config.split_granularity)
        self._jobs.append(_Job(self._job_count, self._configured, utterance))
        self._job_count += 1
        return self._jobs[-1]

    def _check_room(self, text: str) -> None:
        limit = self._limits.max_speech_text_characters
        if len(text) + sum(job.utterance.held_characters for job in self._jobs) > limit:
            message = (
                f"The text buffer is full ({limit} characters), so this text was not added. "
                "Send input.done, or wait for audio and send it again."
            )
            raise Refused("text_buffer_full", message, "text")

    # Synthesising

    async def _synthesise(self) -> None:
        while True:
            await self._until(lambda: self._jobs and not self._jobs[-1].is_synthesised)
            job = next(job for job in self._jobs if not job.is_synthesised)
            is_stepwise = job.configured.config.stream_text
            speaking = self._speak_stepwise(job) if is_stepwise else self._speak_units(job)
            await first_of(speaking, self._until(job.is_cancelled))
            job.is_synthesised, self._is_speaking = True, False
            self._notify()

    async def _speak_units(self, job: _Job) -> None:
        while not job.utterance.is_exhausted:
            await self._await_text(job)
            for unit in job.utterance.step():
                await self._speak(job, unit)
            await asyncio.sleep(0)

    async def _speak_stepwise(self, job: _Job) -> None:
        """As one unit, whose text is not known when it starts."""
        more = _MoreText(job.utterance.take_text, partial(self._await_text, job))
        await more.wait()
        if opening := more.take():
            await self._speak(job, Unit("", opening), more)
        while more.take() is not None:  # the text of a unit that failed or was cut short
            await more.wait()
            await asyncio.sleep(0)

    async def _await_text(self, job: _Job) -> None:
        self._is_speaking = False
        try:
            await self._until(lambda: not job.utterance.awaits_text)
        finally:
            self._is_speaking = True

    async def _speak(self, job: _Job, unit: Unit, more: MoreText | None = None) -> None:
        config = job.configured.config
        request = replace(job.configured.request, text=ReadAloud(unit.to_read), more_text=more)
        await self._queue(job, unit.written)
        pieces = synthesise(
            self._service, request, config.response_format, streamed=config.stream_audio
        )
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await self._queue(job, piece)
        except Refused as failure:
            await self._queue(job, failure)

    async def _queue(self, job: _Job, output: str | Piece | Refused) -> None:
        job.unsent.append(output)
        self._unsent_bytes += _size_bytes(output)
        self._notify()
        await self._until(lambda: self._unsent_bytes < self._limits.max_output_buffer_bytes)

    # Sending

    async def _send(self) -> None:
        while True:
            await self._until(lambda: self._jobs)
            await self._send_job(self._jobs[0])
            self._jobs.popleft()
            self._notify()

    async def _send_job(self, job: _Job) -> None:
        """The one place where a cancelled utterance's output is dropped."""
        unit: UnitOnWire | None = None
        unit_count = 0
        while True:
            await self._until(lambda: job.unsent or job.is_synthesised)
            if not job.unsent:
                break
            output = job.unsent.popleft()
            if job.is_cancelled():
                pass
            elif isinstance(output, str):
                unit = UnitOnWire(self._wire, job.configured.config, job.index, unit_count)
                unit_count += 1
                await unit.start(output)
            elif unit and isinstance(output, Refused):
                await unit.fail(output)
                unit = None
            elif unit and isinstance(output, Piece):
                self._playback.add((output.end_ms - unit.sent_ms) / 1000)
                await unit.add(output, job.configured.unmet_language)
                unit = None if output.finish_reason else unit
            self._unsent_bytes -= _size_bytes(output)
            self._playback.add(0)
            self._notify()
        if unit:
            await unit.end("cancelled")
        cancelled = {"cancelled": True} if job.is_cancelled() else {}
        await self._wire.send(
            "session.done", utterance_index=job.index, total_sentences=unit_count, **cancelled
        )

    # Reasons to close

    async def _watch_idleness(self) -> None:
        """A client is not idle while its audio is being made, sent or played."""
        timeout_s = self._limits.speech_idle_timeout_s
        while True:
            left_s = max(self._heard_at_s, self._playback.dry_s) + timeout_s - time.monotonic()
            if left_s <= 0 and not (self._is_speaking or self._unsent_bytes):
                raise Refused("idle_timeout", f"Idle timeout: no message for {timeout_s:g} s.")
            await asyncio.sleep(min(left_s, timeout_s) if left_s > 0 else timeout_s)

    async def _watch_shutdown(self) -> None:
        await self._service.draining.wait()
        await first_of(self._until(self._is_finished), self._service.stopping.wait())
        self._accept(Signal.CANCEL)
        await self._until(self._is_finished)
        raise Refused("server_shutdown", "The server is shutting down.")


def _size_bytes(output: str | Piece | Refused) -> int:
    return _MESSAGE_BYTES + (len(output.data) if isinstance(output, Piece) else 0)
