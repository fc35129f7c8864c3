"""A session's events on their way out, and those kept for a client that may resume."""

import asyncio
import secrets
import time
from collections import deque
from typing import Any, NamedTuple

from pydantic_core import to_json

from omni_duplex.entrypoints.limits import MIB

REPLAY_S = 60
REPLAY_BYTES = 8 * MIB


class _Frame(NamedTuple):
    seq: int
    made_at_s: float
    text: str


def unnumbered(event: dict[str, Any]) -> str:
    """An event about one socket, which a replay on another does not include."""
    return to_json({**event, "event_id": f"event_{secrets.token_hex(12)}"}).decode()


class SendQueue:
    """`put` never blocks. Producers keep it bounded by waiting for room before they make more."""

    def __init__(self, keeps_replay: bool) -> None:
        self.last_seq = 0
        self._keeps_replay = keeps_replay
        self._id_prefix = f"event_{secrets.token_hex(8)}"
        self._unsent: deque[_Frame] = deque()
        self.unsent_bytes = 0
        self._sent: deque[_Frame] = deque()
        self._sent_bytes = 0
        self._is_closed = False
        self._grew = asyncio.Event()
        self._shrank = asyncio.Event()

    def put(self, event: dict[str, Any]) -> None:
        self.last_seq += 1
        event["event_id"] = f"{self._id_prefix}{self.last_seq:08x}"
        if self._keeps_replay:
            event["server_event_seq"] = self.last_seq
        text = to_json(event, inf_nan_mode="null").decode()
        self._unsent.append(_Frame(self.last_seq, time.monotonic(), text))
        self.unsent_bytes += len(text)
        self._grew.set()

    def close(self) -> None:
        self._is_closed = True
        self._grew.set()

    async def room(self, max_bytes: int) -> None:
        while self.unsent_bytes > max_bytes:
            self._shrank.clear()
            await self._shrank.wait()

    async def take(self) -> str | None:
        """The next frame to send, or None after the last."""
        while not self._unsent:
            if self._is_closed:
                return None
            self._grew.clear()
            await self._grew.wait()
        frame = self._unsent.popleft()
        self.unsent_bytes -= len(frame.text)
        self._shrank.set()
        if self._keeps_replay:
            self._sent.append(frame)
            self._sent_bytes += len(frame.text)
            while self._sent and (
                self._sent_bytes > REPLAY_BYTES
                or self._sent[0].made_at_s < frame.made_at_s - REPLAY_S
            ):
                self._sent_bytes -= len(self._sent.popleft().text)
        return frame.text

    def acknowledge(self, seq: int) -> None:
        while self._sent and self._sent[0].seq <= seq:
            self._sent_bytes -= len(self._sent.popleft().text)

    def can_replay_after(self, seq: int) -> bool:
        last_sent_seq = self.last_seq - len(self._unsent)
        return last_sent_seq - len(self._sent) <= seq <= last_sent_seq

    def replay_after(self, seq: int) -> None:
        while self._sent and self._sent[-1].seq > seq:
            frame = self._sent.pop()
            self._sent_bytes -= len(frame.text)
            self._unsent.appendleft(frame)
            self.unsent_bytes += len(frame.text)
