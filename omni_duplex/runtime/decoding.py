"""Decodes clients' audio files on one thread, in short steps: it mostly holds the interpreter."""

import hashlib
import io
import time
import wave
from collections.abc import Iterator
from functools import cache

import numpy as np

from omni_duplex.audio.files import AudioTooLong, decode_pieces, reference_clip_from_url
from omni_duplex.audio.resample import Resampler
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReferenceClip
from omni_duplex.engine.priority import PROCESS_POLICY
from omni_duplex.engine.workers import Workers

_STEP_S = 0.01
_KEPT_CLIPS = 32
_MAX_HEADER_BYTES = 4096
_PLAIN_RATES_HZ = range(8_000, 48_001)
_PLAIN_PIECE_SAMPLES = 1 << 18

_clips: dict[bytes, ReferenceClip] = {}  # by digest, least recently used first


@cache
def _worker() -> Workers:
    return Workers(1, "decoding", PROCESS_POLICY)


async def decode_reference(data_url: str, ticket: Ticket) -> ReferenceClip:
    """Sessions and requests mostly bring the same few voices, which are decoded once."""

    def decode() -> ReferenceClip:
        digest = hashlib.sha256(data_url.encode(errors="replace")).digest()
        clip = _clips.pop(digest, None) or reference_clip_from_url(data_url, "ref_audio")
        _clips[digest] = clip
        if len(_clips) > _KEPT_CLIPS:
            del _clips[next(iter(_clips))]
        return clip

    return await _worker().run(decode, ticket)


def _plain_pieces(data: bytes, rate_hz: int, max_s: float) -> Iterator[Samples] | None:
    """A whole WAV file of one channel in 16 bits needs no decoder, and its work for each packet."""
    file = io.BytesIO(data[:_MAX_HEADER_BYTES])
    try:
        with wave.open(file) as reader:
            channels, width, source_hz, count, *_ = reader.getparams()
    except (wave.Error, EOFError, RuntimeError):  # the last for a chunk that outgrows the file
        return None
    start = file.tell()
    is_whole = 0 < 2 * count <= len(data) - start
    if (channels, width) != (1, 2) or source_hz not in _PLAIN_RATES_HZ or not is_whole:
        return None
    if count > max_s * source_hz:
        message = f"The audio in file is longer than the limit of {max_s:g} s."
        raise AudioTooLong("audio_too_long", message, "file")
    levels, resampler = np.frombuffer(data, "<i2", count, start), Resampler(source_hz, rate_hz)
    starts = range(0, count, _PLAIN_PIECE_SAMPLES)
    return (
        resampler.process(levels[at : at + starts.step] / np.float32(1 << 15), at == starts[-1])
        for at in starts
    )


async def decode_upload(data: bytes, rate_hz: int, max_s: float, ticket: Ticket) -> Samples:
    pieces = _plain_pieces(data, rate_hz, max_s) or decode_pieces(data, rate_hz, max_s, "file")
    decoded = []

    def step() -> Samples | None:
        until_s = time.monotonic() + _STEP_S
        for piece in pieces:
            decoded.append(piece)
            if time.monotonic() > until_s:
                return None
        return np.concatenate(decoded)

    while (samples := await _worker().run(step, ticket.renewed())) is None:
        pass
    return samples
