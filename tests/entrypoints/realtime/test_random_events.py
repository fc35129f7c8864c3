"""Whatever a client sends, in any order: no crash, no hang, one end for each response."""

import base64
import logging
import random
from collections import Counter

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.model import Capabilities
from tests.support.realtime import duplex_client, of_type, sdk_client
from tests.support.scripted import tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

LOUD = base64.b64encode(encode_pcm(tone(0.4, 24_000), "pcm16")).decode()
QUIET = base64.b64encode(bytes(38_400)).decode()
JUNK = [None, True, -1, 1e308, 10**30, "", "é", [], [None], {}, {"type": {}}]


def random_event(chance, log):
    """A plausible event, about items and responses that the client has heard of."""
    pick = chance.choice
    item_id = pick([event["item"]["id"] for event in log[-60:] if "item" in event] or ["none"])
    response_id = pick([None, *(event.get("response_id") for event in log[-20:])])
    part = pick([{"type": "input_text", "text": "Hi"}, {"type": "input_audio", "audio": LOUD}])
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
            *[{"type": "input_audio_buffer.append", "audio": pick([LOUD, QUIET])}] * 6,
            {"type": "input_audio_buffer.commit"},
            {"type": "input_audio_buffer.clear"},
            {"type": "session.update", "session": options},
            {"type": "conversation.item.create", "item": item, "previous_item_id": item_id},
            {"type": "conversation.item.delete", "item_id": item_id},
            {"type": "conversation.item.truncate", "item_id": item_id, "audio_end_ms": 100},
            {"type": "response.create", "response": options},
            {"type": "response.create", "response": {"conversation": "none", "input": [item]}},
            {"type": "response.cancel", "response_id": response_id},
            {"type": "playback.ack", "played_ms": 150, "item_id": item_id},
        ]
    )


def spoiled(chance, value):
    """The same JSON with junk in one place."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(JUNK)
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(chance, value[key])
    return copy


async def catch_up(client):
    await client.send("conversation.item.retrieve", item_id="absent", event_id="marker")
    while (await client.receive()).get("error", {}).get("event_id") != "marker":
        pass


def ids(log, kind):
    return Counter(event["response"]["id"] for event in of_type(log, kind))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("connect", [sdk_client, duplex_client])
async def test_random_events(scripted, model, connect, seed, caplog):
    chance = random.Random(seed)
    model.capabilities = Capabilities(seed % 2 == 1, calls_tools=True, transcribes=True)
    async with connect(scripted) as client:
        for _ in range(60):
            if chance.random() < 0.5:
                model.may_finish.clear()
            for _ in range(chance.randrange(12)):
                event = random_event(chance, client.log)
                if chance.random() < 0.2 and isinstance(bad := spoiled(chance, event), dict):
                    event = bad
                await client.send(event.pop("type", None), **event)
            await catch_up(client)
            model.may_finish.set()
        while ids(client.log, "response.created") - ids(client.log, "response.done"):
            await client.receive()
    assert len(ids(client.log, "response.done")) > 5
    assert ids(client.log, "response.done") == ids(client.log, "response.created")
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
