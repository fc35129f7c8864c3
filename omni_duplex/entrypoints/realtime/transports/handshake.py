"""From an accepted socket to a session: a new one, or one that is resumed."""

import asyncio
import time
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Refused
from omni_duplex.core.token_bucket import TokenBucket
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.realtime.protocol import requests
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.objects import Json, session_object
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.realtime.transports.send_queue import unnumbered
from omni_duplex.entrypoints.realtime.transports.websocket import (
    WebSocketTransport,
    close,
    receive_event,
    send_text,
)

_CLOSE_CODES = {"resource_exhausted": 1013, "server_error": 1011}
_POLICY_VIOLATION = 1008
# Each handshake takes milliseconds from the sessions, so a storm of retries has to be slowed.
_REFUSALS_PER_S, _REFUSALS_AT_ONCE, _MAX_REFUSAL_DELAY_S = 30, 256, 5


class Handshakes:
    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._service = sessions.service
        self._refusals = TokenBucket(_REFUSALS_PER_S, _REFUSALS_AT_ONCE)

    async def serve(self, websocket: WebSocket) -> None:
        await websocket.accept()
        query = websocket.query_params
        waits = query.get("autostart", "").lower() in ("0", "false") or query.get("resume") == "1"
        with suppress(WebSocketDisconnect):
            try:
                config = Config.default(self._service, Dialect.of(websocket), query.get("model"))
                await (self._serve_first_message if waits else self._open)(websocket, config)
            except Refused as refusal:
                await self._turn_away(websocket, refusal)

    async def _serve_first_message(self, websocket: WebSocket, default: Config) -> None:
        """A bad message can be sent again until the time is up. No slot is held meanwhile."""
        timeout_s = self._service.limits.configure_timeout_s
        deadline_s = asyncio.get_running_loop().time() + timeout_s
        while True:
            event: Json = {}
            try:
                async with asyncio.timeout_at(deadline_s):
                    event = await receive_event(websocket)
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
            connection.client_events.describe("session.updated")
        with self._service.in_use():
            await transport.serve(websocket, connection)

    async def _resume(self, websocket: WebSocket, event: Json, dialect: Dialect) -> None:
        if dialect is not Dialect.DUPLEX or not self._service.limits.resume_grace_s:
            raise Refused("unsupported_session_resume", "Sessions here cannot be resumed.")
        resume = parse(requests.SessionResume, event)
        message = "No session with this id and token is waiting; it may have expired."
        connection = self._sessions.find(resume.session_id)
        transport = connection.transport if connection else None
        if not (isinstance(transport, WebSocketTransport) and transport.takes(resume.resume_token)):
            raise Refused("invalid_resume_token", message, "resume_token")
        async with transport.handling:
            pass  # from here to `serve` nothing awaits, so the old socket begins no other event
        if not (connection and connection.is_open):
            raise Refused("invalid_resume_token", message, "resume_token")
        if not transport.queue.can_replay_after(resume.last_received_server_event_seq):
            resync = {"type": "session.resync_required", "session_id": connection.id}
            await send_text(websocket, unnumbered(resync | {"reason": "events_not_kept"}))
            await close(websocket, 1000, "resync_required")
            return
        connection.resume()
        transport.queue.replay_after(resume.last_received_server_event_seq)
        resumed = {
            "type": "session.resumed",
            "session_id": connection.id,
            **transport.credentials,
            "session": session_object(connection.id, connection.client_events.config),
        }
        with self._service.in_use():
            await transport.serve(websocket, connection, unnumbered(resumed))

    async def _refuse(self, websocket: WebSocket, refusal: Refused, event: Json) -> None:
        error = error_event(refusal, self._service.metrics, event.get("event_id"))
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
