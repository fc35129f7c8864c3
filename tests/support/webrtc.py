"""A WebRTC caller for tests, on loopback alone. Its microphone is silent until given sound."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, suppress
from fractions import Fraction
from unittest.mock import patch

import av
import httpx
import numpy as np
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.pcm import silence
from tests.support.live import LiveClient, LiveSchema
from tests.support.realtime import GA_EVENT, Client

RATE_HZ = 48_000
_PACKET_SAMPLES = RATE_HZ // 50


class Microphone(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self._unsent, self._position, self._began_s = silence(0), 0, None

    def say(self, samples):
        self._unsent = np.concatenate([self._unsent, samples])

    async def recv(self):
        self._began_s = self._began_s or time.monotonic()
        await asyncio.sleep(self._began_s + self._position / RATE_HZ - time.monotonic())
        samples, self._unsent = np.split(self._unsent, [_PACKET_SAMPLES])
        levels = encode_pcm(np.pad(samples, (0, _PACKET_SAMPLES - len(samples))), "pcm16")
        frame = av.AudioFrame.from_ndarray(np.frombuffer(levels, np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.pts, frame.time_base = (
            RATE_HZ,
            self._position,
            Fraction(1, RATE_HZ),
        )
        self._position += _PACKET_SAMPLES
        return frame


class Caller:
    def __init__(self, has_channel=True):
        self.peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.microphone, self.id = Microphone(), None
        self._chunks, self._messages, self._tasks = [], asyncio.Queue(), []
        self.peer.addTrack(self.microphone)
        self.peer.on("track", lambda t: self._tasks.append(asyncio.create_task(self._record(t))))
        if has_channel:
            self.channel = self.peer.createDataChannel("oai-events")
            self.channel.on("message", self._messages.put_nowait)

    @property
    def heard(self):
        return np.concatenate([silence(0), *self._chunks])

    @property
    def ice(self):
        """aioice's connection, through which every datagram goes."""
        return self.peer.getSenders()[0].transport.transport._connection

    def client(self, is_live=False):
        async def send(event):
            self.channel.send(json.dumps(event))

        kind, schema = (LiveClient, LiveSchema) if is_live else (Client, GA_EVENT)
        return kind(self, send, self._messages.get, schema)

    async def offer(self):
        with patch("aioice.ice.get_host_addresses", lambda **_: ["127.0.0.1"]):
            await self.peer.setLocalDescription(await self.peer.createOffer())
        return self.peer.localDescription.sdp

    async def accept(self, answer):
        await self.peer.setRemoteDescription(RTCSessionDescription(answer, "answer"))

    async def close(self):
        await self.peer.close()
        for task in self._tasks:
            task.cancel()

    async def _record(self, track):
        with suppress(MediaStreamError):
            while frame := await track.recv():
                self._chunks.append(frame.to_ndarray()[0, ::2].astype(np.float32) / 32768)


@asynccontextmanager
async def caller(**options):
    made = Caller(**options)
    try:
        yield made
    finally:
        await made.close()


async def post_offer(served, offer, api_key="unused", query=""):
    headers = {"Content-Type": "application/sdp", "Authorization": f"Bearer {api_key}"}
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as http:
        return await http.post(
            f"{served.url}/v1/realtime/calls?{query}", content=offer, headers=headers
        )


@asynccontextmanager
async def webrtc_call(served, api_key="unused"):
    """A Realtime client whose `socket` is the `Caller`. `session.created` is already in `log`."""
    async with caller() as calling:
        reply = (await post_offer(served, await calling.offer(), api_key)).raise_for_status()
        calling.id = reply.headers["Location"].rpartition("/")[2]
        await calling.accept(reply.text)
        client = calling.client()
        assert (await client.receive())["type"] == "session.created"
        yield client
