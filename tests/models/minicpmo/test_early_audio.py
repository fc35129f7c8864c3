"""A turn's first audio comes from its first few codes, which changes none of them."""

from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.core.outputs import Audio, Text
from omni_duplex.core.settings import ReadAloud, Sampling
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.session.speech_stream import SpeechStream
from omni_duplex.models.minicpmo.stages.code2wav import CODE_SAMPLES, Chunk
from tests.support import minicpmo as traces
from tests.support.priority import urgent
from tests.support.units import duplex, opened, unit

pytestmark = [pytest.mark.core_model, pytest.mark.omni]

SEEDED = Sampling(temperature=0, seed=7)  # the Talker samples


@pytest.fixture(params=traces.PLATFORMS)
def model(request):
    return traces.tiny_model(request.param)


def script(codes):
    return Script(units=[{"tokens": 2, "codes": codes}, {"tokens": 2}, {"tokens": 2}])


async def speak(model, settings):
    """The codes that were sounded, each piece of audio, and the text."""
    log = traces.watch()
    async with opened(model, settings) as conversation:
        told = [each for _ in range(3) for each in await unit(conversation)]
    chunks = [item for item, _ in traces.of_kind(log, Chunk)]
    codes = [code for chunk in chunks for code in chunk.codes[: len(chunk.slots.codes)]]
    pieces = [each.samples for each in told if isinstance(each, Audio)]
    return codes, pieces, [each for each in told if isinstance(each, Text)]


@pytest.mark.parametrize("options", [{"opening": ReadAloud("Hi")}, {"script": script(12)}])
async def test_the_codes_stay_the_same(model, options):
    (whole, whole_pieces, whole_texts), (early, pieces, texts) = [
        await speak(
            model, replace(duplex(speaks=True, early_audio=each, **options), sampling=SEEDED)
        )
        for each in (False, True)
    ]
    assert early == whole and len(set(whole)) > 20
    assert len(pieces[0]) == 2 * CODE_SAMPLES
    assert len(pieces[0]) + len(pieces[1]) == len(whole_pieces[0])
    assert [each.spoken_samples for each in texts] == [each.spoken_samples for each in whole_texts]


@pytest.mark.parametrize("early_audio", [False, True])
@pytest.mark.parametrize("codes", [1, 4, 5, 6, 8, 21])
async def test_no_short_first_unit_leaves_the_player_less_than_a_whole_one(
    model, codes, early_audio
):
    settings = duplex(speaks=True, early_audio=early_audio, script=script(codes))
    async with opened(model, settings) as conversation:
        units = [await unit(conversation) for _ in range(3)]
    counts = [sum(len(each.samples) for each in told if isinstance(each, Audio)) for told in units]
    assert (np.cumsum(counts) >= np.array([21, 46, 71]) * CODE_SAMPLES).all()


async def test_by_default_only_a_lone_turn_without_a_seed_starts_early(model):
    settings = duplex(speaks=True, early_audio=None, script=script(25))
    stages = model.conversations.stages

    async def first_codes(settings):
        return len((await speak(model, settings))[1][0]) // CODE_SAMPLES

    assert await first_codes(settings) == 2
    assert await first_codes(replace(settings, sampling=SEEDED)) == 21
    other = stages.speech.memory.claim(await stages.voices.get(None, urgent()))
    assert await first_codes(settings) == 21
    stages.speech.memory.release(other)


async def test_a_cancel_behind_the_first_piece_sounds_no_more(model, monkeypatch):
    settings, log = duplex(speaks=True, early_audio=True, script=script(25)), traces.watch()
    speak_on = SpeechStream.speak_on

    async def cancelling(*arguments):
        conversation.cancel(conversation._response.id)
        return await speak_on(*arguments)

    monkeypatch.setattr(SpeechStream, "speak_on", cancelling)
    async with opened(model, settings) as conversation:
        told = await unit(conversation)
    assert [len(each.samples) for each in told if isinstance(each, Audio)] == [2 * CODE_SAMPLES]
    assert len(traces.of_kind(log, Chunk)) == 1
