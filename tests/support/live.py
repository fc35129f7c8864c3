"""A Live client for tests: the official SDK, with every event held to its types."""

import base64
from contextlib import asynccontextmanager

import numpy as np
from openai import AsyncOpenAI
from openai.types.live import ServerEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.entrypoints.realtime.playout import Playout
from tests.support.realtime import Client, of_type

_EVENT, _RESPONSES_EVENT = TypeAdapter(ServerEvent), TypeAdapter(ResponseStreamEvent)
AUDIO = "session.output_audio.delta"
SAID, HEARD = "session.output_transcript.delta", "session.input_transcript.delta"


class LiveSchema:
    @staticmethod
    def validate_python(event, strict):
        _EVENT.validate_python(event, strict=strict)
        if event["type"] == "response.event":
            _RESPONSES_EVENT.validate_python(event["event"], strict=strict)


class LiveClient(Client):
    async def start(self, **session):
        await self.send("session.start", session={"model": "gpt-live-1", **session})
        return (await self.next("session.started"))["session"]

    async def speak(self, samples, encoding="pcm16"):
        audio = base64.b64encode(encode_pcm(samples, encoding)).decode()
        await self.send("session.input_audio.append", audio=audio)

    async def add(self, kind, content, delegation_id=None):
        await self.send(f"session.{kind}.append", content=content, delegation_id=delegation_id)
        return await self.next(f"session.{kind}.appended")

    async def until_said(self, text):
        """The events until the output transcript, from here on, holds `text`."""
        events = []
        while text not in words_of(events):
            events += await self.until(SAID)
        return events

    async def listen(self, seconds, rate_hz=24_000, encoding="pcm16"):
        """The events until that much more audio has come."""
        events = []
        while len(sound_of(events, encoding)) < seconds * rate_hz:
            events += await self.until(AUDIO)
        return events

    async def until_response(self, kind="response.completed"):
        """The backend's events, up to and including the next of this type."""
        events = [await self.next("response.event")]
        while events[-1]["event"]["type"] != kind:
            events.append(await self.next("response.event"))
        return events


def sdk_of(served, api_key="unused"):
    urls = {"base_url": f"{served.url}/v1", "websocket_base_url": f"{served.ws_url}/v1"}
    return AsyncOpenAI(api_key=api_key, max_retries=0, **urls)


@asynccontextmanager
async def live_client(served, api_key="unused", attach_to=None):
    options = {"websocket_connection_options": {"proxy": None, "max_queue": None}}
    async with sdk_of(served, api_key) as sdk:
        if attach_to:
            connecting = sdk.live.sideband.connect(session_id=attach_to, **options)
        else:
            connecting = sdk.live.connect(**options)
        async with connecting as socket:
            yield LiveClient(socket, socket.send, socket.recv_bytes, LiveSchema)


def watch_playout(monkeypatch):
    """A list that gets "cut" or "whole" for each answer that was heard, which Live never says."""
    endings, take, clear = [], Playout.take, Playout.clear

    def noted_take(*arguments):
        packet = take(*arguments)
        endings.extend("whole" for _ in packet.drained)
        return packet

    def noted_clear(playout):
        silenced, cuts = clear(playout)
        endings.extend("cut" for cut in cuts if cut.played_ms)
        return silenced, cuts

    monkeypatch.setattr(Playout, "take", noted_take)
    monkeypatch.setattr(Playout, "clear", noted_clear)
    return endings


def words_of(events, kind=SAID):
    return "".join(event["delta"] for event in of_type(events, kind))


def sound_of(events, encoding="pcm16"):
    data = b"".join(base64.b64decode(event["delta"]) for event in of_type(events, AUDIO))
    return decode_pcm(data, encoding)


def loud_s(samples, rate_hz=24_000):
    """How much of it is not silence, to 10 ms."""
    size = rate_hz // 100
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    return np.count_nonzero(np.abs(frames).max(axis=1, initial=0) > 0.05) / 100
