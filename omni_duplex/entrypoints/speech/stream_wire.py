"""The speech stream's socket: messages in, and a unit's messages out."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pybase64
from fastapi import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.entrypoints.errors import error_fields, speech_warnings
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.schemas import StreamConfig, decode_json
from omni_duplex.entrypoints.speech.synthesis import Piece

MAX_CONFIG_BYTES = 4 * 1024 * 1024
MAX_MESSAGE_BYTES = 128 * 1024
_CLOSE_TIMEOUT_S = 2
_CLOSE_CODES = {
    "idle_timeout": 1000,
    "server_shutdown": 1001,
    "message_too_large": 1009,
    "resource_exhausted": 1013,
}
_POLICY_VIOLATION = 1008


class Wire:
    """Raises WebSocketDisconnect once the client has left."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service = service
        self._socket = socket

    async def receive(self) -> dict[str, Any]:
        """The next message, or `Refused` for a frame that is none."""
        frame = await self._socket.receive()
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if (text := frame.get("text")) is None:
            raise Refused("invalid_frame", "Messages are JSON text frames, not binary ones.")
        size_bytes = len(text.encode())
        message = decode_json(text, "message_too_large") if size_bytes <= MAX_CONFIG_BYTES else None
        is_config = isinstance(message, dict) and message.get("type") == "session.config"
        if size_bytes > MAX_MESSAGE_BYTES and not is_config:
            raise Refused(
                "message_too_large",
                f"Message too large: {size_bytes} bytes. The limit is {MAX_MESSAGE_BYTES}, "
                f"or {MAX_CONFIG_BYTES} for session.config.",
            )
        if not isinstance(message, dict):
            raise Refused("invalid_value", "Messages must be JSON objects.")
        return message

    async def send(self, kind: str, **fields: object) -> None:
        await self._send_frame(text=json.dumps({"type": kind, **fields}))

    async def send_audio(self, data: bytes) -> None:
        await self._send_frame(bytes=data)

    async def refuse(self, refusal: Refused, **fields: object) -> None:
        self._service.metrics.refusals.labels(refusal.code).inc()
        error = error_fields(refusal)
        del error["type"]
        await self.send("error", **error, **fields)

    async def close(self, reason: Refused | None) -> None:
        with suppress(WebSocketDisconnect, TimeoutError, Refused, RuntimeError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                if reason is None:
                    return await self._socket.close()
                await self.refuse(reason)
                code = _CLOSE_CODES.get(reason.code, _POLICY_VIOLATION)
                await self._socket.close(code, reason.code)
        return None

    async def _send_frame(self, **content: str | bytes) -> None:
        try:
            async with asyncio.timeout(self._service.limits.send_timeout_s):
                await self._socket.send({"type": "websocket.send", **content})
        except TimeoutError:
            raise Refused("slow_reader", "The client has stopped reading.") from None
        except RuntimeError:  # how Starlette and uvicorn say that the socket has closed
            raise WebSocketDisconnect from None


class UnitOnWire:
    """From a unit's `audio.start` to its `audio.done`."""

    def __init__(
        self, wire: Wire, config: StreamConfig, utterance_index: int, sentence_index: int
    ) -> None:
        self._wire = wire
        self._config = config
        self._indexes = {"utterance_index": utterance_index, "sentence_index": sentence_index}
        self._sent_bytes = self._sent_chunks = self.sent_ms = 0

    async def start(self, text: str) -> None:
        rate = {"sample_rate": OUTPUT_RATE_HZ} if self._config.response_format == "pcm" else {}
        await self._wire.send(
            "audio.start",
            **self._indexes,
            sentence_text=text,
            format=self._config.response_format,
            **rate,
        )

    async def add(self, piece: Piece, unmet_language: str | None) -> None:
        if piece.data and self._config.word_timestamps:
            await self._chunk(piece.data, piece.end_ms, None)
        elif piece.data:
            await self._wire.send_audio(piece.data)
        self._sent_bytes += len(piece.data)
        self.sent_ms = piece.end_ms
        if piece.finish_reason and self._config.word_timestamps:
            await self._chunk(b"", piece.end_ms, [asdict(word) for word in piece.words] or None)
        if piece.finish_reason:
            await self.end(piece.finish_reason, **speech_warnings(piece.left_out, unmet_language))

    async def fail(self, failure: Refused) -> None:
        partial = {"partial_audio": True, "action": "discard"} if self._sent_bytes else {}
        await self._wire.refuse(failure, **self._indexes, **partial)
        await self.end("error")

    async def end(self, finish_reason: str, **fields: object) -> None:
        await self._wire.send(
            "audio.done",
            **self._indexes,
            total_bytes=self._sent_bytes,
            error=finish_reason == "error",
            finish_reason=finish_reason,
            **fields,
        )

    async def _chunk(self, data: bytes, end_ms: int, timestamps: object) -> None:
        await self._wire.send(
            "audio.chunk",
            **self._indexes,
            chunk_id=self._sent_chunks,
            chunk_start_ms=self.sent_ms,
            chunk_end_ms=end_ms,
            sample_rate=OUTPUT_RATE_HZ,
            audio_b64=pybase64.b64encode_as_string(data),
            timestamps=timestamps,
        )
        self._sent_chunks += 1
