"""Headerless mono audio, to and from bytes."""

from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from omni_duplex.core.pcm import Samples

Encoding: TypeAlias = Literal["pcm16", "pcm_f32le", "g711_ulaw", "g711_alaw"]

_BYTES_PER_SAMPLE = {"pcm16": 2, "pcm_f32le": 4, "g711_ulaw": 1, "g711_alaw": 1}
_FULL_SCALE = 32768


def decode_pcm(data: bytes, encoding: Encoding) -> Samples:
    """Raises ValueError, with a message fit for a client, unless `data` is whole finite samples."""
    width = _BYTES_PER_SAMPLE[encoding]
    if len(data) % width:
        raise ValueError(f"{encoding} takes {width} bytes a sample, but {len(data)} bytes came")
    if encoding == "pcm_f32le":
        floats = np.frombuffer(data, "<f4")
        if not np.isfinite(floats).all():
            raise ValueError("the audio holds samples that are NaN or infinite")
        return floats.clip(-1, 1)
    if encoding == "pcm16":
        levels = np.frombuffer(data, "<i2")
    else:
        levels = _g711_levels(encoding)[np.frombuffer(data, np.uint8)]
    return levels.astype(np.float32) / np.float32(_FULL_SCALE)


def encode_pcm(samples: Samples, encoding: Encoding) -> bytes:
    if encoding == "pcm_f32le":
        return samples.astype("<f4").tobytes()
    levels: NDArray[np.int16] = (
        np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2")
    )
    if encoding == "pcm16":
        return levels.tobytes()
    return bytes(_g711_codes(encoding)[levels.view("<u2")])


# G.711 has no state, so FFmpeg runs once over every possible value and leaves a table.
def _g711_codec(encoding: Encoding) -> Literal["pcm_mulaw", "pcm_alaw"]:
    return "pcm_mulaw" if encoding == "g711_ulaw" else "pcm_alaw"


@cache
def _g711_levels(encoding: Encoding) -> NDArray[np.int16]:
    import av

    codec = av.CodecContext.create(_g711_codec(encoding), "r")
    codec.sample_rate, codec.layout = 8000, "mono"
    (frame,) = codec.decode(av.Packet(bytes(range(256))))
    return np.asarray(frame.to_ndarray()[0], np.int16)


@cache
def _g711_codes(encoding: Encoding) -> NDArray[np.uint8]:
    import av

    codec = av.CodecContext.create(_g711_codec(encoding), "w")
    codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    every_level = np.arange(2 * _FULL_SCALE, dtype=np.uint16).view(np.int16)
    frame = av.AudioFrame.from_ndarray(every_level[None], format="s16", layout="mono")
    frame.sample_rate = 8000
    return np.frombuffer(b"".join(map(bytes, codec.encode(frame))), np.uint8)
