"""Admits realtime sessions and finds them again, for every route and transport."""

import asyncio
import logging
from contextlib import ExitStack

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.entrypoints.realtime.connection import DISCONNECTED, Connection, Phase
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.transports.base import Transport
from omni_duplex.entrypoints.service import Service

logger = logging.getLogger(__name__)


class SessionManager:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._connections: dict[str, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, session_id: str) -> Connection | None:
        return self._connections.get(session_id)

    async def open(self, config: Config, transport: Transport) -> Connection:
        """A running session that has sent `session.created`, or `Refused`."""
        while True:
            try:
                return await self._admit(config, transport)
            except Exhausted:
                # A session that is ending, or whose client may never return, yields its slot.
                held = self._connections.values()
                phases = Phase.ENDING, Phase.SUSPENDED
                leaving = next((each for at in phases for each in held if each.phase is at), None)
                if leaving is None:
                    raise
                leaving.end(DISCONNECTED)
                await leaving.released.wait()

    async def _admit(self, config: Config, transport: Transport) -> Connection:
        with ExitStack() as slot:
            slot.enter_context(self.service.admit("session"))
            try:
                conversation = await self.service.model.conversations.open(config.settings)
            except Refused:
                raise
            except Exception as error:
                logger.exception("the model failed to open a session")
                raise Refused("server_error", "The server failed; its log says why.") from error
            connection = Connection(conversation, config, transport, slot.pop_all())
        self._connections[connection.id] = connection
        task = asyncio.create_task(connection.run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._connections.pop(connection.id))
        connection.client_events.describe("session.created", **transport.credentials)
        return connection
