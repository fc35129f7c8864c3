"""The telephony side of a Twilio-style media stream. It plays audio only when a test says so."""

import asyncio
import base64
import json
from collections import deque
from contextlib import asynccontextmanager

import websockets

STREAM_SID = "MZ0123"
MU_LAW = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
BYTES_PER_MS = 8
SILENT_MS = b"\xff" * BYTES_PER_MS
_FIELDS = {"media": {"media"}, "mark": {"mark"}, "clear": set()}  # all that it may be sent


class Phone:
    def __init__(self, socket):
        self.socket = socket
        self.heard = b""
        self.clears = 0
        self._buffer = deque()  # audio, and the names of marks

    @property
    def buffered_ms(self):
        return sum(len(each) for each in self._buffer if isinstance(each, bytes)) // BYTES_PER_MS

    async def send(self, event, **fields):
        await self.socket.send(json.dumps({"event": event, "streamSid": STREAM_SID, **fields}))

    async def start(self, media_format=MU_LAW):
        await self.socket.send(json.dumps({"event": "connected", "protocol": "Call"}))
        ids = {"streamSid": STREAM_SID, "callSid": "CA0123", "accountSid": "AC0123"}
        await self.send("start", start={**ids, "tracks": ["inbound"], "mediaFormat": media_format})

    async def say(self, audio):
        size = 20 * BYTES_PER_MS
        for at in range(0, len(audio), size):
            payload = base64.b64encode(audio[at : at + size]).decode()
            await self.send("media", media={"track": "inbound", "payload": payload})

    async def receive_until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await self._take(json.loads(await self.socket.recv()))

    async def play(self, duration_ms):
        """Play that much of the buffer at least, and echo the marks that are reached."""
        await self.receive_until(
            lambda: self.buffered_ms >= duration_ms and isinstance(self._buffer[-1], str)
        )
        end = len(self.heard) + duration_ms * BYTES_PER_MS
        while self._buffer and (len(self.heard) < end or isinstance(self._buffer[0], str)):
            if isinstance(entry := self._buffer.popleft(), str):
                await self.send("mark", mark={"name": entry})
            else:
                self.heard += entry

    async def close_code(self):
        async with asyncio.timeout(60):
            await self.socket.wait_closed()
        return self.socket.close_code

    async def _take(self, message):
        assert message.keys() == {"event", "streamSid"} | _FIELDS[message["event"]]
        assert message["streamSid"] == STREAM_SID
        if message["event"] == "media":
            self._buffer.append(base64.b64decode(message["media"]["payload"], validate=True))
        elif message["event"] == "mark":
            self._buffer.append(message["mark"]["name"])
        else:
            self.clears += 1
            dropped, self._buffer = self._buffer, deque()
            for name in (each for each in dropped if isinstance(each, str)):
                await self.send("mark", mark={"name": name})


@asynccontextmanager
async def dial(port, **headers):
    url = f"ws://127.0.0.1:{port}/call"
    options = {"proxy": None, "max_queue": None, "additional_headers": headers}
    async with websockets.connect(url, **options) as socket:
        yield Phone(socket)
