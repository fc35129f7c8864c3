"""A session runs on any Transport. This one has no socket, and carries audio as samples."""

import asyncio
import time

import numpy as np
import pytest

from omni_duplex.entrypoints.realtime.connection import CLOSED, Phase
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.service import Service
from tests.support.realtime import transcript_of
from tests.support.scripted import REPLY, WORD_SAMPLES, ScriptedModel, tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


class TrackTransport:
    stalled_since_s = close_reason = None

    def __init__(self):
        self.credentials, self.last_sent_s = {}, time.monotonic()
        self.events, self.track = asyncio.Queue(), []
        self.send_event = self.events.put_nowait

    def open_audio(self, wire_format):
        return self

    def write(self, samples, event, last):
        self.track.append(samples)

    async def writable(self):
        pass

    def stop_reading(self):
        pass

    def close(self, reason):
        self.close_reason = reason


async def test_a_spoken_turn_with_events_and_audio_apart():
    service, transport = Service(ScriptedModel()), TrackTransport()
    sessions = SessionManager(service)
    connection = await sessions.open(Config.default(service, Dialect.GA, None), transport)
    assert sessions.find(connection.id) is connection
    question = np.concatenate([tone(0.5, 48_000), 0 * tone(1, 48_000)])
    for packet in np.split(question, 75):
        await connection.receive_audio(packet, 48_000)
    events = []
    while not events or events[-1]["type"] != "response.done":
        events.append(await asyncio.wait_for(transport.events.get(), 20))
    connection.end(CLOSED)
    await connection.released.wait()

    assert transcript_of(events) == REPLY
    assert sum(map(len, transport.track)) == len(REPLY.split()) * WORD_SAMPLES
    assert "response.output_audio.delta" not in [event["type"] for event in events]
    assert (connection.phase, transport.close_reason) == (Phase.CLOSED, CLOSED)
