"""Decodes clients' audio files on one thread, in short steps: it mostly holds the interpreter."""

import hashlib
import time
from functools import cache

import numpy as np

from omni_duplex.audio.files import decode_pieces, reference_clip_from_url
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReferenceClip
from omni_duplex.engine.priority import PROCESS_POLICY
from omni_duplex.engine.workers import Workers

_STEP_S = 0.01
_KEPT_CLIPS = 32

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


async def decode_upload(data: bytes, rate_hz: int, max_s: float, ticket: Ticket) -> Samples:
    pieces, decoded = decode_pieces(data, rate_hz, max_s, "file"), []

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
