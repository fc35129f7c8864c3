"""With --host-cache, the audio encoder's caches wait on the host, and nothing else changes."""

import asyncio
import time

import pytest

from omni_duplex.engine.priority import background_work
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStream
from tests.support import minicpmo as traces

pytestmark = [pytest.mark.core_model, pytest.mark.omni]


@pytest.mark.parametrize("platform", traces.PLATFORMS)
def test_streams_that_share_too_few_pages_still_match_the_trace(platform, monkeypatch):
    monkeypatch.setattr(capacity, "_VISITING_AUDIO_CACHES", 1)
    model = traces.load_tiny(platform, max_sessions=4, host_cache=True)
    stages, expected = model.stages, traces.arrays("audio")["embeds"]
    idle_ratio = stages.audio.pool.used_ratio

    async def listen(reached=None):
        slot = stages.take_slot()
        stream = AudioStream(stages.audio, slot.audio)
        try:
            for index, second in enumerate(traces.speech().reshape(32, 16000)):
                if reached and index == 5:
                    reached.set()
                embeddings = await stream.encode(stages.scheduler, second, time.monotonic())
                traces.close_to(embeddings, expected[index], traces.AUDIO)
        finally:
            stages.release_slot(slot)

    async def leave_in_mid_step():
        for _ in range(3):
            task = asyncio.create_task(listen(reached := asyncio.Event()))
            await reached.wait()
            task.cancel()
            await asyncio.wait([task])

    async def everyone():
        await asyncio.gather(listen(), listen(), listen(), leave_in_mid_step())

    asyncio.run(everyone())
    assert stages.audio.pool.used_ratio == idle_ratio
    model.close()


@pytest.mark.cpu
async def test_spare_work_leaves_room_on_the_device_for_the_sessions(monkeypatch):
    monkeypatch.setattr(capacity, "_VISITING_AUDIO_CACHES", 3)
    model = await asyncio.to_thread(traces.load_tiny, max_sessions=6, host_cache=True)
    session, *hasty = (model.stages.take_slot() for _ in range(6))
    whole_cache = model.stages.audio.encoder.max_cached

    async def stay(slot):
        async with slot.audio(0, whole_cache):
            await asyncio.Event().wait()

    with background_work():
        stays = [asyncio.create_task(stay(slot)) for slot in hasty]
    await asyncio.sleep(0)
    async with asyncio.timeout(20), session.audio(0, whole_cache) as pages:
        assert len(pages) == model.stages.audio.pool.pages_for(whole_cache)
    for task in stays:
        task.cancel()
    await asyncio.wait(stays)
    await asyncio.gather(*model.stages._offload._returns)
    model.close()
