"""Audio files from clients, decoded within bounded time and memory. These calls block."""

import hashlib
import io
from collections.abc import Iterator
from itertools import groupby
from urllib.parse import unquote

import numpy as np
import pybase64

from omni_duplex.audio.resample import Resampler, resample
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import INPUT_RATE_HZ, OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.settings import ReferenceClip

MAX_REFERENCE_S = 16.0
MIN_REFERENCE_S = 0.5
_SILENT_PEAK = 1e-3  # -60 dBFS
_RATES_HZ = range(4_000, 384_001)

# FFmpeg also reads playlists, which name other files and URLs. It gets no format or protocol
# that could follow one.
_SELF_CONTAINED = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,amr,asf,mpeg,mpegts",
    "protocol_whitelist": "none",
}


class AudioTooLong(Refused):
    """Decoding stopped at the limit."""


def decode_file(data: bytes, rate_hz: int, max_seconds: float, param: str) -> Samples:
    """Any common container as mono at `rate_hz`. `param` names the client's field in a refusal."""
    return np.concatenate(list(decode_pieces(data, rate_hz, max_seconds, param)))


def decode_pieces(data: bytes, rate_hz: int, max_seconds: float, param: str) -> Iterator[Samples]:
    seconds = 0.0
    for source_hz, frames in groupby(_frames(data, param), key=lambda frame: frame[0]):
        resampler = Resampler(source_hz, rate_hz)
        for _, samples in frames:
            seconds += len(samples) / source_hz
            if seconds > max_seconds + 1e-6:
                message = f"The audio in {param} is longer than the limit of {max_seconds:g} s."
                raise AudioTooLong("audio_too_long", message, param)
            yield resampler.process(samples)
        yield resampler.process(silence(0), last=True)


def reference_clip(data: bytes, param: str) -> ReferenceClip:
    """The first 16 s of a file, as a voice to clone."""
    pieces: list[Samples] = []
    clip_hz = sample_count = 0
    for source_hz, samples in _frames(data, param):
        clip_hz = clip_hz or source_hz
        if source_hz != clip_hz:
            raise _invalid(param, "changes its sample rate midway")
        pieces.append(samples)
        sample_count += len(samples)
        if sample_count >= MAX_REFERENCE_S * clip_hz:
            break
    clip = np.concatenate(pieces)[: int(MAX_REFERENCE_S * clip_hz)]
    if (seconds := len(clip) / clip_hz) < MIN_REFERENCE_S:
        raise _invalid(param, f"lasts {seconds:.2f} s; a voice needs {MIN_REFERENCE_S} s or more")
    if np.ptp(clip) < 2 * _SILENT_PEAK:
        raise _invalid(param, "is silent")
    return ReferenceClip(
        hashlib.sha256(data).hexdigest(),
        resample(clip, clip_hz, INPUT_RATE_HZ),
        resample(clip, clip_hz, OUTPUT_RATE_HZ),
    )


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
        raise _invalid(param, "is not valid base64") from None
    return reference_clip(data, param)


def _frames(data: bytes, param: str) -> Iterator[tuple[int, Samples]]:
    """At least one piece of mono audio, each with its own rate: joined files may differ."""
    import av

    is_empty = True
    try:
        # Tags are never read, so their encoding is no reason to refuse a file.
        with av.open(
            io.BytesIO(data), "r", container_options=_SELF_CONTAINED, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise _invalid(param, "has no audio track")
            for (rate_hz, _, _), frames in groupby(
                container.decode(audio=0),
                key=lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name),
            ):
                if rate_hz not in _RATES_HZ:
                    raise _invalid(param, f"has a rate of {rate_hz} Hz, outside 4 to 384 kHz")
                to_float = av.AudioResampler(format="flt")
                for frame in (each for decoded in frames for each in to_float.resample(decoded)):
                    channels = frame.to_ndarray().reshape(frame.samples, -1)
                    if not np.isfinite(channels).all():
                        raise _invalid(param, "holds samples that are NaN or infinite")
                    is_empty = False
                    yield rate_hz, channels.clip(-1, 1).mean(axis=1, dtype=np.float32)
    except (av.FFmpegError, ValueError):  # the latter: a seek to a false offset
        raise _invalid(
            param, "is damaged, or not WAV, MP3, FLAC, Ogg, WebM, MP4 or another common format"
        ) from None
    if is_empty:
        raise _invalid(param, "holds no samples")


def _invalid(param: str, fault: str) -> Refused:
    return Refused("invalid_audio", f"The audio in {param} {fault}.", param)
