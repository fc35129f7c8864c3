"""Keeps one socket from filling the event loop, which every session's audio has to pass."""

import asyncio
import time

from starlette.types import Message, Receive

from omni_duplex.core.token_bucket import TokenBucket
from omni_duplex.entrypoints.service import Service

_BURST_S = 0.2  # of work
_BYTES_PER_S = 50e6  # of the unmasking and decoding that happen before and on other threads
_ALONE_DISCOUNT = 8  # while nobody else has a session
_LEAST_PAUSE_S = 0.02  # waking up for every message would cost more than the message


class PacedReceive:
    """Charges each message with the CPU time that it takes. A socket in debt is not read."""

    def __init__(self, receive: Receive, service: Service, is_realtime: bool) -> None:
        self._service = service
        self._own_sessions = int(is_realtime)
        self._receive = receive
        self._paused_seconds = service.metrics.reading_paused_seconds
        self._bucket = TokenBucket(service.limits.max_socket_cpu_share, _BURST_S)
        self._uncharged: tuple[float, int] | None = None  # the thread's CPU time then, and bytes

    async def __call__(self) -> Message:
        self._charge()
        pause_s = self._bucket.wait_s(time.monotonic())
        if pause_s < _LEAST_PAUSE_S:
            await asyncio.sleep(0)  # messages that are already here would never yield
        else:
            self._paused_seconds.inc(pause_s)
            await asyncio.sleep(pause_s)
        message = await self._receive()
        self._uncharged = time.thread_time(), len(message.get("text") or message.get("bytes") or "")
        # If its handler awaits something, what the thread does meanwhile is others' work.
        asyncio.get_running_loop().call_soon(self._charge)
        return message

    def _charge(self) -> None:
        if self._uncharged is None:
            return
        (began_cpu_s, size_bytes), self._uncharged = self._uncharged, None
        # Capped, since any message may meet a garbage collection.
        cost_s = min(time.thread_time() - began_cpu_s, _BURST_S) + size_bytes / _BYTES_PER_S
        discount = 1 if self._service.session_count > self._own_sessions else _ALONE_DISCOUNT
        self._bucket.spend(cost_s / discount, time.monotonic())
