"""Runs the app under uvicorn, and drains it before the sockets close."""

import asyncio
import ipaddress
import logging
import socket
import sys
from types import FrameType

import uvicorn

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints.app import create_app
from omni_duplex.entrypoints.guards import Access
from omni_duplex.entrypoints.service import Service

logger = logging.getLogger(__name__)


def reserve_port(host: str, port: int) -> socket.socket:
    """Take the port. Connections are refused until a Server runs on it."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Left on, this would let a second server take the port while the models load.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Choose another address with --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access | None = None) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service, access),
                ws="websockets-sansio",
                ws_max_size=service.limits.max_frame_bytes,
                ws_per_message_deflate=False,  # deflating audio costs far more than it saves
                ws_ping_timeout=service.limits.idle_timeout_s,  # a pong may queue behind audio
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=1,
            )
        )
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's own, this does not raise the signal again: a drained server exits 0.
        self.force_exit = self.should_exit
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sys.platform == "linux":
                # Closing waits for a socket's buffer to empty, which a client can put off for ever.
                timeout_ms = int(3000 * max(self._service.limits.send_timeout_s, 10))
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        await super().startup(sockets)
        model = self._service.model
        urls = ", ".join(map(_url, sockets or ()))
        logger.info("Serving %s (up to %d sessions) at %s", model.name, model.max_sessions, urls)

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
