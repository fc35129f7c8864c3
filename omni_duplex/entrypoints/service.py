"""What every route shares: the model, the limits, the metrics, and who is admitted."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias

from omni_duplex.core.errors import Exhausted
from omni_duplex.core.model import Model
from omni_duplex.entrypoints.api_keys import Caller
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.metrics import Metrics
from omni_duplex.entrypoints.named_voices import NamedVoices

Work: TypeAlias = Literal[
    "session", "transcription session", "speech stream", "HTTP request", "WebRTC call"
]

_LAST_EVENTS_S = 2.0  # for the last events to reach clients after the drain's deadline


class Service:
    def __init__(
        self, model: Model, limits: Limits | None = None, voices_dir: Path | None = None
    ) -> None:
        self.model = model
        self.voices = NamedVoices(model, voices_dir)
        self.limits = limits = limits or Limits()
        self.metrics = metrics = Metrics(model)
        self.draining = asyncio.Event()  # finish what is being said, then close
        self.stopping = asyncio.Event()  # the deadline has passed: close now
        self._slots = {
            "session": (model.max_sessions, metrics.sessions_active),
            "transcription session": (
                limits.max_transcription_sessions,
                metrics.transcription_sessions_active,
            ),
            "speech stream": (limits.max_speech_streams, metrics.speech_streams_active),
            "HTTP request": (limits.max_http_requests, metrics.http_requests_active),
            "WebRTC call": (limits.max_webrtc_calls, metrics.webrtc_calls_active),
        }
        self._admitted: Counter[Work] = Counter()
        self._sessions_by_key: Counter[str] = Counter()
        self._users = 0
        self._unused = asyncio.Event()
        self._unused.set()

    @property
    def status(self) -> Literal["ready", "draining", "failed"]:
        if not self.model.healthy:
            return "failed"
        return "draining" if self.draining.is_set() else "ready"

    @property
    def session_count(self) -> int:
        return self._admitted["session"] + self._admitted["transcription session"]

    @contextmanager
    def admit(self, work: Work) -> Iterator[None]:
        """Hold one slot for the length of the block, or raise `Exhausted` at once."""
        limit, gauge = self._slots[work]
        if self.status != "ready":
            raise Exhausted(f"The server is not taking work ({self.status}). Try again shortly.")
        if self._admitted[work] >= limit:
            raise Exhausted(f"All {limit} {work} slots are in use. Try again shortly.")
        self._admitted[work] += 1
        try:
            with gauge.track_inprogress(), self.in_use():
                yield
        finally:
            self._admitted[work] -= 1

    def is_at_quota(self, caller: Caller) -> bool:
        return self._sessions_by_key[caller.key_name] == caller.max_sessions

    @contextmanager
    def admit_session(self, caller: Caller, work: Work = "session") -> Iterator[None]:
        name = caller.key_name
        if self.is_at_quota(caller):
            raise Exhausted(f"All {caller.max_sessions} sessions of the API key {name} are in use.")
        with (
            self.admit(work),
            self.metrics.key_sessions_active.labels(name).track_inprogress(),
        ):
            self._sessions_by_key[name] += 1
            try:
                yield
            finally:
                self._sessions_by_key[name] -= 1

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make `drain` wait for this block."""
        self._users += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def drain(self) -> None:
        """Stop admission, and return when all admitted work has ended or its time is up."""
        self.draining.set()
        await self._wait_until_unused(self.limits.drain_timeout_s)
        self.stopping.set()
        await self._wait_until_unused(_LAST_EVENTS_S)

    async def _wait_until_unused(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._unused.wait(), timeout_s)
