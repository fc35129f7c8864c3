"""The one place where a session's input waits to be committed."""

from collections import deque

import numpy as np

from omni_duplex.core.pcm import Samples, silence

_MIN_CHUNK_SAMPLES = 256  # smaller appends are joined, so the bound on samples bounds chunks too


class AudioBuffer:
    """Positions count samples since the session opened."""

    def __init__(self) -> None:
        self.start_sample = 0
        self._chunks: deque[Samples] = deque()

    def append(self, samples: Samples) -> None:
        if self._chunks and len(self._chunks[-1]) < _MIN_CHUNK_SAMPLES:
            samples = np.concatenate([self._chunks.pop(), samples])
        self._chunks.append(samples)

    def read(self, start_sample: int, end_sample: int) -> Samples:
        pieces, at = [silence(0)], self.start_sample
        for chunk in self._chunks:
            if at >= end_sample:
                break
            if at + len(chunk) > start_sample:
                pieces.append(chunk[max(start_sample - at, 0) : end_sample - at])
            at += len(chunk)
        return np.concatenate(pieces)

    def drop_before(self, sample: int) -> None:
        while self._chunks and self.start_sample < sample:
            chunk = self._chunks.popleft()
            dropped = min(len(chunk), sample - self.start_sample)
            self.start_sample += dropped
            if dropped < len(chunk):
                self._chunks.appendleft(chunk[dropped:])
