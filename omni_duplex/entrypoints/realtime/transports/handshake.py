"""From an accepted socket to a session: a new one, one that is resumed, or one to attach to."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.core.token_bucket import TokenBucket
from omni_duplex.entrypoints.access import caller_of
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.realtime.protocol import requests
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.live.events import LiveEvents, live_error
from omni_duplex.entrypoints.realtime.protocol.live.setup import read_start, refuse_feature
from omni_duplex.entrypoints.realtime.protocol.objects import Json, session_object
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.realtime.transports.send_queue import unnumbered
from omni_duplex.entrypoints.realtime.transports.websocket import (
    Sideband,
    WebSocketTransport,
    close,
    receive_event,
    send_text,
)

_CLOSE_CODES = {"resource_exhausted": 1013, "server_error": 1011}
_POLICY_VIOLATION = 1008
# Each handshake takes milliseconds from the sessions, so a storm of retries has to be slowed.
_REFUSALS_PER_S, _REFUSALS_AT_ONCE, _MAX_REFUSAL_DELAY_S = 30, 256, 5
_MAX_UNSTARTED_SOCKETS = 1024


class Handshakes:
    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._service = sessions.service
        self._refusals = TokenBucket(_REFUSALS_PER_S, _REFUSALS_AT_ONCE)
        self._unstarted_sockets = 0

    async def serve_realtime(self, websocket: WebSocket) -> None:
        query = websocket.query_params
        if "call_id" in query:
            return await self._attach(websocket, query["call_id"], is_live=False)
        waits = query.get("autostart", "").lower() in ("0", "false") or query.get("resume") == "1"
        async with self._accepted(websocket):
            dialect, caller = Dialect.of(websocket), caller_of(websocket)
            only = query.get("intent") == "transcription"
            config = await Config.default(
                self._service, dialect, query.get("model"), caller, False, only
            )
            await (self._serve_first_message if waits else self._open)(websocket, config)
        return None

    async def serve_live(self, websocket: WebSocket) -> None:
        async with self._accepted(websocket):
            default = await Config.default(self._service, Dialect.LIVE, None, caller_of(websocket))
            event = await self._await_start(websocket)
            try:
                config, setup = await read_start(
                    default, parse(requests.SessionUpdate, event).session
                )
                event = {"event_id": event.get("event_id")}  # the rest may be megabytes
                transport = WebSocketTransport(self._service.limits, is_duplex=False)
                translator = partial(LiveEvents, setup=setup, start_event_id=event["event_id"])
                connection = await self._sessions.open(config, transport, translator)
            except Refused as refusal:
                return await self._turn_away(websocket, refusal, event)
            with self._service.in_use():
                await transport.serve(websocket, connection)
        return None

    async def serve_live_sideband(self, websocket: WebSocket, session_id: str) -> None:
        await self._attach(websocket, session_id, is_live=True)

    async def refuse_fork(self, websocket: WebSocket) -> None:
        async with self._accepted(websocket):
            refuse_feature("forks")

    @asynccontextmanager
    async def _accepted(self, websocket: WebSocket) -> AsyncIterator[None]:
        await websocket.accept()
        with suppress(WebSocketDisconnect):
            try:
                yield
            except Refused as refusal:
                await self._turn_away(websocket, refusal)

    async def _attach(self, websocket: WebSocket, session_id: str, is_live: bool) -> None:
        async with self._accepted(websocket):
            connection = self._sessions.find_for(caller_of(websocket), session_id, is_live)
            sideband = Sideband(self._service.limits)
            with connection.attached(sideband), self._service.in_use():
                await sideband.serve(websocket, connection)

    async def _await_start(self, websocket: WebSocket) -> Json:
        """Pipecat connects when its pipeline starts, which may be long before a caller comes."""
        if self._unstarted_sockets >= _MAX_UNSTARTED_SOCKETS:
            raise Exhausted(f"{_MAX_UNSTARTED_SOCKETS} sockets have yet to send session.start.")
        timeout_s = self._service.limits.idle_timeout_s
        self._unstarted_sockets += 1
        try:
            async with asyncio.timeout(timeout_s):
                while (event := await receive_event(websocket.receive)).get(
                    "type"
                ) != "session.start":
                    early = Refused("session_not_open", "The first event is session.start.", "type")
                    await self._refuse(websocket, early, event)
        except TimeoutError:
            raise Refused(
                "config_timeout", f"No session.start came within {timeout_s:g} s."
            ) from None
        finally:
            self._unstarted_sockets -= 1
        return event

    async def _serve_first_message(self, websocket: WebSocket, default: Config) -> None:
        """A bad message can be sent again until the time is up. No slot is held meanwhile."""
        timeout_s = self._service.limits.configure_timeout_s
        deadline_s = asyncio.get_running_loop().time() + timeout_s
        while True:
            event: Json = {}
            try:
                async with asyncio.timeout_at(deadline_s):
                    event = await receive_event(websocket.receive)
                if event.get("type") == "session.resume":
                    return await self._resume(websocket, event, default.dialect)
                if event.get("type") != "session.update":
                    rule = "With autostart=0 the first message is session.update or session.resume."
                    raise Refused("session_not_open", rule, "type")
                config = await default.updated(parse(requests.SessionUpdate, event).session)
                event = {"event_id": event.get("event_id")}  # the rest may be megabytes
                return await self._open(websocket, config, is_update=True)
            except TimeoutError:
                late = f"No session.update came within {timeout_s:g} s."
                raise Refused("config_timeout", late) from None
            except Refused as refusal:
                if refusal.code in _CLOSE_CODES:
                    return await self._turn_away(websocket, refusal, event)
                await self._refuse(websocket, refusal, event)

    async def _open(self, websocket: WebSocket, config: Config, is_update: bool = False) -> None:
        transport = WebSocketTransport(self._service.limits, config.dialect is Dialect.DUPLEX)
        connection = await self._sessions.open(config, transport)
        if is_update:
            connection.translation.describe("session.updated")
        with self._service.in_use():
            await transport.serve(websocket, connection)

    async def _resume(self, websocket: WebSocket, event: Json, dialect: Dialect) -> None:
        if dialect is not Dialect.DUPLEX or not self._service.limits.resume_grace_s:
            raise Refused("unsupported_session_resume", "Sessions here cannot be resumed.")
        resume = parse(requests.SessionResume, event)
        message = "No session with this id and token is waiting; it may have expired."
        connection = self._sessions.find(resume.session_id)
        transport = connection.transport if connection else None
        if isinstance(transport, WebSocketTransport) and transport.takes(resume.resume_token):
            async with transport.handling:
                pass  # from here to `serve` nothing awaits, so the old socket begins no other event
        if not (connection and connection.is_open):
            # Only vllm-omni's clients, which say resume=1, know a code for this case alone.
            knows_it = websocket.query_params.get("resume") == "1"
            code = "session_resume_expired" if knows_it else "invalid_resume_token"
            raise Refused(code, message, "resume_token")
        if not (isinstance(transport, WebSocketTransport) and transport.takes(resume.resume_token)):
            raise Refused("invalid_resume_token", message, "resume_token")
        if not transport.queue.can_replay_after(resume.last_received_server_event_seq):
            resync = {"type": "session.resync_required", "session_id": connection.id}
            await send_text(websocket, unnumbered(resync | {"reason": "events_not_kept"}))
            await close(websocket, 1000, "resync_required")
            return
        connection.resume()
        transport.rotate(resume.resume_token)
        transport.queue.replay_after(resume.last_received_server_event_seq)
        resumed = {
            "type": "session.resumed",
            "session_id": connection.id,
            **transport.credentials,
            "session": session_object(connection.id, connection.translation.config),
        }
        with self._service.in_use():
            await transport.serve(websocket, connection, unnumbered(resumed))

    async def _refuse(self, websocket: WebSocket, refusal: Refused, event: Json) -> None:
        shape = live_error if "/v1/live/" in websocket.url.path else error_event
        error = shape(refusal, self._service.metrics, event.get("event_id"))
        await send_text(websocket, unnumbered(error))

    async def _turn_away(
        self, websocket: WebSocket, refusal: Refused, event: Json | None = None
    ) -> None:
        now_s = time.monotonic()
        delay_s = self._refusals.wait_s(now_s)
        if delay_s < _MAX_REFUSAL_DELAY_S:  # more debt would only outlast the storm
            self._refusals.spend(1, now_s)
        await asyncio.sleep(min(delay_s, _MAX_REFUSAL_DELAY_S))
        await self._refuse(websocket, refusal, event or {})
        await close(websocket, _CLOSE_CODES.get(refusal.code, _POLICY_VIOLATION), refusal.code)
