"""Audio files from clients, decoded within bounded time and memory. These calls block."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from urllib.parse import unquote

import numpy as np
import pybase64

from omni_duplex.audio.containers import Frame, invalid_audio, read_frames
from omni_duplex.audio.downmix import BLOCK_SAMPLES, downmix
from omni_duplex.audio.resample import Resampler, resample
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.settings import ReferenceClip

MAX_REFERENCE_S = 16.0
MIN_REFERENCE_S = 0.5
_SILENT_PEAK = 1e-3  # -60 dBFS
_MAX_REFERENCE_RUNS = 32
_MAX_BLOCK_FRAMES = 128  # bounds the work for one piece, however short the frames are


class AudioTooLong(Refused):
    """Decoding stopped at the limit."""


def decode_file(data: bytes, rate_hz: int, max_seconds: float, param: str) -> Samples:
    """Any common container as mono at `rate_hz`. `param` names the client's field in a refusal."""
    return np.concatenate(list(decode_pieces(data, rate_hz, max_seconds, param)))


def decode_pieces(data: bytes, rate_hz: int, max_seconds: float, param: str) -> Iterator[Samples]:
    seconds = 0.0
    blocks = _mono_blocks(read_frames(data, param))
    for source_hz, run in groupby(blocks, key=lambda block: block[0]):
        resampler = Resampler(source_hz, rate_hz)
        for _, samples in run:
            seconds += len(samples) / source_hz
            if seconds > max_seconds + 1e-6:
                message = f"The audio in {param} is longer than the limit of {max_seconds:g} s."
                raise AudioTooLong("audio_too_long", message, param)
            yield resampler.process(samples)
        yield resampler.process(silence(0), last=True)


def reference_clip(data: bytes, param: str) -> ReferenceClip:
    """The first 16 s of a file, as a voice to clone."""
    blocks = _mono_blocks(read_frames(data, param, stop_s=MAX_REFERENCE_S))
    runs = [
        (source_hz, np.concatenate([samples for _, samples in run]))
        for source_hz, run in groupby(blocks, key=lambda block: block[0])
    ]
    if len(runs) > _MAX_REFERENCE_RUNS:  # each needs resamplers of its own
        raise invalid_audio(param, "keeps changing its sample rate")
    if (seconds := sum(len(run) / source_hz for source_hz, run in runs)) < MIN_REFERENCE_S:
        raise invalid_audio(
            param, f"lasts {seconds:.2f} s; a voice needs {MIN_REFERENCE_S} s or more"
        )
    if np.ptp(np.concatenate([run for _, run in runs])) < 2 * _SILENT_PEAK:
        raise invalid_audio(param, "is silent")

    def at(rate_hz: int) -> Samples:
        pieces = [resample(run[: int(MAX_REFERENCE_S * hz)], hz, rate_hz) for hz, run in runs]
        return np.concatenate(pieces)[: int(MAX_REFERENCE_S * rate_hz)]

    return ReferenceClip(hashlib.sha256(data).hexdigest(), at(16_000), at(24_000))


def reference_clip_from_url(data_url: str, param: str) -> ReferenceClip:
    head, comma, payload = data_url.strip().partition(",")
    if not (comma and head.lower().startswith("data:") and head.lower().endswith(";base64")):
        message = (
            f"{param} must be a data URL, such as 'data:audio/wav;base64,...'. "
            "The server fetches no URL and opens no path."
        )
        raise Refused("invalid_value", message, param)
    try:
        # The base64 command wraps its lines, and URL libraries escape the padding.
        data = pybase64.b64decode("".join(unquote(payload).split()), validate=True)
    except ValueError:
        raise invalid_audio(param, "is not valid base64") from None
    return reference_clip(data, param)


def _mono_blocks(frames: Iterator[Frame]) -> Iterator[tuple[int, Samples]]:
    for (rate_hz, _), run in groupby(frames, key=lambda frame: (frame[0], frame[1].shape[1])):
        block, length = [], 0
        for _, channels in run:
            block.append(channels)
            length += len(channels)
            if length >= BLOCK_SAMPLES or len(block) == _MAX_BLOCK_FRAMES:
                yield rate_hz, downmix(np.concatenate(block))
                block, length = [], 0
        if block:
            yield rate_hz, downmix(np.concatenate(block))
