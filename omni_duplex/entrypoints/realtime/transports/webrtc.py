"""A session over WebRTC: Opus on the media track, and events on the caller's first data channel."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from aiortc import MediaStreamTrack, RTCDataChannel
from aiortc.rtp import RtpPacket
from starlette.types import Message

from omni_duplex.audio.opus import PACKET_S, RTP_RATE_HZ, OpusEncoder, OpusPacket
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples
from omni_duplex.entrypoints.ice_options import IceOptions
from omni_duplex.entrypoints.pacing import PacedReceive
from omni_duplex.entrypoints.realtime.connection import Connection
from omni_duplex.entrypoints.realtime.protocol.audio import WireFormat
from omni_duplex.entrypoints.realtime.protocol.live.setup import Permissions
from omni_duplex.entrypoints.realtime.transports.base import (
    DISCONNECTED,
    HUNG_UP,
    CloseReason,
    Transport,
)
from omni_duplex.entrypoints.realtime.transports.jitter import JitterBuffer
from omni_duplex.entrypoints.realtime.transports.peer import Peer, check_offer
from omni_duplex.entrypoints.realtime.transports.send_queue import SendQueue
from omni_duplex.entrypoints.realtime.transports.websocket import receive_event
from omni_duplex.entrypoints.service import Service

_QUEUED_PACKETS = 50
_CHANNEL_BYTES = 64 * 1024  # unsent in the data channel; the rest waits in the bounded queue
_READER_HEADROOM = 3  # only replies to a client's own events pause reading, so it can cancel
_MIN_MESSAGE_BYTES = 1024  # what a small one counts as, so that their number is bounded too
_WATCH_INTERVAL_S = 0.5
_LAST_EVENTS_S = 1.0

_NEVER_CONNECTED = CloseReason("connect_timeout", "The call's media did not connect in time.")
_FLOODED = CloseReason("too_many_events", "The client sent events faster than they can be read.")
_tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class _OutputTrack(MediaStreamTrack):
    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self._encoder = OpusEncoder()
        self._packets: asyncio.Queue[OpusPacket] = asyncio.Queue(_QUEUED_PACKETS)

    def write(self, samples: Samples, event: Mapping[str, Any], last: bool) -> None:
        with suppress(asyncio.QueueFull):  # nothing reads it if the offer only sends
            self._packets.put_nowait(self._encoder.encode(samples))

    async def recv(self) -> OpusPacket:
        return await self._packets.get()


class WebRtcTransport:
    packet_s = PACKET_S

    def __init__(self, service: Service, permissions: Permissions) -> None:
        self.credentials: Mapping[str, str] = {}
        self.last_sent_s = time.monotonic()
        self.stalled_since_s: float | None = None
        self._service = service
        self._limits = service.limits
        self._permissions = permissions
        self._track = _OutputTrack()
        self._queue = SendQueue(keeps_replay=False)
        self._has_channel = False
        self._channel: asyncio.Future[RTCDataChannel] = asyncio.get_running_loop().create_future()
        self._channel_has_room = asyncio.Event()
        self._inbox: asyncio.Queue[str | bytes] = asyncio.Queue()
        self._inbox_bytes = 0
        self._is_connected = asyncio.Event()
        self._is_closed = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None

    async def answer(
        self,
        offer: str,
        host: str,
        ice: IceOptions,
        open_session: Callable[[Transport], Awaitable[Connection]],
    ) -> tuple[str, str]:
        """The new session's id, and the answer. A refused offer costs no socket and no key pair."""
        self._has_channel = check_offer(offer)
        with ExitStack() as slot:
            slot.enter_context(self._service.admit("WebRTC call"))
            connection = await open_session(self)
            try:
                peer = self._peer_for(connection, ice)
                _tasks.add(task := asyncio.create_task(self._run(peer, connection, slot.pop_all())))
                task.add_done_callback(_tasks.discard)
                return connection.id, await peer.answer(offer, host)
            except BaseException:
                connection.end(DISCONNECTED)
                raise

    def send_event(self, event: dict[str, Any]) -> None:
        if self._has_channel and self._permissions.may_see(event):
            self._queue.put(event)

    def open_audio(self, wire_format: WireFormat) -> _OutputTrack:
        return self._track

    async def writable(self) -> None:
        await self._is_connected.wait()
        if self._queue.unsent_bytes > self._limits.max_output_buffer_bytes:
            self.stalled_since_s = self.stalled_since_s or time.monotonic()
            await self._queue.room(self._limits.max_output_buffer_bytes)
        self.stalled_since_s = None

    def stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()

    def close(self, reason: CloseReason) -> None:
        self._queue.close()
        self._is_closed.set()

    def _peer_for(self, connection: Connection, ice: IceOptions) -> Peer:
        jitter = JitterBuffer()

        def on_packet(packet: RtpPacket) -> None:
            for samples in jitter.add(packet.sequence_number, packet.timestamp, packet.payload):
                connection.receive_audio(samples, RTP_RATE_HZ)

        def on_state() -> None:
            match peer.connection.connectionState:
                case "connected":
                    self._is_connected.set()
                case "closed":
                    connection.end(HUNG_UP)
                case "failed":
                    connection.end(DISCONNECTED)

        def on_message(message: str | bytes) -> None:
            self._inbox_bytes += max(len(message), _MIN_MESSAGE_BYTES)
            if self._inbox_bytes > self._limits.max_frame_bytes:
                connection.end(_FLOODED)
            else:
                self._inbox.put_nowait(message)

        def on_channel(channel: RTCDataChannel) -> None:
            if self._channel.done():
                return channel.close()
            channel.bufferedAmountLowThreshold = _CHANNEL_BYTES
            channel.on("bufferedamountlow", self._channel_has_room.set)
            channel.on("message", on_message)
            channel.on("close", lambda: connection.end(HUNG_UP))
            return self._channel.set_result(channel)

        peer = Peer(ice, self._track, on_packet)
        peer.connection.on("connectionstatechange", on_state)
        peer.connection.on("datachannel", on_channel)
        return peer

    async def _run(self, peer: Peer, connection: Connection, slot: ExitStack) -> None:
        self._reader = asyncio.create_task(self._read(connection))
        writer = asyncio.create_task(self._write(connection))
        began_s = time.monotonic()
        with slot:
            try:
                while not self._is_closed.is_set():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._is_closed.wait(), _WATCH_INTERVAL_S)
                    if not self._is_connected.is_set():
                        if time.monotonic() - began_s > self._limits.configure_timeout_s:
                            connection.end(_NEVER_CONNECTED)
                    elif time.monotonic() - peer.last_heard_s > self._limits.send_timeout_s:
                        connection.end(DISCONNECTED)
                if self._channel.done():
                    await asyncio.wait([writer], timeout=_LAST_EVENTS_S)
            finally:
                self._reader.cancel()
                writer.cancel()
                await peer.connection.close()

    async def _read(self, connection: Connection) -> None:
        receive = PacedReceive(self._next_message, self._service, is_realtime=True)
        while connection.is_open:
            await self._queue.room(_READER_HEADROOM * self._limits.max_output_buffer_bytes)
            event: dict[str, Any] = {}
            try:
                event = await receive_event(receive)
                self._permissions.check_sent(event)
            except Refused as refusal:
                connection.refuse(refusal, event.get("event_id"))
            else:
                await connection.receive_event(event)

    async def _next_message(self) -> Message:
        message = await self._inbox.get()
        self._inbox_bytes -= max(len(message), _MIN_MESSAGE_BYTES)
        return {
            "type": "websocket.receive",
            "text" if isinstance(message, str) else "bytes": message,
        }

    async def _write(self, connection: Connection) -> None:
        channel = await asyncio.shield(self._channel)
        while (text := await self._queue.take()) is not None and channel.readyState == "open":
            try:
                channel.send(text)
            except ValueError as error:  # the browser's limit on a message
                connection.refuse(Refused("event_too_large", f"An event was not sent. {error}."))
            self.last_sent_s = time.monotonic()
            if channel.bufferedAmount > _CHANNEL_BYTES:
                self._channel_has_room.clear()
                await self._channel_has_room.wait()
        while channel.bufferedAmount and channel.readyState == "open":  # noqa: ASYNC110
            await asyncio.sleep(PACKET_S)
        await asyncio.sleep(5 * PACKET_S)  # closing aborts what is still on its way
