"""What the sessions send: their settings, and microphone frames that are encoded only once."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.bench.clips import CLIP_RATE_HZ, data_url, read_clip, wav_file
from omni_duplex.bench.results import BenchError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples

_SPEECH = Path(__file__).parent.parent / "data" / "speech.flac"
_VOICE_S = 6
_CAMERA_SIZE = (640, 480)


@dataclass(frozen=True)
class Load:
    """The defaults are the standard load."""

    duration_s: int = 120
    chunk_ms: int = 200
    scripted: bool = True
    speaking_share: float = 0.5
    turn_units: int = 5
    tokens_per_unit: int = 4
    distinct_voices: bool = False
    camera: bool = False
    audio: Path | None = None
    voice: Path | None = None

    def __post_init__(self) -> None:
        if 1000 % self.chunk_ms:
            raise BenchError("--chunk-ms must divide 1000, so that a chunk ends every unit.")
        if not 0 <= self.speaking_share <= 1:
            raise BenchError("--speaking-share must be from 0 to 1.")

    @property
    def chunks_per_unit(self) -> int:
        return 1000 // self.chunk_ms

    def script(self, session_index: int) -> dict[str, int]:
        """Each session starts one unit later in the cycle than the last, so turns are staggered."""
        share = self.speaking_share
        speak_units = self.turn_units if share else 0
        listen_units = round(self.turn_units * (1 - share) / share) if share else 1
        return {
            "listen_units": listen_units,
            "speak_units": speak_units,
            "offset_units": session_index % (listen_units + speak_units),
            "tokens_per_unit": self.tokens_per_unit,
        }

    def session(self, session_index: int) -> dict[str, Any]:
        script = {"script": self.script(session_index)} if self.scripted else {}
        return {
            "modalities": ["text", "audio"],
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "sample_rate_hz": CLIP_RATE_HZ,
            "audio": {"output": {"sample_rate_hz": OUTPUT_RATE_HZ}},
            "turn_detection": None,
            "ref_audio": self._voice_url(session_index if self.distinct_voices else 0),
            "extra_body": {"auto_response": True, **script},
        }

    @cached_property
    def frames(self) -> list[bytes]:
        """Append events for whole seconds of the clip, to be sent in a loop."""
        samples = read_clip(self.audio or _SPEECH)
        if len(samples) < CLIP_RATE_HZ:
            raise BenchError(f"{self.audio} is shorter than one second.")
        seconds = min(len(samples) // CLIP_RATE_HZ, self.duration_s)
        chunks = np.split(samples[: seconds * CLIP_RATE_HZ], seconds * self.chunks_per_unit)
        frames = []
        for count, chunk in enumerate(chunks, 1):
            audio = base64.b64encode(encode_pcm(chunk, "pcm16")).decode()
            event: dict[str, Any] = {"type": "input_audio_buffer.append", "audio": audio}
            if self.camera and count % self.chunks_per_unit == 0:
                event["video_frames"] = [_camera_frame(seed=count)]
            frames.append(json.dumps(event).encode())
        return frames

    @cached_property
    def _voice(self) -> Samples:
        if self.voice:
            return read_clip(self.voice)
        return read_clip(_SPEECH)[: _VOICE_S * CLIP_RATE_HZ]

    def _voice_url(self, variant: int) -> str:
        """Each variant lowers the pitch and keeps the length, so the server caches it apart."""
        shifted = resample(self._voice, CLIP_RATE_HZ, CLIP_RATE_HZ + 20 * variant)
        return data_url(wav_file(shifted[: len(self._voice)], CLIP_RATE_HZ))


def _camera_frame(seed: int) -> str:
    """Smooth random colours, which make a JPEG about as large as a webcam's."""
    cells = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(cells).resize(_CAMERA_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
