"""Qwen3-TTS on the emulated card."""

import asyncio
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from omni_duplex.models import ModelOptions, load_model
from omni_duplex.platforms.npu import NpuPlatform
from tests.platforms.npu.emulated_card import ATTENTION, Graph
from tests.platforms.npu.vendor_kernels import KERNELS
from tests.support import qwen3_tts as traces

pytestmark = [pytest.mark.cpu, pytest.mark.tts]

core, advanced = pytest.mark.core_model, pytest.mark.advanced_model
SHORTEST = "custom_dialect_capped"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=core if n == SHORTEST else advanced) for n in traces.RUNS]
)
async def test_a_trace(card, name):
    with closing(traces.load_tiny(traces.RUNS[name]["checkpoint"], "npu")) as model:
        await traces.replay(model.text_to_speech, name)
    assert card.calls.keys() == KERNELS.keys() - {ATTENTION}


@pytest.fixture
def real_heads(tmp_path):
    """The tiny Base configuration, with heads as wide as the real model's."""
    folder = shutil.copytree(traces.TINY / "base", tmp_path / "model")
    files = folder / "config.json", folder / "speech_tokenizer/config.json"
    model, codec = (json.loads(file.read_text()) for file in files)
    model["talker_config"]["head_dim"] = 128
    model["talker_config"]["code_predictor_config"] |= {"head_dim": 128, "num_hidden_layers": 1}
    codec["decoder_config"]["head_dim"] = 64
    for file, config in zip(files, (model, codec), strict=True):
        file.write_text(json.dumps(config))
    return folder


def speak_together(folder, platform, graphs):
    """The audio of two streams, and the operations that fell back."""

    async def speak(tts):
        fields = {"ref_audio": True, "ref_text": "Hello.", "script": {"frames": 3}, "seed": 1}
        texts = "Hi.", "Hello there, how are you?"
        return await asyncio.gather(*(traces.audio(tts, input=each, **fields) for each in texts))

    options = ModelOptions(
        str(folder), platform, "bfloat16", "dummy", max_sessions=2, graphs=graphs
    )
    with closing(load_model(options)) as model:
        audio = np.stack(asyncio.run(speak(model.text_to_speech)))
        return audio, model.text_to_speech.stages.scheduler.platform.fallbacks


@advanced
def test_bfloat16_at_the_real_head_sizes_runs_in_graphs_and_never_falls_back(
    card, real_heads, monkeypatch
):
    monkeypatch.setattr(NpuPlatform, "max_batch_tokens", 30)  # fewer graphs to capture
    audio, fallbacks = speak_together(real_heads, "npu", graphs=True)
    assert Graph.replays and not fallbacks
    assert card.calls.keys() == KERNELS.keys()
    assert card.attended == {
        ("TND", 128, torch.bfloat16),  # the Talker
        ("BSND", 128, torch.bfloat16),  # the predictor
        ("TND", 64, torch.bfloat16),  # the codec
    }
    assert audio.shape == (2, 3 * traces.FRAME_SAMPLES) and audio.any()
    eager, _ = speak_together(real_heads, "npu", graphs=False)
    np.testing.assert_allclose(audio, eager, atol=0.06)  # the traces' bound for bfloat16
