"""Clients that misbehave, most of them at random from a seeded `random.Random`.

The number of draws never depends on the server, or its timing would change all that follows.
"""

import asyncio
import base64
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from websockets.exceptions import ConnectionClosed

from tests.support.realtime import of_type, raw_client

QUIET = base64.b64encode(bytes(38_400)).decode()
WAYS_TO_LEAVE = ["drop", "close", "session.close", "resume"]
JUNK = [None, True, -1, 1e308, 10**30, "", "é", [], [None], {}, {"type": {}}]
_AUDIO_DELTA = "response.output_audio.delta"
LEAST_RESPONSES = 10  # a run with fewer shows too little


def _pick_recent(chance, ids):
    recent = list(dict.fromkeys(ids))[-4:] or ["none"]
    return recent[int(chance.random() * len(recent))]  # `choice` draws more or less by the length


def _random_event(chance, log, speech):
    """A plausible event, about items and responses that the client has heard of."""
    pick = chance.choice
    speech = base64.b64encode(speech).decode()
    item_id = _pick_recent(chance, (event["item"]["id"] for event in log if "item" in event))
    spoken_id = _pick_recent(chance, (e["item_id"] for e in of_type(log, _AUDIO_DELTA)))
    response_id = pick([None, _pick_recent(chance, _ids(log, "response.created"))])
    part = pick([{"type": "input_text", "text": "Hi"}, {"type": "input_audio", "audio": speech}])
    item = {"type": "message", "role": "user", "content": [part]}
    detection = pick([None, {"type": "semantic_vad"}, {"interrupt_response": pick([True, False])}])
    options = {
        "output_modalities": [pick(["audio", "text"])],
        "max_output_tokens": pick([1, "inf"]),
        "tools": pick([[], [{"type": "function", "name": "f"}]]),
        "audio": {
            "input": {"turn_detection": detection, "transcription": pick([None, {}])},
            "output": {"format": {"type": pick(["audio/pcm", "audio/pcmu"])}},
        },
    }
    return pick(
        [
            *[{"type": "input_audio_buffer.append", "audio": pick([speech, QUIET])}] * 6,
            {"type": "input_audio_buffer.commit"},
            {"type": "input_audio_buffer.clear"},
            {"type": "session.update", "session": options},
            {"type": "conversation.item.create", "item": item, "previous_item_id": item_id},
            {"type": "conversation.item.delete", "item_id": item_id},
            {"type": "conversation.item.truncate", "item_id": item_id, "audio_end_ms": 100},
            {"type": "conversation.item.truncate", "item_id": spoken_id, "audio_end_ms": 0},
            {"type": "response.create", "response": options},
            {"type": "response.create", "response": {"conversation": "none", "input": [item]}},
            {"type": "response.cancel", "response_id": response_id},
            {"type": "playback.ack", "played_ms": 150, "item_id": item_id},
        ]
    )


def _spoiled(chance, value):
    """The same JSON with junk in one place."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(JUNK)
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = _spoiled(chance, value[key])
    return copy


async def _catch_up(client):
    await client.send("conversation.item.retrieve", item_id="absent", event_id="marker")
    while (await client.receive()).get("error", {}).get("event_id") != "marker":
        pass


def _ids(log, kind):
    return Counter(event["response"]["id"] for event in of_type(log, kind))


def bursts(client, least):
    """Count to `least`, and on until enough responses have ended: a slow model ends fewer."""
    for index in range(20 * least):
        if index >= least and len(_ids(client.log, "response.done")) >= LEAST_RESPONSES:
            return
        yield index
    raise AssertionError(f"Too few responses ended: {_ids(client.log, 'response.done')}")


async def send_random_events(client, chance, speech):
    """Send a burst, a fifth of it malformed, and read until the server has handled it all."""
    for _ in range(chance.randrange(12)):
        event = _random_event(chance, client.log, speech)
        if chance.random() < 0.2 and isinstance(bad := _spoiled(chance, event), dict):
            event = bad
        await client.send(event.get("type"), **event)
    await _catch_up(client)


async def assert_each_response_ends_once(client):
    while _ids(client.log, "response.created") - _ids(client.log, "response.done"):
        event = await client.receive()
        # A duplex model may begin a turn on audio that was waiting, and would need more to end it.
        if event["type"] == "response.created":
            await client.send("response.cancel", response_id=event["response"]["id"])
    assert len(_ids(client.log, "response.done")) >= LEAST_RESPONSES
    assert _ids(client.log, "response.done") == _ids(client.log, "response.created")


@asynccontextmanager
async def resumed(served, client):
    """Take over a `duplex=1` session on a new socket. The log goes on from the old one's."""
    created = client.log[0]
    async with raw_client(served, "duplex=1&autostart=0", max_queue=None) as successor:
        await successor.send(
            "session.resume",
            session_id=created["session"]["id"],
            resume_token=created["resume_token"],
            last_received_server_event_seq=client.log[-1]["server_event_seq"],
        )
        await successor.next("session.resumed")
        successor.log[:] = client.log
        yield successor


async def leave_in_mid_work(served, chance, speech, way, terminate=None):
    """Random events, and then `way` out, whatever is going on. `terminate` sends SIGTERM."""
    is_duplex = way in ("session.close", "resume") or chance.random() < 0.5
    async with AsyncExitStack() as stack:
        query = "duplex=1" if is_duplex else ""
        client = await stack.enter_async_context(raw_client(served, query, max_queue=None))
        for _ in range(chance.randrange(2, 10)):
            await send_random_events(client, chance, speech)
            if way == "resume":
                client = await stack.enter_async_context(resumed(served, client))
        if way == "drop":
            client.socket.transport.abort()
        elif way == "SIGTERM":
            terminate()
        elif way != "close":
            await client.send("session.close")
        if way not in ("drop", "close"):  # those who stay to listen hear every response end
            with suppress(ConnectionClosed):
                while True:
                    await client.receive()
            assert _ids(client.log, "response.done") == _ids(client.log, "response.created")


async def connect_and_drop(served, chance):
    """Leave before the session opens, before the first audio or mid-response, politely or not."""
    seed = chance.random()
    while True:
        try:
            return await _connect_and_drop(served, random.Random(seed))
        except ConnectionClosed as closed:
            # Clients that have left hold their slots until the model has opened their sessions.
            assert closed.rcvd and closed.rcvd.reason == "resource_exhausted"
            await asyncio.sleep(0.05)


async def _connect_and_drop(served, chance):
    query = chance.choice(["", "duplex=1", "duplex=1&autostart=0"])
    async with raw_client(served, query, max_queue=None) as client:
        await client.send("session.update", session={})
        await client.say("Hello")
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.choice([0.002, 0.02, 0.05] * 3 + [60])):
                for _ in range(chance.randrange(12)):
                    if (await client.receive())["type"] == "response.done":
                        break
        if chance.random() < 0.5:
            client.socket.transport.abort()


@asynccontextmanager
async def speech_request(served, body, declared_bytes=None):
    """A POST on a bare connection, which reads nothing until the test does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    head = "POST /v1/audio/speech HTTP/1.1\r\nHost: test\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {declared_bytes or len(body)}\r\n\r\n{body}".encode())
    try:
        await writer.drain()
        yield reader
    finally:
        writer.transport.abort()
