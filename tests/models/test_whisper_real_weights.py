"""Real Whispers against two references: transformers' text, and a voice's own word times."""

import asyncio
import re
from contextlib import closing
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
import transformers

from omni_duplex.audio.encoders import encode_file
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.settings import ReadAloud, Sampling
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.cascade.options import DEFAULT_STT
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.checkpoint import load_checkpoint
from omni_duplex.models.whisper.decoding import GreedyDecoder, Task
from omni_duplex.models.whisper.slots import Slots
from omni_duplex.platforms.cpu import CpuPlatform
from tests.support.cascade import load_piper
from tests.support.priority import urgent
from tests.support.server import serve
from tests.support.whisper import FIXTURES, recording

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]


@pytest.mark.parametrize("size", ["tiny", "tiny.en", "base"])
async def test_greedy_output_equals_transformers(size):
    folder = fetch(f"openai/whisper-{size}", ["*.json", "merges.txt", "model.safetensors"])
    clips = [recording("questions/capital.wav"), recording("questions/colour.wav")]
    if size != "tiny":  # which stops after its first two words, in transformers too
        clips.append(recording()[: 30 * RATE_HZ])
    platform = CpuPlatform("float32")
    checkpoint = load_checkpoint(folder, platform, dummy=False)
    slots = Slots(checkpoint.network, 0.5, max_sessions=len(clips))
    task = Task(list(checkpoint.tokens.language_ids) or ["en"])
    with closing(Scheduler(platform)) as scheduler:
        decoder, ticket = GreedyDecoder(checkpoint, scheduler, slots), urgent(np.inf)

        async def decode(samples):
            async with slots.sessions.take() as slot:
                return list((await decoder.decode(samples, 30, task, slot, ticket)).ids)

        ours = await asyncio.gather(*map(decode, clips))
    assert scheduler.batches["whisper_decoder"][len(clips)]

    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    mel = extractor(clips, sampling_rate=RATE_HZ, return_tensors="pt").input_features
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder).generate(mel)
    assert ours == [row[row < checkpoint.tokens.end].tolist() for row in theirs]
    assert min(map(len, ours)) > 5


def test_an_english_only_whisper_refuses_to_translate():
    with (
        closing(load_model(ModelOptions("openai/whisper-tiny.en"))) as model,
        serve(model) as served,
    ):
        upload = {"file": (FIXTURES / "questions/capital.wav").read_bytes()}
        assert "France" in served.http.post("/v1/audio/transcriptions", files=upload).text
        refusal = served.http.post("/v1/audio/translations", files=upload)
    assert refusal.status_code == 400 and "only English" in refusal.text


async def read_aloud(text):
    request = SpeechRequest(ReadAloud(text), sampling=Sampling(seed=1))
    with closing(load_piper()) as voice:
        return [chunk async for chunk in voice.text_to_speech.speak(request, urgent())]


def test_word_times_follow_the_voices_own_for_three_minutes(record_property):
    chunks = asyncio.run(read_aloud((FIXTURES / "lighthouse.txt").read_text()))
    samples = np.concatenate([chunk.samples for chunk in chunks])
    said = [word for chunk in chunks for word in chunk.words]
    assert len(samples) >= 180 * OUTPUT_RATE_HZ
    with closing(load_model(ModelOptions(DEFAULT_STT))) as model, serve(model) as served:
        audio = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none").audio
        heard = audio.transcriptions.create(
            model="whisper-1",
            file=("story.wav", encode_file(samples, "wav")),
            response_format="verbose_json",
            timestamp_granularities=["word"],
        ).words

    spellings = ([re.sub(r"\W", "", each.word.lower()) for each in run] for run in (said, heard))
    errors_s = [
        max(abs(ours.start - true.start_ms / 1000), abs(ours.end - true.end_ms / 1000))
        for a, b, size in SequenceMatcher(None, *spellings, autojunk=False).get_matching_blocks()
        for true, ours in zip(said[a : a + size], heard[b : b + size], strict=True)
    ]
    share = sum(each <= 0.3 for each in errors_s) / len(said)  # a misheard word counts as a miss
    record_property("share_in_time", share)
    assert share >= 0.9
