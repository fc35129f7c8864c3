"""Where the first phrase is cut, on a clock that only the chat model's tokens advance."""

import asyncio
from types import SimpleNamespace

import pytest

from omni_duplex.core.model import SpeechChunk
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Settings
from omni_duplex.models.cascade import reply as reply_module
from omni_duplex.models.cascade.reply import Reply
from omni_duplex.runtime.output_queue import OutputQueue
from tests.support.priority import urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

CLAUSE = "It will be mild and dry in the city today,"


@pytest.mark.parametrize(
    ("token_s", "is_local", "is_awaited", "phrase"),
    [
        (0.007, True, True, "It will be mild,"),
        (0.007, True, False, CLAUSE),
        (0.007, False, True, CLAUSE),
        (0.001, True, True, CLAUSE),
        (0.045, True, True, "It will be mild and dry in,"),
    ],
)
async def test_only_a_fast_model_hurries_for_a_listener_who_waits(
    monkeypatch, token_s, is_local, is_awaited, phrase
):
    now_s, spoken = 1, asyncio.Queue()
    monkeypatch.setattr(reply_module, "time", SimpleNamespace(monotonic=lambda: now_s))

    async def write():
        nonlocal now_s
        for word in f"{CLAUSE} with some wind.".split():
            now_s += token_s
            yield f" {word}"

    async def speak(request, _ticket):
        spoken.put_nowait(request.text.text.strip())
        yield SpeechChunk(silence(2400))

    reply = Reply(Settings(), SimpleNamespace(speak=speak), OutputQueue(), urgent(), None, is_local)
    if is_awaited:
        reply.claim("resp", urgent())
    delivering = asyncio.create_task(reply.deliver(write()))
    assert await spoken.get() == phrase
    delivering.cancel()
