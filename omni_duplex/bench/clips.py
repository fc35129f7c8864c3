"""Audio files as the benchmarks read, send and save them."""

import base64
import io
import wave
from pathlib import Path

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.bench.results import BenchError
from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples

_MAX_CLIP_S = 3600

CLIP_RATE_HZ = 16_000  # of the audio that the benchmarks send, and that they transcribe


def read_clip(path: Path, rate_hz: int = CLIP_RATE_HZ) -> Samples:
    from omni_duplex.audio.files import decode_file  # here, so that `doctor` works without PyAV

    try:
        return decode_file(path.read_bytes(), rate_hz, _MAX_CLIP_S, "audio")
    except Refused as refusal:
        raise BenchError(f"{path}: {refusal.message}") from refusal


def wav_file(samples: Samples, rate_hz: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate_hz, 0, "NONE", ""))
        writer.writeframes(encode_pcm(samples, "pcm16"))
    return file.getvalue()


def data_url(wav: bytes) -> str:
    return "data:audio/wav;base64," + base64.b64encode(wav).decode()
