"""A session over WebSockets: audio as base64 in events, close codes, and replay after a resume.

Each socket has a reader and a writer. Only the writer ever waits for the client.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pybase64  # the standard library's is slow, and holds the interpreter
from pydantic_core import from_json
from starlette.types import Receive
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import Resampler
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.entrypoints.json_values import check_value_count
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.realtime.connection import Connection
from omni_duplex.entrypoints.realtime.protocol.audio import WireFormat
from omni_duplex.entrypoints.realtime.transports.base import (
    DISCONNECTED,
    EXPIRED,
    IDLE,
    LEFT,
    SLOW_READER,
    CloseReason,
)
from omni_duplex.entrypoints.realtime.transports.send_queue import SendQueue, unnumbered

_READER_HEADROOM = 3  # only replies to a client's own events pause reading, so it can cancel
_SIDEBAND_HEADROOM = 8  # room for the copy of a long append
_DELTA_SAMPLES = 48_000  # in any encoding far below clients' 1 MiB frame limit
_NORMAL_CLOSES = [reason.code for reason in (*LEFT, IDLE, EXPIRED)]
_CLOSE_CODES = {"server_shutdown": 1001, "slow_reader": 1008} | dict.fromkeys(_NORMAL_CLOSES, 1000)
_SERVER_ERROR = 1011
_FAREWELL_S = 1  # a socket that was replaced has often stopped reading


class AudioEncoder:
    """One response's audio, as delta events."""

    def __init__(
        self, send: Callable[[dict[str, Any]], None], wire_format: WireFormat, describes: bool
    ) -> None:
        self._send = send
        self._format = wire_format
        self._describes = describes
        self._resampler = Resampler(OUTPUT_RATE_HZ, wire_format.rate_hz)
        self._sent_samples = 0

    def write(self, samples: Samples, event: Mapping[str, Any], last: bool) -> None:
        samples, (encoding, rate_hz) = self._resampler.process(samples, last), self._format
        for start in range(0, len(samples), _DELTA_SAMPLES):
            piece = samples[start : start + _DELTA_SAMPLES]
            self._sent_samples += len(piece)
            delta = {**event, "delta": pybase64.b64encode_as_string(encode_pcm(piece, encoding))}
            if self._describes:
                sent = {"audio_duration_ms": self._sent_samples * 1000 // rate_hz}
                sent |= event.get("metadata", {})
                delta |= {"format": encoding, "sample_rate_hz": rate_hz, "metadata": sent}
            self._send(delta)


class WebSocketTransport:
    packet_s = 0.04

    def __init__(self, limits: Limits, is_duplex: bool) -> None:
        is_resumable = is_duplex and limits.resume_grace_s > 0
        self.resume_token = secrets.token_urlsafe(24) if is_resumable else None
        self._used_token = self.resume_token
        self._generation = 0  # counts the sockets that have served it
        self.queue = SendQueue(keeps_replay=is_resumable)
        # Held while a client event is carried out, so that a resume never cuts one short.
        self.handling = asyncio.Lock()
        self.last_sent_s = time.monotonic()
        self.stalled_since_s: float | None = None
        self._limits = limits
        self._is_duplex = is_duplex
        self._model_bytes = 0  # the backlog after the model's last output
        self._close_reason: CloseReason | None = None
        self._socket_tasks: tuple[asyncio.Task[None], ...] = ()  # the reader, then the writer

    @property
    def credentials(self) -> Mapping[str, object]:
        """For the socket that is about to be served."""
        fields = {"resume_token": self.resume_token, "attachment_generation": self._generation + 1}
        return fields if self.resume_token else {}

    def takes(self, token: str) -> bool:
        valid = filter(None, (self.resume_token, self._used_token))
        return any(hmac.compare_digest(own.encode(), token.encode()) for own in valid)

    def rotate(self, used_token: str) -> None:
        """The used one lasts until the client uses a later one, which may never reach it."""
        self._used_token, self.resume_token = used_token, secrets.token_urlsafe(24)

    def send_event(self, event: dict[str, Any]) -> None:
        self.queue.put(event)

    def open_audio(self, wire_format: WireFormat) -> AudioEncoder:
        return AudioEncoder(self.queue.put, wire_format, describes=self._is_duplex)

    async def writable(self) -> None:
        self._model_bytes = self.queue.unsent_bytes
        await self.queue.room(self._limits.max_output_buffer_bytes)

    def stop_reading(self) -> None:
        for reader in self._socket_tasks[:1]:
            reader.cancel()

    def close(self, reason: CloseReason) -> None:
        self._close_reason = reason
        self.queue.close()

    async def serve(
        self, websocket: WebSocket, connection: Connection, greeting: str | None = None
    ) -> None:
        """Until this socket closes, the session ends, or another socket takes over."""
        for task in self._socket_tasks:
            task.cancel()
        reader = asyncio.create_task(self._read(websocket, connection))
        writer = asyncio.create_task(self._write(websocket, greeting))
        self._socket_tasks = (reader, writer)
        self._generation = generation = self._generation + 1
        try:
            await asyncio.wait([reader])
            if self._awaits_last_events(connection):
                await asyncio.wait([writer], timeout=self._limits.send_timeout_s)
        finally:
            reader.cancel()
            writer.cancel()
            if self._generation == generation:
                self._socket_tasks = ()
                self._leave(connection)
        if self._generation != generation:
            replaced = {"type": "session.replaced", "session_id": connection.id}
            with suppress(TimeoutError):
                async with asyncio.timeout(_FAREWELL_S):
                    farewell = unnumbered(replaced | {"attachment_generation": generation})
                    await send_text(websocket, farewell)
                    await close(websocket, 1000, "session_replaced")

    def _awaits_last_events(self, connection: Connection) -> bool:
        return connection.close_reason not in (None, DISCONNECTED)

    def _leave(self, connection: Connection) -> None:
        if self.resume_token and connection.is_open:
            connection.suspend()
        else:
            connection.end(DISCONNECTED)

    async def _read(self, websocket: WebSocket, connection: Connection) -> None:
        headroom_bytes = _READER_HEADROOM * self._limits.max_output_buffer_bytes
        with suppress(WebSocketDisconnect):
            while connection.is_open:
                await self.queue.room(self._model_bytes + headroom_bytes)
                try:
                    event = await receive_event(websocket.receive)
                except Refused as refusal:
                    connection.refuse(refusal)
                    continue
                if self._is_duplex and event.get("type") == "session.event_ack":
                    seq = event.get("server_event_seq")
                    self.queue.acknowledge(seq if type(seq) is int else 0)
                async with self.handling:
                    await connection.receive_event(event)

    async def _write(self, websocket: WebSocket, greeting: str | None) -> None:
        text = greeting or await self.queue.take()
        is_open = True
        while text is not None:
            self.stalled_since_s = time.monotonic()
            try:
                is_open = is_open and await send_text(websocket, text)
            finally:
                self.stalled_since_s = None
            self.last_sent_s = time.monotonic()
            text = await self.queue.take()
        if is_open and (reason := self._close_reason):
            await close(websocket, _CLOSE_CODES.get(reason.code, _SERVER_ERROR), reason.code)


class Sideband(WebSocketTransport):
    """A second socket onto a session. The call never waits for it: if it lags, it is closed."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, is_duplex=False)

    def send_event(self, event: dict[str, Any]) -> None:
        if self.queue.unsent_bytes > _SIDEBAND_HEADROOM * self._limits.max_output_buffer_bytes:
            self.close(SLOW_READER)
            self.stop_reading()
        elif not self._close_reason:
            super().send_event(event)

    def _awaits_last_events(self, connection: Connection) -> bool:
        return bool(self._close_reason or connection.close_reason)

    def _leave(self, connection: Connection) -> None:
        """The call goes on."""


async def receive_event(receive: Receive) -> dict[str, Any]:
    """The next event, or `Refused` for a frame that is not one, or `WebSocketDisconnect`."""
    message = await receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message.get("code", 1006))
    if (text := message.get("text")) is None:
        raise Refused("invalid_event", "Events are JSON in text frames; this frame is binary.")
    check_value_count(text, "invalid_event")
    try:
        event = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise Refused("invalid_json", f"The frame is not valid JSON: {error}.") from None
    if not isinstance(event, dict):
        raise Refused("invalid_event", "An event is a JSON object.")
    return event


async def send_text(websocket: WebSocket, text: str) -> bool:
    """False if the socket has closed, which its reader is about to learn."""
    try:
        await websocket.send_text(text)
    except (WebSocketDisconnect, RuntimeError):
        return False
    return True


async def close(websocket: WebSocket, code: int, reason: str) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        await websocket.close(code, reason)
