"""Between base64 at a client's rate and samples at the model's."""

import asyncio
from dataclasses import dataclass

import pybase64  # the standard library's is slow, and holds the interpreter

from omni_duplex.audio.pcm import Encoding, decode_pcm, encode_pcm
from omni_duplex.audio.resample import Resampler
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import INPUT_RATE_HZ, OUTPUT_RATE_HZ, Samples, silence

_G711_RATE_HZ = 8000
_INLINE_CHARACTERS = 256 * 1024  # longer audio is decoded off the event loop
_DELTA_SAMPLES = 48_000  # in any encoding far below clients' 1 MiB frame limit


@dataclass(frozen=True)
class WireFormat:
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


class AudioDecoder:
    """One stream of input audio. At the model's rate, samples pass through untouched."""

    def __init__(self, rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self._resampler = Resampler(rate_hz, INPUT_RATE_HZ)

    async def decode(
        self, text: str, encoding: Encoding, param: str, last: bool = False
    ) -> Samples:
        if len(text) <= _INLINE_CHARACTERS:
            return self._resampler.process(_decode(text, encoding, param), last)
        samples = await asyncio.to_thread(_decode, text, encoding, param)
        # A thread outlives a cancelled task, so it takes the resampler and then gives it back.
        resampler, self._resampler = self._resampler, Resampler(self.rate_hz, INPUT_RATE_HZ)
        samples = await asyncio.to_thread(resampler.process, samples, last)
        self._resampler = resampler
        return samples

    def flush(self) -> Samples:
        return self._resampler.process(silence(0), last=True)


class AudioEncoder:
    """One response's output audio."""

    def __init__(self, wire_format: WireFormat) -> None:
        self.format = wire_format
        self._resampler = Resampler(OUTPUT_RATE_HZ, wire_format.rate_hz)
        self._sent_samples = 0

    def encode(self, samples: Samples, last: bool = False) -> list[tuple[str, int]]:
        """Base64 deltas, each with the milliseconds sent up to its end."""
        samples = self._resampler.process(samples, last)
        deltas = []
        for start in range(0, len(samples), _DELTA_SAMPLES):
            piece = samples[start : start + _DELTA_SAMPLES]
            self._sent_samples += len(piece)
            text = pybase64.b64encode_as_string(encode_pcm(piece, self.format.encoding))
            deltas.append((text, self._sent_samples * 1000 // self.format.rate_hz))
        return deltas
