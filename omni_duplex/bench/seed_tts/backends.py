"""Has the server speak one target, over the realtime socket or HTTP, and times it."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from omni_duplex.bench.clips import CLIP_RATE_HZ, data_url
from omni_duplex.bench.results import describe
from omni_duplex.bench.seed_tts.dataset import Row
from omni_duplex.bench.speech_routes import over_http
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime, ServerError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

REALTIME = "openai-realtime-tts"
HTTP = "openai-audio-speech"

_INSTRUCTIONS = "You are a text-to-speech system. Read the given text aloud, exactly as written."
_LANGUAGES = {"en": "English", "zh": "Chinese"}
_CHUNK_S = 0.2
_SILENCE = bytes(2 * int(_CHUNK_S * CLIP_RATE_HZ))
_MAX_SILENCE_S = 30
_ANSWER_TIMEOUT_S = _MAX_SILENCE_S + 180
_RETRY_FULL_S = 120


@dataclass
class Take:
    """One attempt at a target. Times are seconds since its first append, or its HTTP request."""

    row: Row
    pcm: bytearray = field(default_factory=bytearray)  # 16-bit, 24 kHz
    text_times_s: list[float] = field(default_factory=list)
    audio_times_s: list[float] = field(default_factory=list)
    output_tokens: int = 0
    error: str | None = None

    @property
    def duration_s(self) -> float:
        return len(self.pcm) / 2 / OUTPUT_RATE_HZ


@dataclass(frozen=True)
class SpeechBackend:
    target: Target
    http: httpx.AsyncClient
    backend: str
    model: str
    locale: str
    extra_body: Mapping[str, Any]

    async def speak(self, row: Row) -> Take:
        """A failure is part of the result. A full server is tried again for two minutes."""
        give_up_at = time.monotonic() + _RETRY_FULL_S
        attempt = self._over_realtime if self.backend == REALTIME else self._over_http
        while True:
            take = Take(row)
            try:
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    await attempt(take)
            except ServerError as error:
                if error.code == "resource_exhausted" and time.monotonic() < give_up_at:
                    await asyncio.sleep(0.5)
                    continue
                take.error = describe(error)
            except TimeoutError:
                take.error = f"timeout: The speech was not complete after {_ANSWER_TIMEOUT_S} s."
            return take

    def _base_task(self, row: Row) -> dict[str, Any]:
        return {
            "task_type": "Base",
            "ref_audio": data_url(row.reference_wav.read_bytes()),
            "ref_text": row.reference_text,
            "language": _LANGUAGES[self.locale],
            **self.extra_body,
        }

    async def _over_realtime(self, take: Take) -> None:
        extra_body = {"auto_response": True, "force_listen_count": 0, **self._base_task(take.row)}
        session = {
            "modalities": ["text", "audio"],
            "instructions": _INSTRUCTIONS,
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "turn_detection": None,
            "initial_user_text": take.row.text,
            "extra_body": extra_body,
        }
        if "temperature" in extra_body:
            session["temperature"] = extra_body.pop("temperature")
        async with Realtime.connect(
            self.target.url, session, duplex=True, model=self.model, api_key=self.target.api_key
        ) as realtime:
            started_at = time.monotonic()
            microphone = asyncio.create_task(_send_silence(realtime, started_at))
            try:
                async for event in realtime.until("response.done"):
                    if event.text:
                        take.text_times_s.append(event.received_at - started_at)
                    if audio := event.audio:
                        take.audio_times_s.append(event.received_at - started_at)
                        take.pcm += audio
            finally:
                microphone.cancel()
            response = event.data["response"]
            take.output_tokens = (response.get("usage") or {}).get("output_tokens", 0)
            if response["status"] != "completed":
                raise ServerError(response["status"], f"{response.get('status_details')}")
            if take.pcm:
                played_ms = int(take.duration_s * 1000)
                await realtime.send("playback.ack", response_id=response["id"], played_ms=played_ms)
                async for _ in realtime.until("playback.acknowledged"):
                    pass

    async def _over_http(self, take: Take) -> None:
        fields = {"model": self.model, **self._base_task(take.row)}
        started_at = time.monotonic()
        async for pcm in over_http(self.http, take.row.text, fields):
            take.audio_times_s.append(time.monotonic() - started_at)
            take.pcm += pcm


async def _send_silence(realtime: Realtime, started_at: float) -> None:
    for chunk in range(round(_MAX_SILENCE_S / _CHUNK_S)):
        await asyncio.sleep(started_at + chunk * _CHUNK_S - time.monotonic())
        try:
            await realtime.append_audio(_SILENCE)
        except ServerError:
            return  # the receiving side reports the closed connection
