"""Padded, bucketed and replayed batches give the traces' results too."""

import asyncio

import pytest

from omni_duplex.models import registry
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
