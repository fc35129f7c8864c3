"""A loaded Piper voice, shared fairly between requests."""

import time
from collections.abc import AsyncGenerator
from pathlib import Path

import numpy as np

from omni_duplex.core.model import SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReadAloud, Sampling
from omni_duplex.engine.priority import PriorityPolicy
from omni_duplex.engine.workers import Workers, usable_cores
from omni_duplex.models.family import VoiceListing
from omni_duplex.models.piper.synthesis import Synthesis
from omni_duplex.models.piper.voice import PiperVoice
from omni_duplex.runtime.phonemizer import Phonemizer

_WARM_UP = SpeechRequest(ReadAloud("1, 2, 3, 4, 5."), sampling=Sampling(seed=0))  # any language
# Piper scales each finished sentence to its peak. A stream cannot, so one gain is set at loading.
_WARM_UP_PEAK = 0.55
_MAX_GAIN = 4.0
# Requests that have had less audio go first; from this much on, they take turns.
_HEAD_START_S = 10.0


class PiperTts:
    def __init__(
        self, model: Path, config: Path, listing: VoiceListing, policy: PriorityPolicy
    ) -> None:
        self.capabilities, self.catalog = listing.capabilities, listing.catalog
        self.voices = tuple(listing.catalog.languages)
        cores = usable_cores()
        threads = min(max(cores // 2, 1), 4)
        self._phonemizer = Phonemizer(config)  # it starts up while the voice loads
        try:
            self._voice = PiperVoice(model, config, threads)
            warm_up = Synthesis(_WARM_UP, self._voice, self._phonemizer, gain=1).chunks()
            peak = np.abs(np.concatenate([chunk.samples for chunk in warm_up])).max()
        except BaseException:
            self._phonemizer.close()
            raise
        self._gain = min(_WARM_UP_PEAK / float(peak), _MAX_GAIN)
        self._workers = Workers(max(cores // threads, 2), "piper", policy)

    async def speak(
        self, request: SpeechRequest, ticket: Ticket
    ) -> AsyncGenerator[SpeechChunk, None]:
        """Text with nothing to speak gives no chunk."""
        if (name := request.voice.name) and name not in self._voice.speaker_ids:
            raise self.catalog.refusal(name)
        chunks = Synthesis(request, self._voice, self._phonemizer, self._gain).chunks()
        spoken_s = 0.0
        while chunk := await self._workers.run(
            lambda: next(chunks, None),
            ticket.until(time.monotonic() + min(spoken_s, _HEAD_START_S)),
        ):
            spoken_s += len(chunk.samples) / OUTPUT_RATE_HZ
            if len(chunk.samples) or chunk.words or chunk.left_out:
                yield chunk

    def close(self) -> None:
        self._phonemizer.close()  # first, since a worker may be waiting for it
        self._workers.close()
