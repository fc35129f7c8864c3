"""The real models that the stress tests run on, and what their sessions ask of them."""

import gc
from pathlib import Path

import numpy as np
import torch

from tests.support.cascade import SMALL_LLM
from tests.support.realtime import audio_of

MODELS = {
    "cascade": {"llm": SMALL_LLM, "stt": "openai/whisper-tiny"},
    "minicpmo": {"model": str(Path(__file__).parents[1] / "fixtures/minicpmo-tiny")},
}


def array_bytes():
    """The memory of all the arrays and tensors that this process holds."""
    gc.collect()
    holders, sizes = gc.get_objects(), {}
    # The collector does not track arrays, nor tuples and dicts that hold only such things.
    while holders:
        held = gc.get_referents(*holders)
        for each in held:
            if type(each) is np.ndarray:
                owner = each.base if type(each.base) is np.ndarray else each
                sizes[owner.ctypes.data] = owner.nbytes
            elif type(each) is torch.Tensor and each.is_cpu:
                sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        holders = [each for each in held if type(each) in (tuple, dict) and not gc.is_tracked(each)]
    return sum(sizes.values())


async def assert_answers(client):
    await client.say("Hello", max_output_tokens=8)
    events = await client.until("response.done")
    assert events[-1]["response"]["status"] in ("completed", "incomplete")
    assert audio_of(events)


async def ask_to_read(client):
    """Start a long response, which does not hang on what the model chooses to say."""
    content = [{"type": "input_text", "text": "The river runs down to the sea. " * 40}]
    response = {
        "conversation": "none",
        "instructions": "You are a text-to-speech engine.",
        "input": [{"type": "message", "role": "user", "content": content}],
    }
    await client.send("response.create", response=response)
