"""ASGI middleware in front of every `/v1` route: who may call, and how much they may ask."""

import asyncio
from contextlib import ExitStack, suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.entrypoints.access import CALLER, Access
from omni_duplex.entrypoints.errors import error_response
from omni_duplex.entrypoints.pacing import PacedReceive
from omni_duplex.entrypoints.service import Service

__all__ = ["Access", "Guards"]

_SESSION_PATHS = ("/v1/realtime", "/v1/live/sessions")


class Guards:
    """A POST holds its slot here, from before its body is read to the last byte of its answer."""

    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app = app
        self._service = service
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        root = scope.get("root_path", "")
        if not path.startswith(("/v1", f"{root}/v1")):
            return await self._app(scope, receive, send)
        try:
            scope[CALLER] = caller = self._access.check(scope)
        except Refused as refusal:
            return await self._refuse(refusal, scope, receive, send)
        self._service.metrics.key_requests.labels(caller.key_name).inc()
        if scope["type"] == "websocket":
            paced = PacedReceive(receive, self._service, path.endswith(_SESSION_PATHS))
            return await self._app(scope, paced, _selecting_subprotocol(scope, send))
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        try:
            with self._service.in_use(), ExitStack() as slot, suppress(_StoppedReading):
                slot.enter_context(self._service.admit("HTTP request"))
                await self._app(scope, self._bounded(scope, receive), self._timed(send, slot))
        except Exhausted as refusal:
            await self._refuse(refusal, scope, receive, send)
        return None

    async def _refuse(self, refusal: Refused, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.metrics.refusals.labels(refusal.code).inc()
        await error_response(refusal)(scope, receive, send)

    def _bounded(self, scope: Scope, receive: Receive) -> Receive:
        limits = self._service.limits
        declared_bytes = int(Headers(scope=scope).get("content-length", 0))
        deadline: float | None = asyncio.get_running_loop().time() + limits.upload_timeout_s
        received_bytes = 0

        def check(size_bytes: int) -> None:
            if size_bytes > limits.max_upload_bytes:
                raise HTTPException(413, f"A request has at most {limits.max_upload_bytes} bytes.")

        async def bounded() -> Message:
            nonlocal deadline, received_bytes
            check(declared_bytes)
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                late = f"The request body did not arrive within {limits.upload_timeout_s:g} s."
                raise HTTPException(408, late) from None
            received_bytes += len(message.get("body", b""))
            check(received_bytes)
            if not message.get("more_body"):
                deadline = None  # later calls only wait for a disconnect
            return message

        return bounded

    def _timed(self, send: Send, slot: ExitStack) -> Send:
        async def timed(message: Message) -> None:
            try:
                async with asyncio.timeout(self._service.limits.send_timeout_s):
                    await send(message)
            except TimeoutError:
                self._service.metrics.refusals.labels("slow_reader").inc()
                raise _StoppedReading from None
            if message["type"] == "http.response.body" and not message.get("more_body"):
                slot.close()  # the client's next request may come before the handler has returned

        return timed


class _StoppedReading(Exception):
    """The client no longer reads its answer, and loses its slot."""


def _selecting_subprotocol(scope: Scope, send: Send) -> Send:
    """A browser drops a socket that selects none of its subprotocols. Never select the key."""
    if "realtime" not in scope.get("subprotocols", ()):
        return send

    async def selecting(message: Message) -> None:
        is_accept = message["type"] == "websocket.accept"
        await send({**message, "subprotocol": "realtime"} if is_accept else message)

    return selecting
