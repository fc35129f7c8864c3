"""One real cascade for all test modules, and real speech to talk to it with."""

import asyncio
import atexit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache

import numpy as np

from omni_duplex.audio.resample import resample
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.core.settings import ReadAloud, Sampling, Settings
from omni_duplex.models import load_model
from omni_duplex.models.cascade.options import DEFAULT_TTS, SessionOptions
from omni_duplex.models.options import ModelOptions
from tests.support.priority import urgent
from tests.support.scripted import INPUT_RATE_HZ
from tests.support.upstream import fake_upstream

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def shared_cascade():
    """Loaded on first use. Close every conversation that you open, but never the model.

    It serves one event loop at a time: while a server holds it, reach it through that server.
    """
    model = load_model(ModelOptions(platform="cpu", llm=SMALL_LLM, max_sessions=4))
    atexit.register(model.close)
    return model


@contextmanager
def scripted_cascade():
    """A cascade whose chat model is a `FakeUpstream`, and that upstream."""
    with fake_upstream() as upstream:
        options = ModelOptions(llm_url=upstream.url, stt="openai/whisper-tiny", max_sessions=32)
        with closing(load_model(options)) as model:
            yield model, upstream


@cache
def speech(text, rate_hz=INPUT_RATE_HZ, pause_s=0.0):
    """Samples of `text` in the cascade's own voice, the same every time, and a pause after it."""

    async def speak():
        request = SpeechRequest(ReadAloud(text), sampling=Sampling(seed=1))
        return [
            chunk.samples
            async for chunk in shared_cascade().text_to_speech.speak(request, urgent())
        ]

    with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
        samples = np.concatenate(thread.submit(asyncio.run, speak()).result())
    samples = resample(samples, OUTPUT_RATE_HZ, rate_hz)
    return np.concatenate([samples, silence(int(pause_s * rate_hz))])


def load_piper(voice=None):
    """A model that is only a voice."""
    return load_model(ModelOptions(voice or DEFAULT_TTS))


def settings_with(chat_template_kwargs=(), **settings):
    options = SessionOptions.model_construct(chat_template_kwargs=dict(chat_template_kwargs))
    return Settings(**settings, model_options=options)
