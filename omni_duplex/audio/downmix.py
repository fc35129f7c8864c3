"""Several channels as one, without letting them cancel."""

import numpy as np

from omni_duplex.core.pcm import Samples

BLOCK_SAMPLES = 16_384  # enough to tell opposite polarity from chance
_BAND_BINS = 64


def downmix(channels: Samples) -> Samples:
    """[samples, channels] -> [samples]: their mean, but for channels of opposite polarity.

    A channel is inverted in each band where adding it would cancel over half of the energy.
    Bands are judged apart, since a loud hum that the channels share may hide an inverted voice.
    """
    length, count = channels.shape
    mean: Samples = channels @ np.full(count, 1 / count, np.float32)
    if count == 1 or not length:
        return mean
    size = 1 << (length - 1).bit_length()
    first, *others = np.fft.rfft(channels.T, size)  # each [bins]
    bands = np.arange(len(first)) // _BAND_BINS
    mix, has_inverted = first, False
    for spectrum in others:
        apart = np.bincount(bands, np.abs(mix) ** 2 + np.abs(spectrum) ** 2)
        cancels = np.bincount(bands, np.abs(mix + spectrum) ** 2) < apart / 2
        mix = mix + np.where(cancels[bands], -spectrum, spectrum)
        has_inverted |= bool(cancels.any())
    if not has_inverted:
        return mean
    return np.asarray(np.fft.irfft(mix, size)[:length] / count, np.float32).clip(-1, 1)
