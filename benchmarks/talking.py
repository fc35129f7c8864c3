"""A user of the cascade: a microphone that stays open in real time, and timed spoken turns."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.bench.target import Target
from omni_duplex.client import Event, Realtime
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples

INSTRUCTIONS = "You are a voice assistant. Answer in three or four plain sentences."
APPEND_MS = 20
BYTES_PER_MS = 2 * OUTPUT_RATE_HZ // 1000


@dataclass(frozen=True)
class Turn:
    ended_s: float
    events: list[Event]

    def __str__(self) -> str:
        phrases = "|".join(event.text for event in self.events if event.text)
        return f"{self.first_audio_s:.2f} s, least lead {min(self.leads_s):.2f} s: {phrases!r}"

    @property
    def first_audio_s(self) -> float:
        return next(event.received_at for event in self.events if event.audio) - self.ended_s

    @property
    def output_tokens(self) -> int:
        return self.events[-1].data["response"]["usage"]["output_tokens"]

    @property
    def leads_s(self) -> list[float]:
        """How much audio a player with no buffer of its own had left as each delta came."""
        first, *rest = (event for event in self.events if event.audio)
        leads_s, dry_s = [], first.received_at + len(first.audio) / BYTES_PER_MS / 1000
        for event in rest:
            leads_s.append(dry_s - event.received_at)
            dry_s = max(dry_s, event.received_at) + len(event.audio) / BYTES_PER_MS / 1000
        return leads_s


class Talker:
    def __init__(self, client: Realtime, commits: bool) -> None:
        self._client = client
        self._commits = commits
        self._unsaid = bytearray()
        self._said = asyncio.Event()
        self._sent_s: list[float] = []  # of each append

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, target: Target, max_tokens: int, *, commits: bool = False
    ) -> AsyncIterator[Self]:
        """With `commits` the client ends each turn, and otherwise the server's detector."""
        fields: Mapping[str, Any] = {
            "instructions": INSTRUCTIONS,
            "temperature": 0,
            "max_output_tokens": max_tokens,
            **({"audio": {"input": {"turn_detection": None}}} if commits else {}),
        }
        async with Realtime.connect(target.url, fields, api_key=target.api_key) as client:
            self = cls(client, commits)
            microphone = asyncio.create_task(self._send_audio())
            try:
                yield self
            finally:
                microphone.cancel()

    async def take_turn(self, clip: Samples) -> Turn:
        self._unsaid += encode_pcm(clip, "pcm16")
        self._said.clear()
        await self._said.wait()
        ended_s = time.monotonic()
        if self._commits:
            await self._client.send("input_audio_buffer.commit")
            await self._client.send("response.create")
        events = [event async for event in self._client.until("response.done")]
        for event in events:
            if event.type == "input_audio_buffer.speech_stopped":
                ended_s = self._sent_s[(event.data["audio_end_ms"] - 1) // APPEND_MS]
        return Turn(ended_s, events)

    async def _send_audio(self) -> None:
        began_s, step = time.monotonic(), APPEND_MS * BYTES_PER_MS
        while True:
            await asyncio.sleep(began_s + len(self._sent_s) * APPEND_MS / 1000 - time.monotonic())
            piece = bytes(self._unsaid[:step])
            del self._unsaid[:step]
            self._sent_s.append(time.monotonic())
            await self._client.append_audio(piece.ljust(step, b"\0"))
            if not self._unsaid:
                self._said.set()
