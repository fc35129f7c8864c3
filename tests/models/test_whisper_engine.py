"""Whisper's network on the engine: against transformers, in batches and graphs, at every size."""

import asyncio
import json
from contextlib import aclosing, closing
from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch

from omni_duplex.core.errors import SetupError
from omni_duplex.core.settings import Transcription
from omni_duplex.engine.weights import Weights
from omni_duplex.models import ModelOptions, load_model, registry
from omni_duplex.models.whisper import RATE_HZ, encoder_stage
from omni_duplex.models.whisper.alignment import token_starts
from omni_duplex.models.whisper.config import Config
from omni_duplex.models.whisper.decoder_stage import DecoderStage
from omni_duplex.models.whisper.decoding import GreedyDecoder
from omni_duplex.models.whisper.network import Network
from omni_duplex.platforms.cpu import CpuPlatform
from tests.support import whisper
from tests.support.priority import background, urgent
from tests.support.replaying import ReplayingCpu

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = whisper.recording("questions/capital.wav")
# Width, encoder and decoder layers, mel bins and vocabulary.
SIZES = {
    "tiny.en": (384, 4, 4, 80, 51864),
    "base": (512, 6, 6, 80, 51865),
    "small": (768, 12, 12, 80, 51865),
    "medium": (1024, 24, 24, 80, 51865),
    "large-v2": (1280, 32, 32, 80, 51865),
    "large-v3": (1280, 32, 32, 128, 51866),
    "large-v3-turbo": (1280, 32, 4, 128, 51866),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(whisper.layout(64, 1, 2)))
    return str(tmp_path)


@pytest.fixture
def dummy(folder):
    with closing(load_model(ModelOptions(folder, "cpu", load_format="dummy"))) as model:
        yield model


@pytest.mark.parametrize("size", SIZES)
def test_every_size_reads_the_tensors_that_transformers_has(size):
    class Recording(dict):
        def read(self, name, shape):
            self[name] = shape
            return torch.empty(shape, device="meta")

    raw, platform, read = whisper.layout(*SIZES[size]), CpuPlatform("bfloat16"), Recording()
    platform.device = torch.device("meta")
    Network(Weights(read, platform, platform.dtype), Config.parse(raw, {}))
    assert read == {name: x.shape for name, x in whisper.reference_model(raw).named_parameters()}


async def test_an_encoder_that_stops_after_every_step_follows_transformers(monkeypatch):
    monkeypatch.setattr(encoder_stage, "SLICE_S", -1)
    platform = CpuPlatform("float32")
    platform.max_batch_tokens = 200  # three short windows to a batch, and a prompt in two chunks
    batches = await whisper.check_against_transformers(platform)
    assert batches["whisper_encoder"] == {3: 7, 1: 14}


async def test_padded_graphs_follow_transformers_and_are_all_captured_at_the_start(monkeypatch):
    platform, run = ReplayingCpu("float32"), DecoderStage.run
    platform.max_batch_tokens = 256

    def run_without_capturing(stage, items):
        platform.capture = None
        return run(stage, items)

    monkeypatch.setattr(DecoderStage, "run", run_without_capturing)
    batches = await whisper.check_against_transformers(platform)
    assert batches["whisper_encoder"][3] and batches["whisper_decoder"][5]


@pytest.mark.parametrize("positions", [448, 19])
async def test_graphs_make_several_tokens_a_batch_while_there_is_room(
    tmp_path, monkeypatch, positions
):
    config = whisper.layout(64, 1, 2) | {"max_target_positions": positions}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(registry, "select_platform", lambda *_: ReplayingCpu("float32"))
    options = {"load_format": "dummy", "family_options": {"dummy_tokens_per_s": 6}}
    with closing(load_model(ModelOptions(str(tmp_path), **options))) as model:
        await whisper.check_script(model, tokens_per_s=6, copies=1)
        # The language, the prompt, a run of eight, and the last five tokens together or alone.
        assert model.usage().batches["whisper_decoder"] == {1: 4 if positions == 448 else 8}


async def test_random_weights_need_only_a_config_and_hear_a_script(folder):
    options = ModelOptions(folder, load_format="dummy", family_options={"dummy_tokens_per_s": 9})
    with closing(load_model(options)) as model:
        await whisper.check_script(model, tokens_per_s=9)
    with pytest.raises(SetupError, match="needs --load-format dummy"):
        load_model(ModelOptions(folder, family_options=options.family_options))


async def test_a_recording_batches_its_windows_and_leaves_slots_to_others(dummy, monkeypatch):
    transcriber, decode = dummy.speech_to_text, GreedyDecoder.decode
    held, all_held, may_go = [], asyncio.Event(), asyncio.Event()

    async def hold_long_windows(decoder, samples, *arguments):
        if len(samples) > 10 * RATE_HZ:
            held.append(len(samples))
            if len(held) == transcriber._slots.recordings.size:
                all_held.set()
            await may_go.wait()
        return await decode(decoder, samples, *arguments)

    monkeypatch.setattr(GreedyDecoder, "decode", hold_long_windows)
    long = np.resize(whisper.recording(), 170 * RATE_HZ)
    parts = transcriber.transcribe_parts(
        long, Transcription(), background(), translates=False, times_words=False
    )
    async with aclosing(parts):
        first = asyncio.ensure_future(anext(parts))
        await all_held.wait()
        for ticket in urgent(), background():
            assert (await transcriber.transcribe(QUESTION, Transcription(), ticket)).text
        may_go.set()
        assert (await first).text
    assert max(dummy.usage().batches["whisper_decoder"]) > 1
    assert asyncio.all_tasks() <= {asyncio.current_task(), transcriber._decoder._scheduler._pump}
    assert len(transcriber._slots.recordings._free) == transcriber._slots.recordings.size


def test_too_little_memory_is_named(folder, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "free_memory_bytes", lambda _: 1 << 20)
    with pytest.raises(SetupError, match="Whisper's caches need"):
        load_model(ModelOptions(folder, "cpu", load_format="dummy"))


def test_alignment_heads_that_do_not_exist_give_way_to_the_upper_layers(caplog):
    config = Config.parse(whisper.layout(128, 1, 2), {"alignment_heads": [[0, 0], [7, 1]]})
    assert config.alignment_heads == ((1, 0), (1, 1))
    assert "alignment_heads" in caplog.text


@pytest.mark.parametrize("shape", [(1, 5), (4, 7), (5, 3), (3, 1)])
def test_the_alignment_is_the_best_of_all_paths(shape):
    def total(starts):
        ends = [*starts[1:], shape[1] - 1]
        # A token may share the frame at which the next one begins, and must if it has no other.
        return sum(
            row[start:end].sum()
            + (row[end] if start == end or at == len(ends) - 1 else max(row[end], 0))
            for at, (row, start, end) in enumerate(zip(scores, starts, ends, strict=True))
        )

    for seed in range(10):
        scores = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
        paths = combinations_with_replacement(range(shape[1]), shape[0] - 1)
        assert token_starts(scores) == list(max(((0, *each) for each in paths), key=total))
