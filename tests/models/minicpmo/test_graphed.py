"""Padded, bucketed and replayed batches give the traces' results too."""

import asyncio
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from omni_duplex.models import registry
from omni_duplex.models.minicpmo.stages.images import tile_size
from tests.support import minicpmo as traces
from tests.support.replaying import ReplayingCpu

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


def test_traces_through_padded_graphs(monkeypatch):
    monkeypatch.setattr(registry, "select_platform", lambda _, *options: ReplayingCpu(*options))
    model = traces.load_tiny(max_sessions=3)

    async def replay_together():
        names = "duplex_reference", "duplex_base_prefix", "duplex_camera"
        await asyncio.gather(*(traces.replay(model, name) for name in names))

    asyncio.run(replay_together())
    assert model.conversations.stages.scheduler.batches["thinker"][3]  # which the buckets pad to 4
    model.close()


def test_the_usual_cameras_run_in_graphs_from_the_start_and_see_the_same(monkeypatch):
    eager = traces.tiny_model().conversations.stages
    monkeypatch.setattr(registry, "select_platform", lambda _, *options: ReplayingCpu(*options))
    with closing(traces.load_tiny(max_sessions=1)) as model:
        stages = model.conversations.stages
        stages.scheduler.platform.capture = None
        graphs = traces.spy(monkeypatch, stages.vision)
        for size in (640, 480), (480, 640), (1280, 720), (720, 1280), (512, 512), (900, 200):
            width, height = tile_size(size, stages.config.vision)
            tiles = list(np.random.default_rng(0).integers(256, size=(3, height, width, 3)))
            tiles = [each.astype(np.uint8) for each in tiles]
            seen, expected = (
                each.scheduler.call_now(partial(each.vision.run, tiles)) for each in (stages, eager)
            )
            torch.testing.assert_close(seen, expected, atol=1e-5, rtol=1e-4)
            assert bool(graphs.pop("_encode", None)) == (size != (900, 200))
