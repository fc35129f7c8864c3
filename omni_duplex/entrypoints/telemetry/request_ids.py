"""Gives each request and socket an id, for its answer's headers and for the lines that it logs."""

import logging
import re
import time
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_duplex.core.items import new_id

logger = logging.getLogger(__name__)

HEADER = "X-Request-Id"
# Tasks inherit it, so a session keeps the id of the request that opened it.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_USABLE_ID = re.compile(r"[A-Za-z0-9_.:/+=@-]{1,128}")  # cannot forge a field or a line of the log
_ANSWERS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


class RequestIds:
    """ASGI middleware. A client's own id is kept if it is usable, and else replaced."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        offered, began_s = Headers(scope=scope).get(HEADER, ""), time.monotonic()
        chosen = offered if _USABLE_ID.fullmatch(offered) else new_id("req")
        # Never reset: an unhandled error is answered and logged outside all middleware.
        request_id.set(chosen)

        async def sending(message: Message) -> None:
            if message["type"] in _ANSWERS:
                own = HEADER.lower().encode(), chosen.encode()
                message = {**message, "headers": [*message.get("headers", ()), own]}
                logger.debug(
                    "%.16s %.200r answered %d after %.3f s",
                    scope.get("method", "GET"),
                    scope["path"],
                    message.get("status", 101),
                    time.monotonic() - began_s,
                )
            await send(message)

        return await self._app(scope, receive, sending)
