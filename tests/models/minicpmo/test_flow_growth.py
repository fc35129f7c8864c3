"""A dialogue's turn takes the flow's slots as it speaks, and every turn can still end."""

import random
from types import SimpleNamespace

import pytest

from omni_duplex.engine.cache.kv_cache import PageAllocator
from omni_duplex.models.minicpmo.memory.flow_cache import MAX_CHUNK_FRAMES, turn_slots
from omni_duplex.models.minicpmo.memory.speech_memory import Rank, SpeechMemory

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


def voice(frames):
    return SimpleNamespace(digest=str(frames), mel=range(frames))


def memory_of(slots):
    return SpeechMemory(PageAllocator(slots, 1), PageAllocator(1000, 32))


async def test_short_turns_fit_where_whole_ones_would_not():
    memory = memory_of(300 + 4 * turn_slots(300))
    claims = [memory.claim(voice(300)) for _ in range(10)]
    assert all(claim.done() for claim in claims)
    assert all(memory.grow_flow(claim.result(), 100).done() for claim in claims)


async def test_a_growing_turn_goes_before_a_new_one_and_preempts_a_reader():
    memory = memory_of(300 + turn_slots(300) + 2 * MAX_CHUNK_FRAMES)
    turn, reader = memory.claim(voice(300)), memory.claim(voice(300), Rank.SESSION_TTS, 32)
    assert memory.grow_flow(turn.result(), 10_000).result()
    assert len(turn.result().slots) == turn_slots(300)
    assert reader.result().preempted

    second = memory.claim(voice(300))
    growth, third = memory.grow_flow(second.result(), 200), memory.claim(voice(300))
    assert not growth.done() and not third.done()
    memory.release(turn)
    assert growth.result() and third.result()


@pytest.mark.parametrize("seed", range(20))
async def test_turns_of_any_lengths_all_end_and_share_no_slot(seed):
    draw, memory = random.Random(seed), memory_of(1800)
    turns = {
        memory.claim(voice(draw.choice([60, 300, 500]))): [draw.randint(1, 14), 0, None]
        for _ in range(30)
    }
    while turns:
        ready = [
            claim
            for claim, (*_, growth) in turns.items()
            if claim.done() and (growth is None or growth.done())
        ]
        assert ready, "every turn waits for another"
        chunks, said, _ = state = turns[claim := draw.choice(ready)]
        if said == chunks:
            del turns[claim]
            memory.release(claim)
        else:
            state[1:] = said + 1, memory.grow_flow(claim.result(), 50 * (said + 1))
        held = [slot for each in turns if each.done() for slot in each.result().slots]
        assert len(held) == len(set(held))
    assert memory.used_ratio == 0
