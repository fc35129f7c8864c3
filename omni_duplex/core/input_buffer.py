"""The input side of a session: uncommitted audio, and whether the user is speaking."""

from collections import deque
from enum import Enum, auto

import numpy as np

from omni_duplex.core.items import new_id
from omni_duplex.core.pcm import Samples, silence

_MIN_CHUNK_SAMPLES = 256  # smaller appends are joined, so the bound on samples bounds chunks too


class InputPhase(Enum):
    QUIET = auto()
    SPEAKING = auto()


class InputBuffer:
    """Holds samples `start_sample` to `end_sample` of the session's input.

    QUIET --begin_speech--> SPEAKING --finish--> QUIET. `item_id` names the item that the next
    commit makes, so that speech events and the item share one id.
    """

    def __init__(self) -> None:
        self.phase = InputPhase.QUIET
        self.item_id = new_id("item")
        self.start_sample = 0
        self.end_sample = 0
        self._chunks: deque[Samples] = deque()

    def __len__(self) -> int:
        return self.end_sample - self.start_sample

    def append(self, samples: Samples) -> None:
        self.end_sample += len(samples)
        if self._chunks and len(self._chunks[-1]) < _MIN_CHUNK_SAMPLES:
            samples = np.concatenate([self._chunks.pop(), samples])
        self._chunks.append(samples)

    def begin_speech(self, start_sample: int) -> None:
        self.phase = InputPhase.SPEAKING
        self.drop_before(start_sample)

    def peek(self, end_sample: int) -> Samples:
        return np.concatenate([silence(0), *self._chunks])[: max(end_sample - self.start_sample, 0)]

    def finish(self, end_sample: int) -> None:
        """End the utterance at `end_sample`; later audio belongs to the next item."""
        self.drop_before(end_sample)
        self.phase = InputPhase.QUIET
        self.item_id = new_id("item")

    def drop_before(self, sample: int) -> None:
        while self._chunks and self.start_sample < sample:
            chunk = self._chunks.popleft()
            dropped = min(len(chunk), sample - self.start_sample)
            self.start_sample += dropped
            if dropped < len(chunk):
                self._chunks.appendleft(chunk[dropped:])
