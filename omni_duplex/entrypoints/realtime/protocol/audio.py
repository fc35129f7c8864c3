"""Audio formats, and a client's audio on its way to the model's rate."""

import asyncio
from typing import NamedTuple

import pybase64  # the standard library's is slow, and holds the interpreter

from omni_duplex.audio.pcm import Encoding, decode_pcm
from omni_duplex.audio.resample import Resampler
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples, silence

_G711_RATE_HZ = 8000
# Longer audio is decoded off the event loop. Handing a 200 ms append to a thread would cost the
# loop eight times as much as decoding it does.
_INLINE_CHARACTERS, _INLINE_SAMPLES = 256 * 1024, 96_000


class WireFormat(NamedTuple):
    encoding: Encoding
    rate_hz: int

    @classmethod
    def of(cls, encoding: Encoding, pcm_rate_hz: int) -> "WireFormat":
        return cls(encoding, _G711_RATE_HZ if encoding.startswith("g711") else pcm_rate_hz)


def decode_base64(text: str, param: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise Refused("invalid_value", f"Invalid {param}: not base64.", param) from None


def _decode(text: str, encoding: Encoding, param: str) -> Samples:
    try:
        return decode_pcm(decode_base64(text, param), encoding)
    except ValueError as error:
        raise Refused("invalid_value", f"Invalid {param}: {error}.", param) from None


async def decode_audio(text: str, encoding: Encoding, param: str) -> Samples:
    if len(text) <= _INLINE_CHARACTERS:
        return _decode(text, encoding, param)
    return await asyncio.to_thread(_decode, text, encoding, param)


class AudioDecoder:
    """One stream of input, to the model's rate. At that rate, samples pass through untouched."""

    def __init__(self, rate_hz: int, model_rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self._model_rate_hz = model_rate_hz
        self._resampler = Resampler(rate_hz, model_rate_hz)

    def resample_packet(self, samples: Samples) -> Samples:
        return self._resampler.process(samples)

    async def resample(self, samples: Samples, last: bool = False) -> Samples:
        if len(samples) <= _INLINE_SAMPLES:
            return self._resampler.process(samples, last)
        # A thread outlives a cancelled task, so it takes the resampler and then gives it back.
        resampler, self._resampler = self._resampler, Resampler(self.rate_hz, self._model_rate_hz)
        samples = await asyncio.to_thread(resampler.process, samples, last)
        self._resampler = resampler
        return samples

    def flush(self) -> Samples:
        return self._resampler.process(silence(0), last=True)
