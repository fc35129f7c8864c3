"""What FP8 costs real weights, and where its flags apply."""

import asyncio
import math
from contextlib import closing
from pydoc_data.topics import topics  # the prose of Python's language reference

import numpy as np
import pytest
import torch
import transformers

from omni_duplex.core.errors import SetupError
from omni_duplex.core.outputs import Audio
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.language_model import LanguageModel
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.platforms import select_platform
from omni_duplex.platforms.cpu import CpuPlatform
from omni_duplex.platforms.fp8 import FP8
from tests.support import minicpmo as traces
from tests.support.cascade import DEFAULT_TTS, SMALL_LLM
from tests.support.priority import urgent
from tests.support.units import duplex, opened, unit

BOTH = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


async def perplexity(folder, ids, *uses):
    platform = select_platform("cpu", "float32")
    platform.fp8_uses = dict.fromkeys(uses, False)
    with closing(Scheduler(platform)) as scheduler:
        model = LanguageModel(folder, scheduler, max_sessions=1)
        request = ExtendRequest(model.pool.take(len(ids)), 0, ids[:-1])
        results = await model.stage.extend(scheduler, request, urgent())
    logits = model.stage.vocabulary.head(torch.cat([each.hidden for each in results]))
    return math.exp(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])))


@pytest.mark.advanced_model
@pytest.mark.cpu
async def test_smollm2s_perplexity_is_at_most_three_percent_worse():
    folder = fetch(SMALL_LLM, ["*.json", "*.safetensors"])
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)[:2048]
    exact = await perplexity(folder, ids)
    lossy = await perplexity(folder, ids, "weights", "caches")
    print(f"Over {len(ids)} tokens: {lossy:.3f} against {exact:.3f}")
    assert exact != lossy <= 1.03 * exact


@pytest.mark.core_model
@pytest.mark.parametrize("platform", traces.PLATFORMS[:2])
def test_minicpmo_talks_and_slides_with_half_the_caches(platform):
    async def talk(model):
        script = Script(units=[{"tokens": 3}], history_units=25)
        async with opened(model, duplex(speaks=True, script=script)) as conversation:
            told = [each for _ in range(4) for each in await unit(conversation)]
        return np.concatenate([each.samples for each in told if isinstance(each, Audio)])

    options = {"max_sessions": 1, "max_context": 512, "load_format": "dummy"}
    with closing(traces.load_tiny(platform, **options, **BOTH)) as model:
        stages, slides = model.conversations.stages, []
        move = stages.thinker.move
        stages.thinker.move = lambda *arguments: slides.append(move(*arguments))
        samples = asyncio.run(talk(model))
    assert len(samples) == 3.84 * OUTPUT_RATE_HZ and 0 < np.abs(samples).max() <= 1
    assert len(slides) == 1
    caches = stages.thinker.pool.layers, stages.audio.pool.layers
    assert {half.dtype for layers in caches for layer in layers for half in layer} == {FP8}


@pytest.mark.core_model
@pytest.mark.cpu
def test_a_platform_without_fp8_refuses_the_flags(monkeypatch):
    monkeypatch.setattr(CpuPlatform, "has_fp8", False)
    with pytest.raises(SetupError, match="no FP8, so leave out --kv-cache-dtype fp8"):
        traces.load_tiny(kv_cache_dtype="fp8")


@pytest.mark.core_model
@pytest.mark.cpu
def test_a_model_that_takes_no_fp8_says_so(caplog):
    load_model(ModelOptions(DEFAULT_TTS, quantization="fp8")).close()
    assert "has no use for --quantization fp8" in caplog.text
