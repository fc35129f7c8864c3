"""Parity with the authors' code on the tiny random checkpoint, in float32."""

import asyncio
import random
from functools import partial

import numpy as np
import pytest
import torch

from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.settings import ReadAloud, Voice
from omni_duplex.engine.decoder_stage import Embedded, ExtendRequest
from omni_duplex.models.minicpmo.memory.flow_cache import FlowCache
from omni_duplex.models.minicpmo.memory.speech_memory import Rank
from omni_duplex.models.minicpmo.nn import spectra
from omni_duplex.models.minicpmo.session.speech_stream import SpeechOptions, SpeechStream
from omni_duplex.models.minicpmo.stages import images
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStream, streaming_mel
from omni_duplex.models.minicpmo.stages.code2wav import OVERLAP_SAMPLES, Chunk
from omni_duplex.models.minicpmo.stages.talker import DRAWS, TalkerInput, TalkerRequest
from tests.support import minicpmo as traces
from tests.support.minicpmo import arrays, close_to, of_kind, record, spy
from tests.support.priority import background, urgent

pytestmark = [pytest.mark.core_model, pytest.mark.omni]


@pytest.fixture(params=traces.PLATFORMS)
def model(request):
    return traces.tiny_model(request.param)


@pytest.fixture
def stages(model):
    return model.conversations.stages


@pytest.mark.parametrize("name", traces.RUNS)
async def test_a_duplex_run_alone(model, name):
    await traces.replay(model, name)


async def test_all_duplex_runs_in_one_batch_joining_and_leaving(model, stages):
    """Each run starts when the first has done a number of units, and they all move in step."""
    order = random.Random(0).sample(traces.RUNS, len(traces.RUNS))
    order.sort(key=lambda name: name != "duplex_plain")
    tick, batches = asyncio.Condition(), stages.scheduler.batches
    batches.clear()

    async def lead():
        async with tick:
            tick.notify_all()

    async def follow():
        async with tick:
            await tick.wait()

    async def join(name, delay):
        for _ in range(delay):
            await follow()
        await traces.replay(model, name, follow)

    async def lead_until_done(followers):
        await traces.replay(model, order[0], lead)
        while not followers.done():
            await lead()
            await asyncio.sleep(0.05)

    followers = asyncio.gather(*(join(name, at // 2) for at, name in enumerate(order[1:])))
    await asyncio.gather(lead_until_done(followers), followers)
    assert all(
        max(batches[stage]) > 1 for stage in ("audio_encoder", "thinker", "talker", "code2wav")
    )
    assert model.usage().cache_used_ratio["flow"] == pytest.approx(0)


async def test_streaming_audio(stages):
    stored, log = arrays("audio"), traces.watch()
    slot = stages.take_slot()
    stream = AudioStream(stages.audio, slot.audio)
    for index, second in enumerate(traces.speech().reshape(32, 16000)):
        embeddings = await stream.encode(stages.scheduler, second, urgent())
        item = log[-1][0]
        facts = torch.tensor([[index], [item.earlier_peak]])
        mel = streaming_mel(torch.from_numpy(item.cut)[None], *facts)[0][0].T
        close_to(mel[:, 0 if index else 2 :], stored[f"u{index:02}.mel"], traces.MEL)
        close_to(embeddings, stored["embeds"][index], traces.AUDIO)
        assert stream.cached == stored["encoder_kv_length"][index]
    stages.release_slot(slot)


async def test_the_voice_prompt(stages):
    clip, stored = stages.voices.default, arrays("voice")
    voice = await stages.voices.get(None, urgent())
    close_to(spectra.reference_mel(clip.samples_16k), arrays("audio")["reference.mel"], traces.MEL)
    close_to(voice.reference[0].rows, arrays("audio")["reference.embeds"], traces.AUDIO)
    close_to(spectra.whisper_mel(clip.samples_16k, 128), stored["tokenizer_mel"], traces.MEL)
    assert voice.identity.codes == stored["prompt_tokens"].tolist()
    # The traces state no tolerance for the rest.
    close_to(spectra.speaker_fbank(clip.samples_16k), stored["speaker_fbank"], 5e-3)
    close_to(voice.identity.speaker, stored["speaker_embedding"], 1e-3)
    # Resamplers differ near 8 kHz and in silence, so compare what is audible below that.
    is_audible = (stored["prompt_mel"] > -6) & (torch.arange(80) < 72)
    close_to(voice.mel[is_audible], stored["prompt_mel"][is_audible], 0.05)


@pytest.mark.parametrize("case", ["small_lone", "wide_lone", "wide_sliced"])
async def test_vision(stages, case):
    given, stored = record("vision")[case], arrays("vision")
    data = (traces.TRACES / given["image"]).read_bytes()
    tiles = images.cut_tiles(data, given["max_slice_nums"], stages.config.vision)
    assert [[side // 14 for side in tile.shape[:2]] for tile in tiles] == given["patch_grids"]
    for tile, sample in zip(tiles, stored[f"{case}.pixel_sample"], strict=True):
        patches = tile.reshape(len(tile) // 14, 14, -1, 14, 3).transpose(4, 1, 0, 2, 3)
        close_to(patches.reshape(3, 14, -1)[..., 300 * 14 : 304 * 14] / 127.5 - 1, sample, 1e-6)
    seen = await asyncio.gather(
        *(stages.scheduler.submit(stages.vision, t, urgent(0)) for t in tiles)
    )
    close_to(torch.stack(seen), stored[f"{case}.embeds"], traces.IMAGE)


def test_slice_geometry(stages):
    config = stages.config.vision
    for case in record("vision")["geometry"]:
        grid = images.slice_grid(case["size"], case["max_slice_nums"], config)
        sizes = [images.tile_size(case["size"], config)]
        sizes += [images.slice_size(case["size"], grid, config)] if grid else []
        assert (grid and list(grid), list(map(list, sizes))) == (case["grid"], case["tiles"])


async def begin_turn(stages, talker_tokens=128):
    voice = await stages.voices.get(await traces.traced_voice(stages), urgent())
    claim = Rank.SESSION_TTS, talker_tokens
    turn = SpeechStream(stages.speech, SpeechOptions(voice, temperature=0), claim)
    await turn.begin(urgent())
    return turn


async def test_code2wav_chunk_by_chunk(stages, monkeypatch):
    stored = arrays("code2wav")
    outputs, hift = spy(monkeypatch, stages.speech.code2wav), stages.speech.code2wav.networks.hift
    for turn_index, calls in enumerate(record("code2wav")["turns"]):
        turn, heard = await begin_turn(stages), []
        for call_index, call in enumerate(calls):
            key, frames = f"t{turn_index}.c{call_index}", call["mel_frames"]
            turn._queued = list(call["codes"])
            samples = await turn._decode(frames // 2, urgent(), is_last=call["last"])
            mel = outputs["_solve"][0][0, :frames]
            close_to(outputs["_encode"][0][0, :frames].T, stored[f"{key}.mu"], traces.FLOW_MEL)
            close_to(mel.T, stored[f"{key}.mel"], traces.FLOW_MEL)
            heard = torch.cat([heard[-8:], mel]) if call_index else mel
            pitch = hift.pitch_hz(heard[None], torch.tensor([len(heard)], device=mel.device))
            close_to(pitch[0], stored[f"{key}.f0"], traces.PITCH)
            zeros = OVERLAP_SAMPLES * (call_index == 0 and not call["last"])
            close_to(samples, stored[f"{key}.waveform"][zeros:], traces.WAVEFORM)
            assert len(turn._cache.dit) == call["dit_cache_frames"]
            assert len(turn._cache.mel) == call["conformer_cache_frames"]
        turn.close()


async def test_code2wav_in_one_unchunked_pass(stages):
    voice = arrays("voice")
    stage, turn = stages.speech.code2wav, await begin_turn(stages)
    codes = voice["prompt_tokens"].tolist() + record("code2wav")["whole_utterance_codes"]
    slots = stages.speech.memory._slots.take(2 * len(codes))
    state = stage._initial_state._replace(speaker=turn._state.speaker)
    chunk = Chunk(codes, FlowCache.empty(), FlowCache(slots[: len(codes)], slots, slots), state)
    known = torch.cat([voice["prompt_mel"], torch.zeros(60, 80)])[None].to(state.speaker)
    flow = partial(stage._flow, [chunk], 1, len(codes), 0, known)
    mel, _ = await stages.scheduler.call(flow, urgent())
    stages.speech.memory._slots.give_back(slots)
    turn.close()
    close_to(mel[0, -60:].T, arrays("code2wav")["whole.mel"], traces.FLOW_MEL)


def test_hift_with_noise(stages):
    hift, device = stages.speech.code2wav.networks.hift, stages.scheduler.platform.device
    stored = {key: each.float().to(device) for key, each in arrays("code2wav").items()}
    mel, weights = stored["hift.mel"].T[None], hift.harmonic_weights
    lengths = torch.tensor([mel.shape[1]], device=device, dtype=torch.int32)
    pitch = hift.pitch_hz(mel, lengths)
    source = hift.source(pitch, (stored["hift.noise"] @ weights / weights.norm())[None])
    close_to(pitch[0], stored["hift.f0"].cpu(), traces.PITCH)
    close_to(source[0], stored["hift.source"].cpu(), traces.WAVEFORM)
    close_to(hift.waveform(mel, source, lengths)[0], stored["hift.waveform"].cpu(), traces.WAVEFORM)


async def talker_states(stages, rows):
    pages = stages.speech.talker.pool.take(len(rows))
    hidden = await traces.talker_pass(stages, rows, pages)
    stages.speech.talker.pool.give_back(pages)
    return hidden


def code_rows(talker, codes):
    codes = torch.tensor(codes, dtype=torch.long, device=talker.platform.device)
    return talker.embed_codes(codes).cpu()


@pytest.mark.parametrize("name", traces.RUNS)
async def test_talker_states_in_duplex_runs(stages, name):
    talker, stored, rows = stages.speech.talker.talker, arrays(name), []
    for unit in (each for each in record(name)["units"] if "talker" in each):
        key, codes = f"u{unit['index']:02}", unit["talker"]["codes"]
        rows = rows if unit["talker"]["start_position"] else []
        rows += [stored[f"{key}.talker_condition"], code_rows(talker, codes)]
        hidden = (await talker_states(stages, torch.cat(rows)))[-len(codes) - 1 :]
        if f"{key}.talker_hidden" in stored:
            close_to(hidden, stored[f"{key}.talker_hidden"], traces.HIDDEN)
        if (logits := stored.get(f"{key}.talker_first_logits")) is not None:
            close_to(talker.logits(hidden)[0], logits, traces.TALKER_LOGITS)
    assert rows


@pytest.mark.parametrize("case", ["given_text", "given_text_no_reference"])
async def test_reading_aloud(model, stages, case):
    given, stored = record("tts")[case], arrays("tts")
    (start, end), log = given["span"], traces.watch()
    voice = Voice(reference=stages.voices.default if given["reference_audio"] else None)
    request = SpeechRequest(ReadAloud(given["text"]), voice, traces.GREEDY)
    chunks = model.text_to_speech.speak(request, background())
    samples = np.concatenate([chunk.samples async for chunk in chunks])

    prefills, unknown = of_kind(log, ExtendRequest), stages.tokens.id("<unk>")
    prompt = traces.plain_ids(token for item, _ in prefills for token in item.tokens)
    assert prompt == [-1 if id_ == unknown else id_ for id_ in given["prompt_ids"][:end]]
    hidden = torch.cat([result.hidden for _, result in prefills])
    close_to(hidden[start:], stored[f"{case}.thinker_hidden"], traces.HIDDEN)
    await check_reading(stages, case, log)
    assert len(samples) == 960 * (len(given["codes"]) + 3)


async def check_reading(stages, case, log):
    talker, codes, stored = stages.speech.talker.talker, record("tts")[case]["codes"], arrays("tts")
    utterances, condition = of_kind(log, TalkerRequest), stored[f"{case}.talker_condition"]
    close_to(traces.embed_inputs(talker, utterances[0][0].inputs), condition, traces.CONDITION)
    drawn = [code for _, some in utterances for code in some]
    assert drawn[: len(codes) + 1] == [*codes, talker.end_code]
    hidden = await talker_states(stages, torch.cat([condition, code_rows(talker, codes)]))
    close_to(hidden[len(condition) - 1 :], stored[f"{case}.talker_hidden"], traces.HIDDEN)


async def test_an_answer_that_the_thinker_writes_itself(stages):
    """No route generates this way; the trace still holds the stages to the authors' numbers."""
    given, stored = record("tts")["generated"], arrays("tts")
    voice = await stages.voices.get(None, urgent())
    reference, unknown = iter(voice.reference), stages.tokens.id("<unk>")
    tokens = [next(reference) if id_ == unknown else id_ for id_ in given["prompt_ids"]]
    slot = stages.take_slot()
    request = ExtendRequest(slot.thinker, 0, tokens + given["generated_ids"][:-1])
    results = await stages.thinker.extend(stages.scheduler, request, urgent())
    stages.release_slot(slot)
    hidden = torch.cat([result.hidden for result in results])
    logits = stages.thinker.vocabulary.head(hidden[len(tokens) - 1 :])
    close_to(logits[0], stored["generated.first_logits"], traces.LOGITS)
    assert logits.argmax(-1).tolist() == given["generated_ids"]
    close_to(hidden[slice(*given["span"])], stored["generated.thinker_hidden"], traces.HIDDEN)

    spoken = zip(given["span_ids"], range(*given["span"]), strict=True)
    words, turn = (
        [TalkerInput(id_, Embedded(hidden, row)) for id_, row in spoken],
        await begin_turn(stages),
    )
    log = traces.watch()
    while len(await turn.read_on(words, urgent())) == DRAWS:
        pass
    turn.close()
    await check_reading(stages, "generated", log)
