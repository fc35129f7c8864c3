"""A session's life: from its slot to its last event, across the sockets that it is resumed on.

Four tasks run it. The pump takes the model's outputs, the reader a socket's events, the writer
empties the outbox, and `run` watches the clock. Only the writer ever waits for the client; behind
a full outbox the pump stops asking, which pauses this session's share of the model and no other.
"""

import asyncio
import logging
import secrets
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import new_id
from omni_duplex.core.model import Conversation
from omni_duplex.core.outputs import Ending
from omni_duplex.core.session import Session
from omni_duplex.entrypoints.realtime.protocol.client_events import ClientEvents
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.requests import receive_event
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.transports.send_queue import SendQueue

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5
_READER_HEADROOM = 3  # only replies to a client's own events pause reading, so it can cancel


@dataclass(frozen=True)
class CloseReason:
    reason: str
    close_code: int
    message: str


CLOSED = CloseReason("client_closed", 1000, "The client closed the session.")
DISCONNECTED = CloseReason("disconnected", 1000, "The client went away.")
_IDLE = CloseReason("idle_timeout", 1000, "The session was idle for too long.")
_EXPIRED = CloseReason("session_expired", 1000, "The session reached its maximum length.")
_SLOW_READER = CloseReason("slow_reader", 1008, "The client stopped reading its events.")
_SHUTDOWN = CloseReason("server_shutdown", 1001, "The server is shutting down.")
_FAILED = CloseReason("server_error", 1011, "The session failed; the server's log says why.")


class Connection:
    def __init__(self, conversation: Conversation, config: Config, slot: ExitStack) -> None:
        self.id = new_id("sess")
        self._is_duplex = config.dialect is Dialect.DUPLEX
        self._service = service = config.service
        self._limits = service.limits
        is_resumable = self._is_duplex and self._limits.resume_grace_s > 0
        self.resume_token = secrets.token_urlsafe(24) if is_resumable else None
        self.send_queue = SendQueue(keeps_replay=is_resumable)
        self.close_reason: CloseReason | None = None
        self.parked_since_s: float | None = None
        self.released = asyncio.Event()  # its slot and its memory are free
        # Held while a client event is carried out, so that a resume never cuts one short.
        self.handling = asyncio.Lock()
        self._conversation = conversation
        self._slot = slot
        self._session = Session(conversation, config.settings, self._limits.max_input_buffer_s)
        self.client_events = ClientEvents(self.id, self._session, config, self.send_queue)
        self._opened_s = self._last_traffic_s = time.monotonic()
        self._sending_since_s: float | None = None
        self._pumped_bytes = 0  # the backlog after the model's last output
        self._ending = asyncio.Event()
        self._connected = asyncio.Event()
        self._socket_tasks: tuple[asyncio.Task[None], ...] = ()  # the reader, then the writer

    def end(self, close_reason: CloseReason) -> None:
        if self.close_reason is None:
            self.close_reason = close_reason
            self._ending.set()
            for reader in self._socket_tasks[:1]:
                reader.cancel()

    async def run(self) -> None:
        logger.info("%s: opened (%s)", self.id, self.client_events.config.dialect.value)
        pump = asyncio.create_task(self._pump())
        try:
            while self.close_reason is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_INTERVAL_S):
                        await self._ending.wait()
                if close_reason := self._overdue():
                    self.end(close_reason)
        finally:
            pump.cancel()
            await self._release(pump, self.close_reason or _SHUTDOWN)

    async def attach(self, websocket: WebSocket, greeting: str | None = None) -> None:
        """Serve this socket until it closes, the session ends, or another socket takes over."""
        for task in self._socket_tasks:
            task.cancel()
        self._unpark()
        self._connected.set()
        self._last_traffic_s = time.monotonic()
        reader = asyncio.create_task(self._read(websocket))
        writer = asyncio.create_task(self._write(websocket, greeting))
        self._socket_tasks = tasks = (reader, writer)
        try:
            with self._service.in_use():
                await asyncio.wait([reader])
                if self.close_reason and self.close_reason is not DISCONNECTED:
                    await asyncio.wait([writer], timeout=self._limits.send_timeout_s)
        finally:
            reader.cancel()
            writer.cancel()
            if self._socket_tasks is tasks:
                self._socket_tasks = ()
                self._park()

    def _overdue(self) -> CloseReason | None:
        now_s, limits, service = time.monotonic(), self._limits, self._service
        is_responding = self._session.is_responding and self.parked_since_s is None
        if not service.model.healthy:
            return _FAILED
        if service.stopping.is_set() or (service.draining.is_set() and not is_responding):
            return _SHUTDOWN
        if now_s - self._opened_s > limits.max_session_s:
            return _EXPIRED
        if self.parked_since_s is not None:
            return DISCONNECTED if now_s - self.parked_since_s > limits.resume_grace_s else None
        if self._sending_since_s is not None:
            return _SLOW_READER if now_s - self._sending_since_s > limits.send_timeout_s else None
        idle_limit_s = (
            limits.idle_timeout_s if is_responding else self.client_events.config.idle_timeout_s
        )
        return _IDLE if now_s - self._last_traffic_s > idle_limit_s else None

    async def _pump(self) -> None:
        try:
            while True:
                await self.send_queue.room(self._limits.max_output_buffer_bytes)
                await self._connected.wait()
                self.client_events.observe(await self._conversation.next_output())
                self._pumped_bytes = self.send_queue.unsent_bytes
        except Refused as refusal:
            self.end(CloseReason(refusal.code, 1011, refusal.message))
        except Exception:
            logger.exception("%s: the model failed", self.id)
            self.end(_FAILED)

    async def _read(self, websocket: WebSocket) -> None:
        try:
            while self.close_reason is None:
                headroom_bytes = _READER_HEADROOM * self._limits.max_output_buffer_bytes
                await self.send_queue.room(self._pumped_bytes + headroom_bytes)
                event = {}
                try:
                    event = await receive_event(websocket)
                    async with self.handling:
                        await self.client_events.handle(event)
                except Refused as refusal:
                    logger.debug("%s: refused an event: %s", self.id, refusal.code)
                    self.send_queue.put(
                        error_event(refusal, self._service.metrics, event.get("event_id"))
                    )
                self._last_traffic_s = time.monotonic()
                if self.client_events.asks_to_close:
                    self.end(CLOSED)
        except WebSocketDisconnect:
            pass  # `attach` ends the session, or keeps it for a resume
        except Exception:
            logger.exception("%s: an event could not be handled", self.id)
            self.end(_FAILED)

    async def _write(self, websocket: WebSocket, greeting: str | None) -> None:
        text = greeting or await self.send_queue.take()
        is_open = True
        while text is not None:
            self._sending_since_s = time.monotonic()
            try:
                is_open = is_open and await send_text(websocket, text)
            finally:
                self._sending_since_s = None
            self._last_traffic_s = time.monotonic()
            text = await self.send_queue.take()
        if is_open and self.close_reason:
            await close(websocket, self.close_reason.close_code, self.close_reason.reason)

    def _park(self) -> None:
        self._connected.clear()
        if self.resume_token is None or self.close_reason:
            self.end(DISCONNECTED)
            return
        logger.info("%s: connection lost; it can be resumed", self.id)
        self.parked_since_s = time.monotonic()
        self._service.metrics.sessions_active.dec()
        self._service.metrics.sessions_parked.inc()

    def _unpark(self) -> None:
        if self.parked_since_s is not None:
            self.parked_since_s = None
            self._service.metrics.sessions_active.inc()
            self._service.metrics.sessions_parked.dec()

    async def _release(self, pump: asyncio.Task[None], close_reason: CloseReason) -> None:
        """The last event comes after the slot is free, so its reader can reconnect at once."""
        try:
            try:
                has_left = close_reason in (CLOSED, DISCONNECTED)
                ending = Ending.CLIENT_CANCELLED if has_left else Ending.FAILED
                self.client_events.tell(self._session.end_responses(ending, close_reason.message))
            finally:
                await asyncio.wait([pump])
                await self._conversation.close()
        except Exception:
            logger.exception("%s: the model failed to close the session", self.id)
        finally:
            self._unpark()
            self._slot.close()
            self.released.set()
            self._say(close_reason)
            self._service.metrics.sessions_closed.labels(close_reason.reason).inc()
            lasted_s = time.monotonic() - self._opened_s
            logger.info("%s: closed after %.1f s (%s)", self.id, lasted_s, close_reason.reason)

    def _say(self, close_reason: CloseReason) -> None:
        has_expired = close_reason in (_IDLE, _EXPIRED)
        if close_reason not in (CLOSED, DISCONNECTED) and not (has_expired and self._is_duplex):
            refusal = Refused(close_reason.reason, close_reason.message)
            self.send_queue.put(error_event(refusal, self._service.metrics))
        if self._is_duplex:
            kind = "session.expired" if has_expired else "session.closed"
            reason = (
                "client_close" if close_reason is CLOSED else close_reason.reason
            )  # vllm-omni's word
            self.send_queue.put({"type": kind, "session_id": self.id, "reason": reason})
        self.send_queue.close()


async def send_text(websocket: WebSocket, text: str) -> bool:
    """False if the socket has closed, which its reader is about to learn with the close code."""
    try:
        await websocket.send_text(text)
    except (WebSocketDisconnect, RuntimeError):
        return False
    return True


async def close(websocket: WebSocket, code: int, reason: str) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        await websocket.close(code, reason)
