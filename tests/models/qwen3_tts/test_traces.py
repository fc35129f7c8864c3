"""The authors' outputs, at the tolerances of the traces' README."""

import asyncio
import json
import random
from contextlib import closing

import numpy as np
import pytest
import torch

from omni_duplex.engine.weights import open_safetensors
from omni_duplex.models import registry
from omni_duplex.models.qwen3_tts.config import read_config
from omni_duplex.models.qwen3_tts.networks import Networks
from omni_duplex.models.qwen3_tts.pacing import Pacing
from omni_duplex.models.qwen3_tts.stages.codec import CodecRequest
from omni_duplex.platforms import select_platform
from tests.support import qwen3_tts as traces
from tests.support.priority import background
from tests.support.qwen3_tts import CHECKPOINTS, RUNS, arrays, assert_close, everywhere
from tests.support.replaying import ReplayingCpu

pytestmark = pytest.mark.tts

core, advanced = pytest.mark.core_model, pytest.mark.advanced_model
CODES_AND_END = [*range(64), 166]


def record(monkeypatch, owner, name):
    """A list that receives the arguments and the result of each call."""
    calls, function = [], getattr(owner, name)

    def recording(*arguments):
        calls.append((*arguments, function(*arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(owner, name, recording)
    return calls


@everywhere
@traces.every_run
async def test_every_tensor_of_a_run(tiny, monkeypatch, name, place):
    run, stored = RUNS[name], arrays(name)
    tts = tiny(run["checkpoint"], graphs=False)
    stage = tts.stages.talker
    embedded, heads = (record(monkeypatch, stage.talker, each) for each in ("embed", "head"))
    draws = record(monkeypatch, tts.stages.scheduler.platform, "sample")
    batches = record(monkeypatch, stage, "run")
    await traces.replay(tts, name)

    frames = [frame for _, (frame,) in batches]
    assert [frame[0] for frame in frames] == run["draws"]
    assert frames[:-1] == run["codes"]
    assert_close(embedded[0][-1], stored["prompt"], 5e-5)
    hidden, logits = (torch.cat(each) for each in zip(*heads, strict=True))
    assert_close(hidden, stored["hidden"], 5e-5)
    assert_close(logits[0], stored["first_logits"], 5e-4)
    assert_close(logits.cpu()[:, CODES_AND_END], stored["logits"], 5e-4)
    for frame, expected in zip((0, run["frames"] - 1), stored["predictor_logits"], strict=True):
        later = draws[16 * frame + 1 : 16 * frame + 16]
        assert_close(torch.cat([call[0] for call in later]), expected, 5e-4)


async def replay_mixed(tts, checkpoint, monkeypatch):
    """Its runs and two that sample. There are too few slots, so some join the others' steps."""
    names, batches = traces.runs_of(checkpoint), record(monkeypatch, tts.stages.talker, "run")
    sampled = traces.fields_of(names[0]) | {"temperature": 1.0, "subtalker_top_p": 0.5, "seed": 1}
    others = [sampled | {"top_k": 5, "max_new_tokens": 3}, sampled | {"top_k": 500}]
    monkeypatch.setattr(Pacing, "ends_chunk", lambda *_: False)  # none leaves for the codec
    await asyncio.gather(
        *(traces.speak(tts, {"max_new_tokens": 12} | each) for each in others),
        *(traces.replay(tts, name) for name in [*names, names[0]]),
    )
    assert max(len(items) for items, _ in batches) == 3
    assert any(len({len(item.inputs) == 1 for item in items}) == 2 for items, _ in batches)


@everywhere
@pytest.mark.parametrize(
    "checkpoint",
    [pytest.param(c, marks=core if c == "custom-voice" else advanced) for c in CHECKPOINTS],
)
async def test_runs_in_a_mixed_batch(tiny, monkeypatch, checkpoint, place):
    await replay_mixed(tiny(checkpoint), checkpoint, monkeypatch)


@core
@pytest.mark.cpu
async def test_runs_through_padded_graphs_with_prompts_in_parts(monkeypatch):
    monkeypatch.setattr(registry, "select_platform", lambda _, *options: ReplayingCpu(*options))
    monkeypatch.setattr(ReplayingCpu, "max_batch_tokens", 20)
    with closing(traces.load_tiny("base")) as model:
        await replay_mixed(model.text_to_speech, "base", monkeypatch)


@everywhere
@traces.every_run
async def test_runs_in_any_chunk_sizes(tiny, monkeypatch, name, place):
    sizes = random.Random(name)
    monkeypatch.setattr(Pacing, "ends_chunk", lambda *_: sizes.random() < 0.4)
    assert len(await traces.replay(tiny(RUNS[name]["checkpoint"]), name)) > 1
    monkeypatch.undo()
    whole = await traces.replay(tiny(RUNS[name]["checkpoint"]), name, initial_codec_chunk_frames=30)
    assert len(whole) == 1


@core
@everywhere
async def test_the_codec_streams_what_one_pass_gives_far_beyond_its_window(tiny, place):
    stages, stored = tiny("custom-voice").stages, arrays("codec")
    frames = stored["codes"].tolist()

    async def stream(slot, most_frames):
        sizes, pieces, at = random.Random(slot), [], 0
        while at < len(frames):
            request = CodecRequest(slot, at, frames[at : at + sizes.randint(1, most_frames)])
            pieces.append(await stages.codec.decode(stages.scheduler, request, background()))
            at += len(request.frames)
        return np.concatenate(pieces).reshape(len(frames), -1)

    stages.scheduler.batches.clear()
    for samples in await asyncio.gather(stream(0, 5), stream(1, 12), stream(2, 40)):
        assert_close(samples[stored["frames"].numpy()], stored["waveform"], 5e-5)
    assert max(stages.scheduler.batches["tts_codec"]) > 1


@core
@everywhere
def test_the_encoders_of_a_clip(platform_name, place):
    folder, stored = traces.TINY / "base", arrays("reference")
    platform = select_platform(platform_name, "bfloat16")  # they keep to float32 even so
    sources = open_safetensors(folder), open_safetensors(folder / "speech_tokenizer")
    speaker, codec = Networks(*sources, read_config(folder), platform).encoders
    samples = platform.upload(traces.clip().samples_24k)
    assert_close(speaker.log_mel(samples).T[::8], stored["mel"], 5e-4)
    assert_close(speaker(samples), stored["speaker_embedding"], 5e-5)
    assert_close(codec.latent(samples), stored["encoder_latent"], 5e-5)
    assert codec(samples).tolist() == stored["codes"].tolist()


@core
@everywhere
@pytest.mark.parametrize("case", ["default", "narrow"])
async def test_draws_are_made_from_the_authors_probabilities(tiny, monkeypatch, case, place):
    """The Talker is given their logits and their earlier draws."""
    recorded, stored = json.loads((traces.TRACES / "sampling.json").read_text()), arrays("sampling")
    settings, draws = recorded[case]["settings"], recorded[case]["draws"]
    tts = tiny("custom-voice", graphs=False)
    platform, first_shares, later_shares = tts.stages.scheduler.platform, [], []

    def head(hidden):
        logits = torch.full((1, 1088), 99.0)  # which must all be masked
        logits[0, CODES_AND_END] = stored[f"{case}.logits"][len(first_shares)]
        return logits.to(hidden.device)

    def sample(logits, sampling):
        if is_later := logits.shape[1] == 64:
            logits = stored[f"{case}.predictor_logits"][len(later_shares) % 4][None]
        scores = logits.to(platform.device)
        kept = scores.masked_fill(scores < platform.lowest_kept(scores, sampling), -torch.inf)
        shares = (kept / sampling.temperature).softmax(-1)[0].cpu()
        (later_shares if is_later else first_shares).append(shares)
        return torch.tensor([0 if is_later else draws[len(first_shares) - 1]]).to(platform.device)

    monkeypatch.setattr(tts.stages.talker.talker, "head", head)
    monkeypatch.setattr(platform, "sample", sample)
    fields = {"input": "Hello.", "max_new_tokens": len(draws)}
    await traces.speak(tts, fields | ({} if case == "default" else settings))
    assert_close(torch.stack(first_shares)[:, CODES_AND_END], stored[f"{case}.probs"], 2e-6)
    assert_close(torch.stack(later_shares[:4]), stored[f"{case}.predictor_probs"], 2e-6)


@core
@everywhere
async def test_bfloat16_stays_near_the_traces_when_fed_their_codes(tiny, monkeypatch, place):
    run, stored = RUNS["custom_whole"], arrays("custom_whole")
    tts = tiny("custom-voice", dtype="bfloat16", graphs=False)
    platform, logits = tts.stages.scheduler.platform, []
    codes = iter([*np.ravel(run["codes"]), run["draws"][-1], *[0] * 15])

    def sample(scores, _):
        logits.append(scores)
        return torch.tensor([next(codes)]).to(platform.device)

    monkeypatch.setattr(platform, "sample", sample)
    heads = record(monkeypatch, tts.stages.talker.talker, "head")
    samples = await traces.audio(tts, **traces.fields_of("custom_whole"))
    assert_close(torch.cat([hidden for hidden, _ in heads]), stored["hidden"], 0.09)
    assert_close(torch.cat(logits[1:16]), stored["predictor_logits"][0], 0.7)
    assert_close(samples, stored["pcm"] / 32767, 0.06)
