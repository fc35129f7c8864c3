"""The cascade's real weights on the emulated card."""

import pytest

from omni_duplex.platforms import select_platform
from tests.platforms.npu.emulated_card import ATTENTION, Graph
from tests.platforms.npu.vendor_kernels import KERNELS
from tests.platforms.real_weights import check_cascade, check_smollm2
from tests.support.cascade import SMALL_LLM

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


async def test_smollm2_in_float32_equals_transformers(card):
    await check_smollm2(select_platform("npu", "float32"))
    assert card.calls.keys() == KERNELS.keys() - {ATTENTION}


async def test_smollm2_in_bfloat16_runs_on_the_vendors_operators_in_graphs(card):
    platform = select_platform("npu", graphs=True)
    platform.max_batch_tokens = 32  # fewer graphs to capture, and the prompt comes in chunks
    await check_smollm2(platform)
    assert card.calls.keys() == KERNELS.keys()
    assert Graph.replays and not platform.fallbacks


async def test_the_cascade_in_bfloat16_hears_and_answers(card, caplog):
    await check_cascade("npu", llm=SMALL_LLM, stt="openai/whisper-tiny")
    assert card.calls[ATTENTION]
    assert not [message for message in caplog.messages if "attention" in message]
