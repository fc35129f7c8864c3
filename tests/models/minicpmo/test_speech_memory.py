"""Who waits and who gives way when more turns want to speak than fit, on the tiny checkpoint."""

import asyncio
import random
from contextlib import AsyncExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.core import outputs
from omni_duplex.core.errors import SpeechCutShort
from omni_duplex.core.model import ResponseRequest, SpeechRequest
from omni_duplex.core.priority import Priority
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.models.minicpmo.memory.speech_memory import Rank
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.session import speech_stream
from omni_duplex.models.minicpmo.stages import voices
from omni_duplex.models.minicpmo.stages.code2wav import Chunk
from tests.support import minicpmo as traces
from tests.support.priority import background, record_priorities, urgent
from tests.support.units import duplex, opened, unit, until

pytestmark = [pytest.mark.core_model, pytest.mark.omni]

SESSIONS = 3
READS = duplex(ReadAloud("Hi"), speaks=True)
REQUEST = SpeechRequest(ReadAloud("Hi"), sampling=Sampling(seed=1), max_new_tokens=55)


@pytest.fixture(scope="module", params=traces.PLATFORMS)
def loaded(request):
    with closing(traces.load_tiny(request.param, max_sessions=SESSIONS)) as model:
        yield model


@pytest.fixture
def model(loaded):
    yield loaded
    assert loaded.usage().cache_used_ratio["flow"] == pytest.approx(0)
    assert loaded.usage().cache_used_ratio["talker"] == 0


@pytest.fixture
def stages(model):
    return model.conversations.stages


def in_a_voice_of_its_own(name):
    return replace(READS, voice=Voice(reference=replace(voices.make_up_clip(), digest=name)))


def audio_in(told):
    return np.concatenate([each.samples for each in told if isinstance(each, outputs.Audio)])


def claim_all(memory, voice, *rank_and_tokens):
    """The last of these claims has to wait."""
    claims = [memory.claim(voice, *rank_and_tokens)]
    while claims[-1].done():
        claims.append(memory.claim(voice, *rank_and_tokens))
    return claims


async def read_through(model):
    """The codes that were sounded, and the number of samples that came."""
    log, count = traces.watch(), 0
    with pytest.raises(SpeechCutShort):
        async for chunk in model.text_to_speech.speak(REQUEST, background()):
            assert np.isfinite(chunk.samples).all()
            count += len(chunk.samples)
    return [list(item.codes) for item, _ in traces.of_kind(log, Chunk)], count


async def test_when_more_speak_than_fit_the_latest_wait_and_can_cancel(model, stages):
    memory, voice = stages.speech.memory, await stages.voices.get(None, urgent())
    hogs = claim_all(memory, voice)
    memory.release(hogs.pop())
    async with opened(model, READS) as patient, opened(model, READS) as impatient:
        impatient.respond(ResponseRequest("wanted", READS, ()))
        waiting = asyncio.create_task(unit(patient))
        while len(memory._claims) < 2:  # noqa: ASYNC110 - nothing announces a claim
            await asyncio.sleep(0.01)
        impatient.cancel("wanted")
        assert (await until(impatient, outputs.UnitEnded))[-1].is_listen
        assert not waiting.done()
        memory.release(hogs.pop())
        assert any(isinstance(each, outputs.Audio) for each in await waiting)
    for hog in hogs:
        memory.release(hog)


async def test_a_flood_of_text_to_speech_leaves_a_session_its_turn_and_its_voice(model, stages):
    memory, voice = stages.speech.memory, await stages.voices.get(None, urgent())
    async with opened(model, in_a_voice_of_its_own("kept")) as talk:
        *granted, waiting = claim_all(memory, voice, Rank.BACKGROUND_TTS, 32)
        assert len(granted) > 1
        assert "kept" in memory._voices
        assert len(audio_in(await unit(talk)))
        assert not any(claim.result().preempted for claim in granted)
        for claim in waiting, *granted:
            memory.release(claim)


@pytest.mark.parametrize("rank", [Rank.SESSION_TTS, Rank.BACKGROUND_TTS])
@pytest.mark.parametrize("talker_tokens", [32, 2000])
async def test_sessions_do_not_wait_for_readers_that_came_first(model, stages, rank, talker_tokens):
    memory, voice = stages.speech.memory, await stages.voices.get(None, urgent())
    stalled = claim_all(memory, voice, rank, talker_tokens)
    async with AsyncExitStack() as stack:
        for index in range(SESSIONS):
            talk = await stack.enter_async_context(opened(model, in_a_voice_of_its_own(str(index))))
            assert len(audio_in(await unit(talk)))
    assert not stalled[0].result().preempted
    for claim in reversed(stalled):
        memory.release(claim)


async def test_a_growing_turn_takes_a_readers_pages_but_no_other_turns(stages):
    memory, voice = stages.speech.memory, await stages.voices.get(None, urgent())
    half = memory._talker.page_count * memory._talker.page_size // 2
    claims = [memory.claim(voice, Rank.BACKGROUND_TTS, half), *map(memory.claim, [voice] * 2)]
    reader, first, second = (claim.result() for claim in claims)
    assert memory.grow_talker(first, half)
    assert reader.preempted
    assert not memory.grow_talker(second, half)
    assert not first.preempted
    for claim in claims:
        memory.release(claim)


async def test_a_reader_that_loses_its_memory_at_any_moment_says_the_same(
    model, stages, monkeypatch
):
    memory, chance, losses = stages.speech.memory, random.Random(0), 0
    undisturbed = await read_through(model)
    monkeypatch.setattr(speech_stream, "MAX_INPUTS", 40)
    submit = stages.scheduler.submit

    def spoil_the_talkers_cache():
        for layer in stages.speech.talker.pool.layers:
            layer.values.add_(100)

    def take_it_and_spoil_it():
        nonlocal losses
        if memory._preempt_below(Rank.DUPLEX):
            losses += 1
            stages.scheduler.call_now(spoil_the_talkers_cache)

    async def submit_at_a_risk(*step):
        moment = chance.choice(["waiting", "running", "done", None, None, None])
        if moment in ("waiting", "running"):
            delay_s = 0.002 * (moment == "running")
            asyncio.get_running_loop().call_later(delay_s, take_it_and_spoil_it)
        result = await submit(*step)
        if moment == "done":
            asyncio.get_running_loop().call_soon(take_it_and_spoil_it)
        return result

    monkeypatch.setattr(stages.scheduler, "submit", submit_at_a_risk)
    for _ in range(2):
        assert await read_through(model) == undisturbed
    assert losses > 4


async def until_in_use(memory):
    while not any(lease.user for lease in memory._leases):  # noqa: ASYNC110 - nothing announces it
        await asyncio.sleep(0)


async def test_a_session_that_leaves_in_mid_step_ends(model, stages):
    talk = await model.conversations.open(READS)
    talk.respond(ResponseRequest("wanted", READS, ()))
    await until_in_use(stages.speech.memory)
    tasks = set(talk.tasks.running)
    await asyncio.wait_for(talk.close(), 20)
    assert all(task.cancelled() for task in tasks)


async def test_a_reader_that_is_cancelled_as_it_loses_its_memory_ends(model, stages):
    memory = stages.speech.memory
    reading = asyncio.create_task(read_through(model))
    await until_in_use(memory)
    assert memory._preempt_below(Rank.DUPLEX)
    reading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reading


async def test_a_sessions_text_is_read_before_background_text(model, stages, monkeypatch):
    memory, voice = stages.speech.memory, await stages.voices.get(None, urgent())
    stalled = claim_all(memory, voice, Rank.BACKGROUND_TTS, 32)
    settings, context = duplex(speaks=True), stages.tts_contexts[Priority.BACKGROUND]
    async with opened(model, settings) as talk, context.lock:
        in_background = record_priorities(monkeypatch)
        talk.respond(ResponseRequest("read", settings, (), True, to_read=ReadAloud("Hi")))
        assert len(audio_in(await until(talk, outputs.Audio)))
    assert in_background == {False}
    for claim in reversed(stalled):
        memory.release(claim)


@pytest.mark.parametrize("cancels", [False, True])
async def test_a_turn_that_waits_to_grow_goes_on_or_can_be_cancelled(model, stages, cancels):
    memory, script = stages.speech.memory, Script(listen_units=0, speak_units=9)
    async with opened(model, duplex(speaks=True, script=script)) as conversation:
        first = await unit(conversation)
        hogged = memory._take_slots(memory._available_slots(set()))
        waiting = asyncio.create_task(unit(conversation))
        while not memory._growths:  # noqa: ASYNC110 - nothing announces it
            await asyncio.sleep(0.01)
        if cancels:
            conversation.cancel(first[0].response_id)
            assert (await waiting)[-1].is_listen
        memory._slots.give_back(hogged)
        memory._grant()
        sizes = [len(each.samples) for each in await waiting if isinstance(each, outputs.Audio)]
    assert sizes == ([] if cancels else [24_000])
