"""Realtime clients for tests. Each checks every event as it arrives.

async with sdk_client(served) as client:
    await client.say("Hello")
    events = await client.until("response.done")
    assert transcript_of(events) and audio_of(events)
"""

import asyncio
import base64
import json
from contextlib import asynccontextmanager, suppress

import websockets
from openai import AsyncOpenAI
from openai.types.beta.realtime import RealtimeServerEvent as BetaServerEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

TIMEOUT_S = 120
GA_EVENT = TypeAdapter(RealtimeServerEvent)
_BETA_EVENT = TypeAdapter(BetaServerEvent)


class Client:
    """Events are plain dicts; `log` holds all that were received."""

    def __init__(self, socket, send, receive, schema=None):
        self.socket = socket
        self.log = []
        self._send = send
        self._receive = receive
        self._schema = schema
        self._event_ids = set()
        self._ended_responses = set()

    async def send(self, kind, **fields):
        await self._send({"type": kind, **fields})

    async def update(self, **session):
        """Change the session and return it as the server has it."""
        await self.send("session.update", session=session)
        return (await self.until("session.updated"))[-1]["session"]

    async def append(self, audio, chunk_bytes=9600, **fields):
        for start in range(0, len(audio), chunk_bytes):
            chunk = base64.b64encode(audio[start : start + chunk_bytes]).decode()
            await self.send("input_audio_buffer.append", audio=chunk, **fields)

    async def add_text(self, text, **fields):
        item = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": text}],
        }
        await self.send("conversation.item.create", item=item | fields)

    async def say(self, text, **response):
        await self.add_text(text)
        await self.send("response.create", response=response)

    async def receive(self):
        event = json.loads(await asyncio.wait_for(self._receive(), TIMEOUT_S))
        if self._schema:
            self._schema.validate_python(event, strict=True)
        assert event["event_id"] not in self._event_ids
        self._event_ids.add(event["event_id"])
        response_id = event.get("response_id") or event.get("response", {}).get("id")
        if not event["type"].startswith("output_audio_buffer."):
            assert response_id not in self._ended_responses, f"{event['type']} after response.done"
        if event["type"] == "response.done":
            self._ended_responses.add(response_id)
        self.log.append(event)
        return event

    async def until(self, kind):
        """The events up to and including the next of this type. Any other `error` fails."""
        events = [await self.receive()]
        while events[-1]["type"] != kind:
            assert events[-1]["type"] != "error", events[-1]["error"]
            events.append(await self.receive())
        return events

    async def next(self, kind):
        return (await self.until(kind))[-1]

    async def error(self):
        return (await self.next("error"))["error"]


@asynccontextmanager
async def sdk_client(served, beta=False, api_key="unused", model="gpt-realtime"):
    """The official SDK, with events held to its types. `session.created` is already in `log`."""
    urls = {"base_url": f"{served.url}/v1", "websocket_base_url": f"{served.ws_url}/v1"}
    async with AsyncOpenAI(api_key=api_key, **urls) as sdk:
        realtime = sdk.beta.realtime if beta else sdk.realtime
        options = {"proxy": None}
        async with realtime.connect(model=model, websocket_connection_options=options) as socket:
            client = Client(
                socket, socket.send, socket.recv_bytes, _BETA_EVENT if beta else GA_EVENT
            )
            assert (await client.receive())["type"] == "session.created"
            yield client


@asynccontextmanager
async def raw_client(served, query="", **options):
    """A bare socket, for `duplex=1` and for what the SDK would not send."""
    url = f"{served.ws_url}/v1/realtime?{query}"
    async with websockets.connect(url, proxy=None, close_timeout=1, **options) as socket:
        yield Client(socket, lambda event: socket.send(json.dumps(event)), socket.recv)


@asynccontextmanager
async def duplex_client(served, **session):
    """A `duplex=1` session built from its first message. It is closed, not left to be resumed."""
    async with raw_client(served, "duplex=1&autostart=0") as client:
        await client.update(**session)
        try:
            yield client
        finally:
            with suppress(websockets.ConnectionClosed):
                await client.send("session.close")


async def close_code(client):
    await asyncio.wait_for(client.socket.wait_closed(), 30)
    return client.socket.close_code


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def audio_of(events):
    deltas = of_type(events, "response.output_audio.delta")
    return b"".join(base64.b64decode(event["delta"]) for event in deltas)


def transcript_of(events):
    kinds = ("response.output_audio_transcript.delta", "response.output_text.delta")
    return "".join(event["delta"] for event in events if event["type"] in kinds)
