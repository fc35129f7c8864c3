"""Changes of sample rate, whole or as a stream."""

import numpy as np

from omni_duplex.core.pcm import Samples


class Resampler:
    """Keeps the filter's state between chunks, so that the joins match resampling the whole."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self._stream = None
        if from_hz != to_hz:
            import soxr

            self._stream = soxr.ResampleStream(from_hz, to_hz, 1, dtype="float32")

    def process(self, samples: Samples, last: bool = False) -> Samples:
        """`last` gives out what the filter still holds; the next call begins a new stream."""
        if self._stream is None:
            return samples
        resampled: Samples = self._stream.resample_chunk(np.ascontiguousarray(samples), last)
        if last:
            self._stream.clear()
        return resampled


def resample(samples: Samples, from_hz: int, to_hz: int) -> Samples:
    return Resampler(from_hz, to_hz).process(samples, last=True)
