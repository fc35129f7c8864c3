"""A call under core's Session with no socket, whose every answer is a stretch of silence."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from omni_duplex.core import outputs
from omni_duplex.core.model import Heard
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Settings
from omni_duplex.runtime.conversation import BaseConversation
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.vad import RATE_HZ
from tests.support.minicpmo import speech


def talk(seconds):
    return speech()[3200:][: round(seconds * RATE_HZ)]


class Answering(BaseConversation):
    answer_s = 600

    async def generate(self, request, ticket):
        self.asked = request.items
        audio = silence(round(self.answer_s * OUTPUT_RATE_HZ))
        await self.outputs.put(outputs.Audio(request.response_id, audio))
        return outputs.Ended(request.response_id)


class Call:
    def __init__(self, conversation):
        self.conversation = conversation
        self.session = Session(conversation, conversation.settings)

    async def hear(self, *pieces):
        """The events that it all causes. Each tenth of a second is scanned before the next."""
        told, samples = [], np.concatenate(pieces)
        for start in range(0, len(samples), RATE_HZ // 10):
            told += self.session.append_audio(Heard(samples[start : start + RATE_HZ // 10]))
            told += await self.settle()
        return told

    async def settle(self):
        told, pipeline, queue = [], self.conversation.input, self.conversation.outputs
        for _ in range(5):
            await asyncio.sleep(0)
            while pipeline._unscanned_samples or queue._outputs or self.session.is_responding:
                if queue._outputs:
                    told += self.session.observe(await self.conversation.next_output())
                await asyncio.sleep(0.001)
            if pipeline._draft:  # as on a card, a transcript takes no time to speak of
                await asyncio.wait([pipeline._draft.text])
        return told

    async def answer(self):
        self.session.create_response()
        await self.settle()


@asynccontextmanager
async def open_call(detector, speech_to_text, detection):
    config = InputConfig(RATE_HZ, detector, 360, speech_to_text, needs_transcripts=True)
    conversation = Answering(config, Settings(turn_detection=detection))
    await conversation.start()
    try:
        yield Call(conversation)
    finally:
        await conversation.close()


def pause(seconds):
    return silence(round(seconds * RATE_HZ))


def count(told, kind):
    return sum(isinstance(event, kind) for event in told)
