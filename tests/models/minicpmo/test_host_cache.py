"""With --host-cache, the audio encoder's caches wait on the host, and nothing else changes."""

import asyncio

import pytest

from omni_duplex.core.priority import Priority
from omni_duplex.engine.cache import kv_offload
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.stages import audio_encoder
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStream
from tests.support import minicpmo as traces
from tests.support.priority import urgent

pytestmark = [pytest.mark.core_model, pytest.mark.omni]


@pytest.mark.parametrize("platform", traces.PLATFORMS)
def test_streams_that_share_too_few_pages_still_match_the_trace(platform, monkeypatch):
    monkeypatch.setattr(capacity, "_RESIDENT_AUDIO_CACHES", 1)
    model = traces.load_tiny(platform, max_sessions=4, host_cache=True)
    stages, expected = model.conversations.stages, traces.arrays("audio")["embeds"]
    idle_ratio = stages.audio.pool.used_ratio

    async def listen(reached=None):
        slot = stages.take_slot()
        stream = AudioStream(stages.audio, slot.audio)
        try:
            for index, second in enumerate(traces.speech().reshape(32, 16000)):
                if reached and index == 5:
                    reached.set()
                embeddings = await stream.encode(stages.scheduler, second, urgent())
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
async def test_background_work_leaves_room_on_the_device_for_the_sessions(monkeypatch):
    monkeypatch.setattr(capacity, "_RESIDENT_AUDIO_CACHES", 3)
    model = await asyncio.to_thread(traces.load_tiny, max_sessions=6, host_cache=True)
    stages = model.conversations.stages
    session, *others = (stages.take_slot() for _ in range(6))
    whole_cache = stages.audio.encoder.max_cached

    async def stay(slot):
        async with slot.audio(0, whole_cache, Priority.BACKGROUND):
            await asyncio.Event().wait()

    stays = [asyncio.create_task(stay(slot)) for slot in others]
    await asyncio.sleep(0)
    async with asyncio.timeout(20), session.audio(0, whole_cache, Priority.SESSION) as pages:
        assert len(pages) == stages.audio.pool.pages_for(whole_cache)
    for task in stays:
        task.cancel()
    await asyncio.wait(stays)
    await asyncio.gather(*stages._offload._returns)
    model.close()


@pytest.mark.parametrize("platform", traces.PLATFORMS)
def test_a_cache_is_fetched_before_its_unit_and_let_go_if_none_comes(platform, monkeypatch):
    monkeypatch.setattr(audio_encoder, "UNIT_S", 0)  # so the next unit is due at once
    monkeypatch.setattr(kv_offload, "_PREFETCH_HOLD_S", 1000)
    model = traces.load_tiny(platform, max_sessions=2, host_cache=True)
    stages, expected = model.conversations.stages, traces.arrays("audio")["embeds"]
    pool, loads = stages.audio.pool, []
    idle_count, begin_loading = pool.used_count, stages._offload._begin_loading

    def noting(host_cache, cached_len, extend_len):
        loads.append(cached_len)
        return begin_loading(host_cache, cached_len, extend_len)

    async def listen():
        slot = stages.take_slot()
        stream = AudioStream(stages.audio, slot.audio, slot.prefetch_audio)
        for index, second in enumerate(traces.speech().reshape(32, 16000)[:4]):
            if index == 2:
                monkeypatch.setattr(kv_offload, "_PREFETCH_HOLD_S", 0)
            if index == 3:
                monkeypatch.setattr(kv_offload, "_PREFETCH_HOLD_S", 1000)
            embeddings = await stream.encode(stages.scheduler, second, urgent())
            traces.close_to(embeddings, expected[index], traces.AUDIO)
            await asyncio.sleep(0.01)
            assert loads[-1] == stream.cached
            assert (pool.used_count == idle_count) is (index == 2)
        stages.release_slot(slot)
        await asyncio.sleep(0.01)

    monkeypatch.setattr(stages._offload, "_begin_loading", noting)
    asyncio.run(listen())
    assert loads == [0, 50, 100, 150, 150, 200]  # only the one that was let go is loaded twice
    assert pool.used_count == idle_count
    model.close()
