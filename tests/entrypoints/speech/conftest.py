import asyncio
import base64
from pathlib import Path

import pytest

from omni_duplex.core.errors import Exhausted, SpeechCutShort
from tests.support.cascade import load_piper
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

SPEECH_WAV = Path(__file__).parents[2] / "fixtures" / "minicpmo-traces" / "inputs" / "speech.wav"


class Probe(ScriptedModel):
    """Says 0.1 s for each word, and does what some words say."""

    def __init__(self):
        super().__init__(clones_voices=True)
        self.requests = []
        self.transcribed = []
        self.running = self.chunk_count = 0

    async def speak(self, request, ticket):
        self.requests.append(request)
        words = request.text.text.rstrip(".").lower().split()
        self.running += 1
        try:
            if "full" in words:
                raise Exhausted("No room.")
            if "stuck" in words:
                await asyncio.Event().wait()
            async for chunk in super().speak(request, ticket):
                self.chunk_count += 1
                yield chunk
            if "hang" in words:
                await asyncio.Event().wait()
            if "ramble" in words:
                raise SpeechCutShort
            if "crash" in words:
                raise RuntimeError("a secret of the server")
        finally:
            self.running -= 1

    async def transcribe(self, samples, options, ticket):
        self.transcribed.append((len(samples), options))
        return await super().transcribe(samples, options, ticket)


@pytest.fixture
def probe():
    return Probe()


@pytest.fixture
def probed(probe):
    with serve(probe) as served:
        yield served


@pytest.fixture(scope="package")
def piper():
    """A server whose speech is the real default voice."""
    speaker, model = load_piper(), ScriptedModel(times_words=True)
    model.speak, model.voices = speaker.text_to_speech.speak, speaker.voices
    with serve(model) as served:
        yield served
    speaker.close()


@pytest.fixture
def ref_audio():
    return "data:audio/wav;base64," + base64.b64encode(SPEECH_WAV.read_bytes()).decode()
