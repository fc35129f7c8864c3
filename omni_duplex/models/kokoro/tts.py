"""A loaded Kokoro, shared fairly between requests."""

import time
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path

from omni_duplex.core.model import Capabilities, SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReadAloud
from omni_duplex.engine.priority import PriorityPolicy
from omni_duplex.engine.workers import Workers, usable_cores
from omni_duplex.models.kokoro.network import Network
from omni_duplex.models.kokoro.synthesis import Synthesis
from omni_duplex.models.kokoro.voices import Voices
from omni_duplex.runtime.phonemizer import Phonemizer

_WARM_UP = SpeechRequest(ReadAloud("1"))  # any language
# Requests that have had less audio go first; from this much on, they take turns.
_HEAD_START_S = 10.0


class KokoroTts:
    capabilities = Capabilities()

    def __init__(
        self, graph: Path, vocabulary: Mapping[str, int], voices: Voices, policy: PriorityPolicy
    ) -> None:
        cores = usable_cores()
        threads = min(cores, 4)  # one thread barely keeps up with playback
        self.catalog, self.voices = voices.catalog, tuple(voices.languages)
        self._voices = voices
        self._phonemizer = Phonemizer()  # it starts up while the graph loads
        try:
            self._network = Network(graph, vocabulary, threads)
            next(Synthesis(_WARM_UP, self._network, voices, self._phonemizer).chunks())
        except BaseException:
            self._phonemizer.close()
            raise
        self._workers = Workers(max(cores // threads, 2), "kokoro", policy)

    async def speak(
        self, request: SpeechRequest, ticket: Ticket
    ) -> AsyncGenerator[SpeechChunk, None]:
        """Text with nothing to speak gives no chunk."""
        synthesis = Synthesis(request, self._network, self._voices, self._phonemizer)
        chunks, spoken_s = synthesis.chunks(), 0.0
        try:
            while chunk := await self._workers.run(
                lambda: next(chunks, None),
                ticket.until(time.monotonic() + min(spoken_s, _HEAD_START_S)),
            ):
                spoken_s += len(chunk.samples) / OUTPUT_RATE_HZ
                if len(chunk.samples) or chunk.left_out:
                    yield chunk
        finally:
            synthesis.stop()

    def close(self) -> None:
        self._phonemizer.close()  # first, since a worker may be waiting for it
        self._workers.close()
