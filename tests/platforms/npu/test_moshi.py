"""Moshi and PersonaPlex on the emulated card."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_duplex.core.settings import Instructions
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.moshi.options import SessionOptions
from tests.platforms.npu.emulated_card import ATTENTION, Graph
from tests.platforms.npu.vendor_kernels import KERNELS
from tests.support import moshi as traces

pytestmark = [pytest.mark.cpu, pytest.mark.omni]

core, advanced = pytest.mark.core_model, pytest.mark.advanced_model
SHORTEST = "personaplex_pinned"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=core if n == SHORTEST else advanced) for n in traces.RUNS]
)
async def test_a_trace(card, name):
    checkpoint, options = traces.model_of(name)
    with closing(traces.load_tiny(checkpoint, "npu", **options)) as model:
        await traces.replay(model, name)
    assert card.calls.keys() == KERNELS.keys() - {ATTENTION}


def write_real_heads(folder, name):
    """The tiny configuration, with heads as wide as the real model's."""
    lm, mimi = (
        json.loads((traces.TINY / name / file).read_text())
        for file in ("config.json", "mimi_config.json")
    )
    lm |= {"dim": 256, "depformer_dim": 128, "depformer_num_layers": 1}
    mimi["seanet"]["dimension"] = 128
    (folder / "config.json").write_text(json.dumps(lm))
    (folder / "mimi_config.json").write_text(json.dumps(mimi))


def talk_together(folder, graphs):
    """The audio of three calls, the last with a full window, and the operations that fell back."""

    async def talk(model):
        settings = replace(traces.settings_of("moshi_plain"), instructions=Instructions("Hi."))
        calls = [
            replace(settings, model_options=SessionOptions(history_frames=n)) for n in (0, 9, 999)
        ]
        return await asyncio.gather(
            *(traces.talk(model, c, traces.frames_from(0, 3)) for c in calls)
        )

    options = ModelOptions(str(folder), "npu", "bfloat16", "dummy", 3, 200, graphs=graphs)
    with closing(load_model(options)) as model:
        audio = np.stack([traces.sound_of(each) for each in asyncio.run(talk(model))])
        return audio, model.conversations.stages.scheduler.platform.fallbacks


@advanced
@pytest.mark.parametrize("name", ["moshi", "personaplex"])
def test_16_bits_at_the_real_head_sizes_run_in_graphs_and_never_fall_back(card, tmp_path, name):
    write_real_heads(tmp_path, name)
    audio, fallbacks = talk_together(tmp_path, graphs=True)
    assert Graph.replays and not fallbacks
    assert card.calls.keys() == KERNELS.keys()
    assert card.attended == {
        ("TND", 128, torch.bfloat16),  # the temporal transformer
        ("BSND", 64, torch.bfloat16),  # the depth transformer
        ("TND", 64, torch.float16),  # Mimi
    }
    assert audio.shape == (3, 3 * traces.FRAME_SAMPLES) and audio.any()
    eager, _ = talk_together(tmp_path, graphs=False)
    np.testing.assert_allclose(audio, eager, atol=0.033)  # the traces' bound for bfloat16
