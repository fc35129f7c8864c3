"""A session's life, from its slot to its last event, on any transport.

The pump takes the model's outputs, `run` watches the clock, and where the server paces the audio
a third task plays it. Behind a transport that is not writable the pump stops asking, which pauses
this session's share of the model and no other.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import TypeAlias

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.core.model import Conversation
from omni_duplex.core.outputs import Ending
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.phases import Phases
from omni_duplex.core.session import Session
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.objects import Json
from omni_duplex.entrypoints.realtime.protocol.translation import Translation
from omni_duplex.entrypoints.realtime.transports.base import (
    CLOSED,
    DISCONNECTED,
    EXPIRED,
    FAILED,
    IDLE,
    LEFT,
    SHUTDOWN,
    SLOW_READER,
    CloseReason,
    Links,
    Transport,
)

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5
_MAX_PLAYOUT_S = 120  # for a model that does not keep to its settings' `max_lead_s`
_MAX_CATCH_UP_S = 0.2  # a longer stall is skipped: a burst would stay in the listener's buffer
_MAX_SIDEBANDS = 4

Translator: TypeAlias = Callable[[str, Session, Config, Links], Translation]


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
        self,
        conversation: Conversation,
        config: Config,
        transport: Transport,
        translator: Translator,
        slot: ExitStack,
    ) -> None:
        self.id = config.session_id
        self.transport = transport
        self.key_name = config.caller.key_name
        self.close_reason: CloseReason | None = None
        self.released = asyncio.Event()  # its slot and its memory are free
        self._phases = Phases(_TRANSITIONS, Phase.CONNECTED)
        self._service = config.service
        self._limits = config.service.limits
        self._slot = slot
        self._links = Links(transport)
        self._translator = translator
        self._bind(conversation, config)
        self._tasks: list[asyncio.Task[None]] = []  # the pump first
        self._handling = asyncio.Lock()  # events of the caller and of sidebands take turns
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
        async with self._handling:
            with self._receiving(event.get("event_id")):
                await self.translation.handle(event)
                if config := self.translation.asks_to_reopen:
                    await self._reopen(config)
        if self.translation.asks_to_close:
            self.end(CLOSED)

    def receive_audio(self, samples: Samples, rate_hz: int) -> None:
        """A packet from an audio track."""
        if self.is_open:
            with self._receiving(None):
                self.translation.hear_track(samples, rate_hz)

    def refuse(self, refusal: Refused, event_id: object = None) -> None:
        logger.debug("%s: refused an event: %s", self.id, refusal.code)
        self.translation.refuse(refusal, event_id)

    @contextmanager
    def attached(self, sideband: Transport) -> Iterator[None]:
        if len(self._links.sidebands) >= _MAX_SIDEBANDS:
            raise Exhausted(f"A session has at most {_MAX_SIDEBANDS} sidebands.")
        self._links.sidebands.append(sideband)
        self.translation.greet(sideband)
        try:
            yield
        finally:
            self._links.sidebands.remove(sideband)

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
            self._links.stop_reading()

    async def run(self) -> None:
        config = self.translation.config
        protocol = config.dialect.value + " over WebRTC" * config.has_track
        logger.info("%s: opened (%s) with the API key %s", self.id, protocol, self.key_name)
        self._tasks.append(asyncio.create_task(self._guarded(self._pump)))
        if config.is_paced:
            self._tasks.append(asyncio.create_task(self._guarded(self._play)))
        try:
            while self.is_open:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_INTERVAL_S):
                        await self._ending.wait()
                if reason := self._overdue():
                    self.end(reason)
        finally:
            self.end(SHUTDOWN)
            tasks, self._tasks = self._tasks, []  # their tracebacks lead back here
            for task in tasks:
                task.cancel()
            await self._release(tasks, self.close_reason or SHUTDOWN)

    def _bind(self, conversation: Conversation, config: Config) -> None:
        self._conversation = conversation
        self._session = Session(conversation, config.settings, self._limits.max_input_buffer_s)
        self.translation = self._translator(self.id, self._session, config, self._links)

    async def _reopen(self, config: Config) -> None:
        """Go on as another type of session, in the same slot, and free the old one's memory."""
        self.translation.asks_to_reopen = None
        old, new = self._conversation, await config.facet.open(config.settings)
        self.translation.tell(self._session.end_responses(Ending.CLIENT_CANCELLED))
        self._bind(new, config)
        if self._tasks:
            self._tasks[0].cancel()
            self._tasks[0] = asyncio.create_task(self._guarded(self._pump))
        await asyncio.shield(old.close())
        self.translation.describe("session.updated")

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
            self.end(FAILED)
        self._last_heard_s = time.monotonic()

    def _overdue(self) -> CloseReason | None:
        now_s, limits, service = time.monotonic(), self._limits, self._service
        translation = self.translation
        is_responding = translation.is_speaking and self.phase is Phase.CONNECTED
        if not service.model.healthy:
            return FAILED
        if service.stopping.is_set() or (service.draining.is_set() and not is_responding):
            return SHUTDOWN
        if now_s - self._opened_s > limits.max_session_s:
            return EXPIRED
        if self.phase is Phase.SUSPENDED:
            return DISCONNECTED if now_s - self._last_heard_s > limits.resume_grace_s else None
        if (stalled_s := self.transport.stalled_since_s) is not None:
            return SLOW_READER if now_s - stalled_s > limits.send_timeout_s else None
        chosen_s, is_paced = translation.config.idle_timeout_s, translation.config.is_paced
        last_sent_s = translation.last_played_s if is_paced else self.transport.last_sent_s
        idle_s = now_s - max(self._last_heard_s, last_sent_s)
        return IDLE if idle_s > (limits.idle_timeout_s if is_responding else chosen_s) else None

    async def _pump(self) -> None:
        while True:
            await self.transport.writable()
            await self._connected.wait()
            while self.translation.playout.buffered_samples > _MAX_PLAYOUT_S * OUTPUT_RATE_HZ:  # noqa: ASYNC110
                await asyncio.sleep(_WATCH_INTERVAL_S)
            output = await self._conversation.next_output()
            self.translation.turns.note_output(output)
            self.translation.tell(self._session.observe(output))

    async def _play(self) -> None:
        await self.transport.writable()
        packet_s, began_s = self.transport.packet_s, time.monotonic()
        index = 0
        while True:
            await self.transport.writable()
            if (late_s := time.monotonic() - began_s - index * packet_s) > _MAX_CATCH_UP_S:
                index += int(late_s / packet_s)
            self.translation.tick(index * packet_s, packet_s)
            index += 1
            await asyncio.sleep(began_s + index * packet_s - time.monotonic())

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Refused as refusal:
            self.end(CloseReason(refusal.code, refusal.message))
        except Exception:
            logger.exception("%s: the model failed", self.id)
            self.end(FAILED)

    async def _release(self, tasks: list[asyncio.Task[None]], reason: CloseReason) -> None:
        """The last event comes after the slot is free, so its reader can reconnect at once."""
        try:
            try:
                # A response that lasts as long as its session has not failed by ending with it.
                is_endless = self.translation.config.is_continuous and reason is not FAILED
                unfinished = Ending.COMPLETED if is_endless else Ending.FAILED
                ending = Ending.CLIENT_CANCELLED if reason in LEFT else unfinished
                self.translation.tell(self._session.end_responses(ending, reason.message))
            finally:
                await asyncio.wait(tasks)
                await self._conversation.close()
        except Exception:
            logger.exception("%s: the model failed to close the session", self.id)
        finally:
            self._advance("release")
            self._slot.close()
            self.released.set()
            self.translation.finish(reason)
            self._links.close(reason)
            self._service.metrics.sessions_closed.labels(reason.code).inc()
            lasted_s = time.monotonic() - self._opened_s
            logger.info("%s: closed after %.1f s (%s)", self.id, lasted_s, reason.code)
