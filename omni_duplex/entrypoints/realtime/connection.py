"""A session's life, from its slot to its last event, on any transport.

Two tasks run it: the pump takes the model's outputs, and `run` watches the clock. Behind a
transport that is not writable the pump stops asking, which pauses this session's share of the model
and no other.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import new_id
from omni_duplex.core.model import Conversation, Heard
from omni_duplex.core.outputs import Ending
from omni_duplex.core.pcm import Samples
from omni_duplex.core.phases import Phases
from omni_duplex.core.session import Session
from omni_duplex.entrypoints.realtime.protocol.client_events import ClientEvents
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.objects import Json
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.transports.base import CloseReason, Transport

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5

CLOSED = CloseReason("client_closed", "The client closed the session.")
DISCONNECTED = CloseReason("disconnected", "The client went away.")
_IDLE = CloseReason("idle_timeout", "The session was idle for too long.")
_EXPIRED = CloseReason("session_expired", "The session reached its maximum length.")
_SLOW_READER = CloseReason("slow_reader", "The client stopped reading its events.")
_SHUTDOWN = CloseReason("server_shutdown", "The server is shutting down.")
_FAILED = CloseReason("server_error", "The session failed; the server's log says why.")


class Phase(Enum):
    CONNECTED = auto()
    SUSPENDED = auto()  # its link is lost, and the client may come back
    ENDING = auto()  # it has a close reason, and still holds its slot
    CLOSED = auto()


_TRANSITIONS = {
    Phase.CONNECTED: {"suspend": Phase.SUSPENDED, "resume": Phase.CONNECTED, "end": Phase.ENDING},
    Phase.SUSPENDED: {"resume": Phase.CONNECTED, "end": Phase.ENDING},
    Phase.ENDING: {"release": Phase.CLOSED},
    Phase.CLOSED: {},
}


class Connection:
    def __init__(
        self, conversation: Conversation, config: Config, transport: Transport, slot: ExitStack
    ) -> None:
        self.id = new_id("sess")
        self.transport = transport
        self.close_reason: CloseReason | None = None
        self.released = asyncio.Event()  # its slot and its memory are free
        self._phases = Phases(_TRANSITIONS, Phase.CONNECTED)
        self._service = config.service
        self._limits = config.service.limits
        self._conversation = conversation
        self._slot = slot
        self._session = Session(conversation, config.settings, self._limits.max_input_buffer_s)
        self.client_events = ClientEvents(self.id, self._session, config, transport)
        self._opened_s = self._last_heard_s = time.monotonic()
        self._ending = asyncio.Event()
        self._connected = asyncio.Event()
        self._connected.set()

    @property
    def phase(self) -> Phase:
        return self._phases.now

    @property
    def is_open(self) -> bool:
        return self._phases.allows("end")

    async def receive_event(self, event: Json) -> None:
        with self._receiving(event.get("event_id")):
            await self.client_events.handle(event)
        if self.client_events.asks_to_close:
            self.end(CLOSED)

    async def receive_audio(self, samples: Samples, rate_hz: int) -> None:
        """From an audio track. It is an append without hints."""
        with self._receiving(None):
            await self.client_events.hear(Heard(samples), rate_hz)

    def refuse(self, refusal: Refused, event_id: object = None) -> None:
        logger.debug("%s: refused an event: %s", self.id, refusal.code)
        self.transport.send_event(error_event(refusal, self._service.metrics, event_id))

    def suspend(self) -> None:
        logger.info("%s: connection lost; it can be resumed", self.id)
        self._advance("suspend")

    def resume(self) -> None:
        logger.info("%s: resumed", self.id)
        self._advance("resume")

    def end(self, reason: CloseReason) -> None:
        """The first reason counts."""
        if self.is_open:
            self._advance("end")
            self.close_reason = reason
            self._ending.set()
            self.transport.stop_reading()

    async def run(self) -> None:
        logger.info("%s: opened (%s)", self.id, self.client_events.config.dialect.value)
        pump = asyncio.create_task(self._pump())
        try:
            while self.is_open:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_INTERVAL_S):
                        await self._ending.wait()
                if reason := self._overdue():
                    self.end(reason)
        finally:
            self.end(_SHUTDOWN)
            pump.cancel()
            await self._release(pump, self.close_reason or _SHUTDOWN)

    def _advance(self, cause: str) -> None:
        was_suspended = self.phase is Phase.SUSPENDED
        self._phases.advance(cause)
        change = (self.phase is Phase.SUSPENDED) - was_suspended
        self._service.metrics.sessions_parked.inc(change)
        self._service.metrics.sessions_active.dec(change)
        self._last_heard_s = time.monotonic()
        if self.phase is Phase.CONNECTED:
            self._connected.set()
        else:
            self._connected.clear()

    @contextmanager
    def _receiving(self, event_id: object) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self.refuse(refusal, event_id)
        except Exception:
            logger.exception("%s: an event could not be handled", self.id)
            self.end(_FAILED)
        self._last_heard_s = time.monotonic()

    def _overdue(self) -> CloseReason | None:
        now_s, limits, service = time.monotonic(), self._limits, self._service
        is_responding = self._session.is_responding and self.phase is Phase.CONNECTED
        if not service.model.healthy:
            return _FAILED
        if service.stopping.is_set() or (service.draining.is_set() and not is_responding):
            return _SHUTDOWN
        if now_s - self._opened_s > limits.max_session_s:
            return _EXPIRED
        if self.phase is Phase.SUSPENDED:
            return DISCONNECTED if now_s - self._last_heard_s > limits.resume_grace_s else None
        if (stalled_s := self.transport.stalled_since_s) is not None:
            return _SLOW_READER if now_s - stalled_s > limits.send_timeout_s else None
        chosen_s = self.client_events.config.idle_timeout_s
        idle_s = now_s - max(self._last_heard_s, self.transport.last_sent_s)
        return _IDLE if idle_s > (limits.idle_timeout_s if is_responding else chosen_s) else None

    async def _pump(self) -> None:
        try:
            while True:
                await self.transport.writable()
                await self._connected.wait()
                output = await self._conversation.next_output()
                self.client_events.tell(self._session.observe(output))
        except Refused as refusal:
            self.end(CloseReason(refusal.code, refusal.message))
        except Exception:
            logger.exception("%s: the model failed", self.id)
            self.end(_FAILED)

    async def _release(self, pump: asyncio.Task[None], reason: CloseReason) -> None:
        """The last event comes after the slot is free, so its reader can reconnect at once."""
        try:
            try:
                has_left = reason in (CLOSED, DISCONNECTED)
                ending = Ending.CLIENT_CANCELLED if has_left else Ending.FAILED
                self.client_events.tell(self._session.end_responses(ending, reason.message))
            finally:
                await asyncio.wait([pump])
                await self._conversation.close()
        except Exception:
            logger.exception("%s: the model failed to close the session", self.id)
        finally:
            self._advance("release")
            self._slot.close()
            self.released.set()
            self._send_last_events(reason)
            self._service.metrics.sessions_closed.labels(reason.code).inc()
            lasted_s = time.monotonic() - self._opened_s
            logger.info("%s: closed after %.1f s (%s)", self.id, lasted_s, reason.code)

    def _send_last_events(self, reason: CloseReason) -> None:
        is_duplex = self.client_events.config.dialect is Dialect.DUPLEX
        has_expired = reason in (_IDLE, _EXPIRED)
        if reason not in (CLOSED, DISCONNECTED) and not (has_expired and is_duplex):
            self.refuse(Refused(reason.code, reason.message))
        if is_duplex:
            kind = "session.expired" if has_expired else "session.closed"
            code = "client_close" if reason is CLOSED else reason.code  # vllm-omni's word
            self.transport.send_event({"type": kind, "session_id": self.id, "reason": code})
        self.transport.close(reason)
