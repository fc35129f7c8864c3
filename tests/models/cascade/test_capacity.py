"""The default session limit with --llm-url, on parts that advance a clock of their own."""

import asyncio

import pytest

from omni_duplex.core.model import Recognition, SpeechChunk
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.models.cascade.capacity import MAX_SESSIONS, measure_sessions

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


class Machine:
    """Speaks 4 s for any text. If it batches, work that is asked for together costs one's time."""

    rate_hz = 16_000

    def __init__(self, hearing_s, speaking_s, batches=False, first_use_s=0):
        self.now_s = 0
        self._hearing_s, self._speaking_s, self._batches = hearing_s, speaking_s, batches
        self._first_use_s = first_use_s

    async def speak(self, request, ticket):
        await self._work(self._speaking_s)
        yield SpeechChunk(silence(4 * OUTPUT_RATE_HZ))

    async def transcribe(self, samples, options, ticket):
        assert len(samples) == 4 * self.rate_hz
        await self._work(self._hearing_s)
        return Recognition("")

    async def _work(self, cost_s):
        began_s = self.now_s
        await asyncio.sleep(0)
        self.now_s = (began_s if self._batches else self.now_s) + cost_s + self._first_use_s
        self._first_use_s = 0


@pytest.mark.parametrize(
    ("machine", "batch_size", "sessions"),
    [
        (Machine(0.375, 0.25), 1, 6),  # 6 s of each 15, at 0.875 s a turn
        (Machine(0.375, 0.25, first_use_s=30), 1, 6),
        (Machine(0.625, 0.25), 1, 5),
        (Machine(0.375, 0.375), 1, 5),
        (Machine(0.375, 0.25), 8, 6),
        (Machine(0.375, 0.25, batches=True), 8, 54),
        (Machine(20, 5), 1, 4),
        (Machine(0.001, 0.001), 1, MAX_SESSIONS),
    ],
)
async def test_the_limit_follows_the_cost_of_a_turn(machine, batch_size, sessions):
    assert await measure_sessions(machine, machine, batch_size, lambda: machine.now_s) == sessions
