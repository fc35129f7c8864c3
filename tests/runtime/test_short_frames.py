"""Frames of 80 ms at 24 kHz keep their deadlines, on a simulated clock."""

import asyncio
from contextlib import closing

import pytest

from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import UnitEnded
from omni_duplex.core.pcm import silence
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Duplex, Settings
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models import ModelOptions, load_model, registry
from tests.support.echo_family import FRAME_S, RATE_HZ, EchoConversation, EchoFamily
from tests.support.priority import record_priorities
from tests.support.simulated_clock import SimulatedLoop

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SESSIONS, FRAMES = 32, 100
SETTINGS = Settings(turn_detection=None, duplex=Duplex(model_decides=True))


class Costly(Stage):
    """Three of these take 15 ms for one row: a fifth of the time, so 32 sessions must batch."""

    max_rows = SESSIONS

    def __init__(self, loop, depth):
        self.name, self.depth, self._loop = f"stage {depth}", depth, loop

    def run(self, items):
        self._loop.spent_s += 0.005 + 0.0001 * len(items)
        return items


async def call(conversations, index):
    conversation = await conversations.open(SETTINGS)
    loop, latencies_s = asyncio.get_running_loop(), []
    for frame in range(FRAMES):
        heard = Heard(silence(round(FRAME_S * RATE_HZ)), is_speech=frame % 25 < 5)
        loop.call_later((index / SESSIONS + frame) * FRAME_S, conversation.hear, heard)
    while len(latencies_s) < FRAMES:
        if isinstance(output := await conversation.next_output(), UnitEnded):
            latencies_s.append((output.latency_s, output.is_listen))
    await conversation.close()
    return latencies_s


def simulate(monkeypatch, change_ticket=lambda ticket: ticket):
    """Each frame's latency, and whether the model listened in it."""
    monkeypatch.setattr(registry, "families", lambda: {"echo": EchoFamily()})

    class Pipelined(EchoConversation):
        async def step(self, frame, settings, token_budget, ticket):
            for stage in stages:
                await self._model.scheduler.submit(stage, None, change_ticket(ticket))
            return await super().step(frame, settings, token_budget, ticket)

    async def run():
        return await asyncio.gather(*(call(model.conversations, at) for at in range(SESSIONS)))

    with closing(load_model(ModelOptions("echo", "cpu"))) as model:
        model.conversations.conversation, model.conversations.stage.depth = Pipelined, 3
        with closing(SimulatedLoop(monkeypatch)) as loop:
            stages = [Costly(loop, depth) for depth in range(3)]
            return [frame for frames in loop.run_until_complete(run()) for frame in frames]


def test_32_staggered_sessions_miss_no_deadline(monkeypatch):
    in_background = record_priorities(monkeypatch)
    latencies_s, listens = zip(*simulate(monkeypatch), strict=True)
    assert len(latencies_s) == SESSIONS * FRAMES
    assert 0.015 < min(latencies_s) <= max(latencies_s) < FRAME_S
    assert (set(listens), in_background) == ({True, False}, {False})


def test_they_would_miss_them_if_a_round_reached_a_second_ahead(monkeypatch):
    frames = simulate(monkeypatch, lambda each: Ticket(each.priority, each.deadline_s, lead_s=1))
    assert max(latency_s for latency_s, _ in frames) > FRAME_S
