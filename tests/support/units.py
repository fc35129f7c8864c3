"""Steps a MiniCPM-o conversation unit by unit, with no server."""

import asyncio
from contextlib import asynccontextmanager

from omni_duplex.core import outputs
from omni_duplex.core.model import Heard
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Duplex, Settings
from omni_duplex.models.minicpmo.options import SessionOptions
from tests.support import minicpmo as traces


def duplex(opening=None, speaks=False, **options):
    own = {name: options.pop(name) for name in SessionOptions.model_fields.keys() & options}
    own.setdefault("early_audio", False)
    turns = Duplex(model_decides=True, **options)
    return Settings(
        None,
        opening,
        speaks,
        turn_detection=None,
        sampling=traces.GREEDY,
        duplex=turns,
        model_options=SessionOptions(voice_in_prompt=False, **own),
    )


@asynccontextmanager
async def opened(model, settings):
    conversation = await model.conversations.open(settings)
    try:
        yield conversation
    finally:
        await conversation.close()


async def until(conversation, kind):
    told = []
    while not told or not isinstance(told[-1], kind):
        told.append(await asyncio.wait_for(conversation.next_output(), 60))
    return [each for each in told if not isinstance(each, outputs.Scanned)]


async def unit(conversation, samples=None, **hints):
    conversation.hear(Heard(silence(16_000) if samples is None else samples, **hints))
    return await until(conversation, outputs.UnitEnded)
