"""One real cascade for all test modules, and real speech to talk to it with."""

import asyncio
import atexit
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from omni_duplex.audio.resample import resample
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import INPUT_RATE_HZ, OUTPUT_RATE_HZ, silence
from omni_duplex.core.settings import ReadAloud, Sampling
from omni_duplex.models.cascade import load_cascade
from omni_duplex.models.options import ModelOptions

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def shared_cascade():
    """Loaded on first use. Close every conversation that you open, but never the model.

    It serves one event loop at a time: while a server holds it, reach it through that server.
    """
    model = load_cascade(ModelOptions(platform="cpu", llm=SMALL_LLM, max_sessions=4))
    atexit.register(model.close)
    return model


@cache
def speech(text, rate_hz=INPUT_RATE_HZ, pause_s=0.0):
    """Samples of `text` in the cascade's own voice, the same every time, and a pause after it."""

    async def speak():
        request = SpeechRequest(ReadAloud(text), sampling=Sampling(seed=1))
        return [chunk.samples async for chunk in shared_cascade().speak(request)]

    with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
        samples = np.concatenate(thread.submit(asyncio.run, speak()).result())
    samples = resample(samples, OUTPUT_RATE_HZ, rate_hz)
    return np.concatenate([samples, silence(int(pause_s * rate_hz))])
