"""From an accepted socket to a session: a new one, or one that is resumed."""

import asyncio
import hmac
import logging
import time
from contextlib import ExitStack, suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.core.token_bucket import TokenBucket
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.realtime.connection import DISCONNECTED, Connection, close, send_text
from omni_duplex.entrypoints.realtime.protocol import requests
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.objects import Json, session_object
from omni_duplex.entrypoints.realtime.protocol.server_events import error_event
from omni_duplex.entrypoints.realtime.transports.send_queue import unnumbered
from omni_duplex.entrypoints.service import Service

logger = logging.getLogger(__name__)

_CLOSE_CODES = {"resource_exhausted": 1013, "server_error": 1011}
_POLICY_VIOLATION = 1008
# Each handshake takes milliseconds from the sessions, so a storm of retries has to be slowed.
_REFUSALS_PER_S, _REFUSALS_AT_ONCE, _MAX_REFUSAL_DELAY_S = 30, 256, 5


class SessionManager:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._refusals = TokenBucket(_REFUSALS_PER_S, _REFUSALS_AT_ONCE)
        self._sessions: dict[str, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, websocket: WebSocket) -> None:
        await websocket.accept()
        query = websocket.query_params
        config = Config.default(self._service, Dialect.of(websocket), query.get("model"))
        with suppress(WebSocketDisconnect):
            if query.get("autostart", "").lower() in ("0", "false") or query.get("resume") == "1":
                await self._serve_first_message(websocket, config)
                return
            try:
                connection = await self._open(config)
            except Refused as refusal:
                await self._turn_away(websocket, refusal)
            else:
                await connection.attach(websocket)

    async def _serve_first_message(self, websocket: WebSocket, default: Config) -> None:
        """A bad message can be sent again until the time is up. No slot is held meanwhile."""
        timeout_s = self._service.limits.configure_timeout_s
        deadline_s = asyncio.get_running_loop().time() + timeout_s
        while True:
            event: Json = {}
            try:
                async with asyncio.timeout_at(deadline_s):
                    event = await requests.receive_event(websocket)
                if event.get("type") == "session.resume":
                    return await self._resume(websocket, event, default.dialect)
                connection = await self._open_configured(event, default)
            except TimeoutError:
                late = Refused("config_timeout", f"No session.update came within {timeout_s:g} s.")
                return await self._turn_away(websocket, late)
            except Refused as refusal:
                if refusal.code in _CLOSE_CODES:
                    return await self._turn_away(websocket, refusal, event)
                await self._refuse(websocket, refusal, event)
            else:
                connection.client_events.describe("session.updated")
                return await connection.attach(websocket)

    async def _open_configured(self, event: Json, default: Config) -> Connection:
        if event.get("type") != "session.update":
            message = "With autostart=0 the first message is session.update or session.resume."
            raise Refused("session_not_open", message, "type")
        session = parse(requests.SessionUpdate, event).session
        return await self._open(await default.updated(session))

    async def _open(self, config: Config) -> Connection:
        while True:
            try:
                return await self._admit(config)
            except Exhausted:
                # A session that is ending, or whose client may never return, yields its slot.
                held = [each for each in self._sessions.values() if not each.released.is_set()]
                leaving = [each for each in held if each.close_reason]
                leaving += [each for each in held if each.parked_since_s is not None]
                if not leaving:
                    raise
                leaving[0].end(DISCONNECTED)
                await leaving[0].released.wait()

    async def _admit(self, config: Config) -> Connection:
        with ExitStack() as slot:
            slot.enter_context(self._service.admit("session"))
            try:
                conversation = await self._service.model.open(config.settings)
            except Refused:
                raise
            except Exception as error:
                logger.exception("the model failed to open a session")
                raise Refused("server_error", "The server failed; its log says why.") from error
            connection = Connection(conversation, config, slot.pop_all())
        self._sessions[connection.id] = connection
        task = asyncio.create_task(connection.run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._sessions.pop(connection.id))
        token = {"resume_token": connection.resume_token} if connection.resume_token else {}
        connection.client_events.describe("session.created", **token)
        return connection

    async def _resume(self, websocket: WebSocket, event: Json, dialect: Dialect) -> None:
        if dialect is not Dialect.DUPLEX or not self._service.limits.resume_grace_s:
            raise Refused("unsupported_session_resume", "Sessions here cannot be resumed.")
        resume = parse(requests.SessionResume, event)
        connection = self._sessions.get(resume.session_id)
        token = connection.resume_token if connection and not connection.close_reason else None
        if not (
            connection
            and token
            and hmac.compare_digest(token.encode(), resume.resume_token.encode())
        ):
            message = "No session with this id and token is waiting; it may have expired."
            raise Refused("invalid_resume_token", message, "resume_token")
        async with connection.handling:
            pass  # from here to `attach` nothing awaits, so the old socket begins no other event
        if connection.close_reason or not connection.send_queue.can_replay_after(
            resume.last_received_server_event_seq
        ):
            resync = {"type": "session.resync_required", "session_id": connection.id}
            await send_text(websocket, unnumbered(resync | {"reason": "events_not_kept"}))
            await close(websocket, 1000, "resync_required")
            return
        logger.info("%s: resumed", connection.id)
        connection.send_queue.replay_after(resume.last_received_server_event_seq)
        resumed = {
            "type": "session.resumed",
            "session_id": connection.id,
            "resume_token": token,
            "session": session_object(connection.id, connection.client_events.config),
        }
        await connection.attach(websocket, unnumbered(resumed))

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
