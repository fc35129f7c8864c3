"""Whisper with random weights on real cards. Nothing is downloaded."""

import gc
from contextlib import closing

import pytest

from omni_duplex.models import ModelOptions, load_model
from omni_duplex.platforms import select_platform
from tests.support import whisper
from tests.support.marks import CARDS, hardware_marks

pytestmark = [pytest.mark.core_model, *hardware_marks(res=CARDS)]


@pytest.fixture(autouse=True)
def no_old_graphs():
    gc.collect()  # a graph that is freed while another is captured would spoil that capture


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 128), ("bfloat16", 128), ("bfloat16", 1280)]
)
async def test_batches_follow_transformers(platform_name, dtype, width, graphs):
    platform = select_platform(platform_name, dtype, graphs)
    batches = await whisper.check_against_transformers(platform, width)
    assert batches["whisper_encoder"][3] and max(batches["whisper_decoder"]) >= 3


async def test_turbo_with_random_weights_hears_its_script(platform_name):
    options = ModelOptions(str(whisper.TURBO), platform_name, load_format="dummy")
    with closing(load_model(options)) as model:
        await whisper.check_script(model, copies=20)
