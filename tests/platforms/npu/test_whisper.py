"""Whisper with random weights on the emulated card."""

import json
from contextlib import closing

import pytest
import torch

from omni_duplex.models import ModelOptions, load_model
from omni_duplex.platforms import select_platform
from tests.platforms.npu.emulated_card import Graph
from tests.support import whisper

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.mark.parametrize("graphs", [False, True])
async def test_batches_in_bfloat16_follow_transformers(card, graphs):
    platform = select_platform("npu", graphs=graphs)
    platform.max_batch_tokens = 140  # fewer graphs to capture
    await whisper.check_against_transformers(platform)
    assert card.attended == {("BSND", 64, torch.bfloat16), ("TND", 64, torch.bfloat16)}
    assert bool(Graph.replays) == graphs and not platform.fallbacks


async def test_words_are_timed(card, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(whisper.layout(64, 1, 2)))
    with closing(load_model(ModelOptions(str(tmp_path), "npu", load_format="dummy"))) as model:
        await whisper.check_script(model, copies=1)
