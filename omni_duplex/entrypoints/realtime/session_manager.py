"""Admits realtime sessions and finds them again, for every route and transport."""

import asyncio
import logging
from contextlib import ExitStack

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.entrypoints.api_keys import Caller
from omni_duplex.entrypoints.realtime.connection import Connection, Phase, Translator
from omni_duplex.entrypoints.realtime.protocol.client_events import ClientEvents
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.transports.base import DISCONNECTED, Transport
from omni_duplex.entrypoints.service import Service, Work

logger = logging.getLogger(__name__)


class SessionManager:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._connections: dict[str, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, session_id: str) -> Connection | None:
        return self._connections.get(session_id)

    def find_for(self, caller: Caller, session_id: str, is_live: bool) -> Connection:
        """An open session of that protocol, which the caller's key opened."""
        found = self.find(session_id)
        is_theirs = found and found.is_open and found.key_name == caller.key_name
        if found and is_theirs and (found.translation.config.dialect is Dialect.LIVE) == is_live:
            return found
        raise Refused("session_not_found", "This key has no open session with that id here.")

    async def open(
        self, config: Config, transport: Transport, translator: Translator = ClientEvents
    ) -> Connection:
        """A running session that has sent its first event, or `Refused`."""
        while True:
            try:
                return await self._admit(config, transport, translator)
            except Exhausted:
                # A session that is ending, or whose client may never return, yields its slot.
                held = list(self._connections.values())
                if self.service.is_at_quota(config.caller):
                    held = [each for each in held if each.key_name == config.caller.key_name]
                elif config.transcribes_only:
                    raise
                phases = Phase.ENDING, Phase.SUSPENDED
                leaving = next((each for at in phases for each in held if each.phase is at), None)
                if leaving is None:
                    raise
                leaving.end(DISCONNECTED)
                await leaving.released.wait()

    async def _admit(
        self, config: Config, transport: Transport, translator: Translator
    ) -> Connection:
        with ExitStack() as slot:
            work: Work = "transcription session" if config.transcribes_only else "session"
            slot.enter_context(self.service.admit_session(config.caller, work))
            try:
                conversation = await config.facet.open(config.settings)
            except Refused:
                raise
            except Exception as error:
                logger.exception("the model failed to open a session")
                raise Refused("server_error", "The server failed; its log says why.") from error
            connection = Connection(
                conversation, config, transport, translator, held := ExitStack()
            )
            try:
                connection.translation.begin()
            except BaseException:
                await conversation.close()
                raise
            held.push(slot.pop_all())
        self._connections[connection.id] = connection
        task = asyncio.create_task(connection.run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._connections.pop(connection.id))
        return connection
