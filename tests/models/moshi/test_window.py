"""Which positions a step sees, and where they stand, however long the call."""

import numpy as np
import pytest
import torch

from omni_duplex.engine.cache.kv_cache import CacheShape, PagePool
from omni_duplex.models.moshi.nn.rotary import rotary_angles
from omni_duplex.models.moshi.window import Window, window_metadata
from omni_duplex.platforms.cpu import CpuPlatform

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


@pytest.mark.parametrize("page_size", [32, 48, 128])
@pytest.mark.parametrize(
    ("size", "prefilled"), [(13, 0), (256, 0), (60, 49), (256, 128), (700, 511), (700, 699)]
)
def test_a_step_sees_the_pinned_start_and_the_newest_of_the_rest(
    monkeypatch, page_size, size, prefilled
):
    monkeypatch.setattr(CpuPlatform, "page_size", page_size)
    tokens = size + page_size * bool(prefilled)
    pool = PagePool(CacheShape(1, 1, 2, torch.float32), tokens, CpuPlatform())
    window = Window(pool, np.random.default_rng(0).permutation(pool.take(tokens)), prefilled)
    pinned = min(prefilled, 480 if page_size == 48 else 512)
    held = np.full((pool.page_count + 1) * page_size, -1)  # the position in each slot
    held[pool.slots(window.pages, 0, prefilled)] = range(prefilled)
    for now in range(prefilled, 2 * size + 5):
        metadata = window_metadata(pool, size, [window], [now], 2, is_paired=bool(prefilled))
        held[metadata.slots[0]] = now
        rows = zip(metadata.page_table, metadata.kv_lengths, strict=True)
        seen = [sorted(held[pool.slots(pages, 0, length)]) for pages, length in rows if length]
        newest = list(range(pinned, now + 1))[pinned - size :]
        assert seen == ([list(range(pinned)), newest] if prefilled else [newest])


def test_a_week_into_a_call_neighbouring_positions_still_differ_by_one():
    week = 7 * 24 * 3600 * 25
    first, second, one = rotary_angles(np.array([week, week + 1, 1], np.int32), 64, 10_000)
    np.testing.assert_allclose(np.exp(1j * (second - first)), np.exp(1j * one), atol=2e-6)
