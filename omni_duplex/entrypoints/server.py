"""Runs the app under uvicorn, and drains it before the sockets close."""

import asyncio
import faulthandler
import ipaddress
import logging
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import uvicorn
from fastapi.responses import JSONResponse

from omni_duplex.core.errors import Exhausted, SetupError
from omni_duplex.entrypoints.app import create_app
from omni_duplex.entrypoints.errors import error_fields
from omni_duplex.entrypoints.guards import Access
from omni_duplex.entrypoints.ice_options import IceOptions
from omni_duplex.entrypoints.service import Service

logger = logging.getLogger(__name__)

_EXIT_MARGIN_S = 9  # supervisors are told to allow 10 s after the drain
_UVICORN_OPTIONS: dict[str, Any] = {
    "ws": "websockets-sansio",
    "lifespan": "off",
    "log_config": None,
    "log_level": "warning",
    "access_log": False,
    "timeout_graceful_shutdown": 1,
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's delay off only on sockets that name their protocol.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Choose another address with --host or --port."
        ) from None
    return listener


@contextmanager
def answering_not_ready(listener: socket.socket) -> Iterator[None]:
    """Answer 503 from a thread during the block. A browser reloads until the playground is up."""
    error = error_fields(Exhausted("The models are still loading. Try again shortly."))
    headers = {"Retry-After": "2", "Refresh": "2", "Connection": "close"}
    app = JSONResponse({"status": "loading", "error": error}, 503, headers)
    server = uvicorn.Server(uvicorn.Config(app, **_UVICORN_OPTIONS))
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class Server(uvicorn.Server):
    def __init__(
        self, service: Service, access: Access | None = None, ice: IceOptions | None = None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service, access, ice),
                ws_max_size=service.limits.max_frame_bytes,
                ws_per_message_deflate=False,  # deflating audio costs far more than it saves
                ws_ping_timeout=service.limits.idle_timeout_s,  # a pong may queue behind audio
                **_UVICORN_OPTIONS,
            )
        )
        self._service = service
        self.exits_process = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's own, this does not raise the signal again: a drained server exits 0.
        if self.exits_process and not self.should_exit:
            # A thread that is stuck, in a driver or a library, would keep the process alive.
            timeout_s = self._service.limits.drain_timeout_s + _EXIT_MARGIN_S
            faulthandler.dump_traceback_later(timeout_s, exit=True)
        self.force_exit = self.should_exit
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if sys.platform == "linux":
            # Closing waits for a socket's buffer to empty, which a client can put off for ever.
            timeout_ms = int(3000 * min(max(self._service.limits.send_timeout_s, 10), 86_400))
            for listener in sockets or ():
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        await super().startup(sockets)
        model = self._service.model
        urls = ", ".join(map(_url, sockets or ()))
        sessions = f" (up to {model.max_sessions} sessions)" if model.max_sessions else ""
        logger.info("Serving %s%s at %s", model.name, sessions, urls)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down: responses may finish first. A second signal skips the wait.")
        draining = asyncio.create_task(self._service.drain())
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        await super().shutdown(sockets)


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = "localhost"
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
