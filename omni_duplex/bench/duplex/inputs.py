"""What the sessions send: their settings, and microphone frames that are encoded only once."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.bench.clips import CLIP_RATE_HZ, data_url, read_clip, wav_file
from omni_duplex.bench.duplex.calls import Call, Voice
from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.results import BenchError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

_SPEECH = Path(__file__).parent.parent / "data" / "speech.flac"
_PITCH_STEP_HZ = 20  # of the sample rate
_NONCE_SAMPLES, _NONCE_PEAK = 16, 1e-3
_CAMERA_SIZE = (640, 480)


class Inputs:
    def __init__(self, load: Load) -> None:
        self.load = load
        self.frames = _frames(load)
        self._voice = read_clip(load.voice or _SPEECH)

    def session(self, call: Call) -> dict[str, Any]:
        return {
            "modalities": ["text", "audio"],
            "input_audio_format": "pcm16",
            "output_audio_format": "pcm16",
            "sample_rate_hz": CLIP_RATE_HZ,
            "audio": {"output": {"sample_rate_hz": OUTPUT_RATE_HZ}},
            "turn_detection": None,
            "ref_audio": self._voice_url(call.voice),
            "extra_body": {"auto_response": True, "script": call.script},
        }

    def _voice_url(self, voice: Voice) -> str:
        """Each step lowers the pitch and keeps the length, so the server caches it apart."""
        clip = self._voice[: None if self.load.voice else round(voice.duration_s * CLIP_RATE_HZ)]
        rate_hz = CLIP_RATE_HZ + _PITCH_STEP_HZ * voice.pitch_step
        shifted = resample(clip, CLIP_RATE_HZ, rate_hz)[: len(clip)].copy()
        if voice.is_new:  # unseeded, or a second run would find it in the server's cache
            nonce = shifted[:_NONCE_SAMPLES]
            nonce[:] = np.random.default_rng().uniform(-_NONCE_PEAK, _NONCE_PEAK, len(nonce))
        return data_url(wav_file(shifted, CLIP_RATE_HZ))


def _frames(load: Load) -> list[bytes]:
    """Append events for whole seconds of the clip, to be sent in a loop."""
    samples = read_clip(load.audio or _SPEECH)
    if len(samples) < CLIP_RATE_HZ:
        raise BenchError(f"{load.audio} is shorter than one second.")
    seconds = min(len(samples) // CLIP_RATE_HZ, load.duration_s)
    chunks = np.split(samples[: seconds * CLIP_RATE_HZ], seconds * load.chunks_per_unit)
    frames = []
    for count, chunk in enumerate(chunks, 1):
        audio = base64.b64encode(encode_pcm(chunk, "pcm16")).decode()
        event: dict[str, Any] = {"type": "input_audio_buffer.append", "audio": audio}
        if load.camera and count % load.chunks_per_unit == 0:
            event["video_frames"] = [_camera_frame(seed=count)]
        frames.append(json.dumps(event).encode())
    return frames


def _camera_frame(seed: int) -> str:
    """Smooth random colours, which make a JPEG about as large as a webcam's."""
    cells = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(cells).resize(_CAMERA_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
