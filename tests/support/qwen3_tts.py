"""The tiny Qwen3-TTS checkpoints, and the authors' traces as requests."""

import base64
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from omni_duplex.audio.files import reference_clip
from omni_duplex.core.errors import SpeechCutShort
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.models import ModelOptions, registry
from tests.support.marks import hardware_marks
from tests.support.priority import background

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY, TRACES, LAYOUT = (FIXTURES / f"qwen3-tts-{each}" for each in ("tiny", "traces", "layout"))
CHECKPOINTS = "custom-voice", "voice-design", "base"
RUNS = {path.stem: json.loads(path.read_bytes()) for path in sorted(TRACES.glob("*_*.json"))}
CLIP_FILE = (TRACES / "reference.wav").read_bytes()
CLIP_URL = "data:audio/wav;base64," + base64.b64encode(CLIP_FILE).decode()
GREEDY = {"temperature": 0, "subtalker_temperature": 0}
FRAME_SAMPLES = 1920
SPEECH = "/v1/audio/speech"
SHORT = {"input": "Hello there.", "max_new_tokens": 3, "response_format": "pcm", "seed": 1}

CARDS = hardware_marks(res={"cuda": ["H100", "H800", "B200"], "npu": "A3"}, num_cards=1)
everywhere = pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("card", marks=CARDS)]
)
every_run = pytest.mark.parametrize(  # with the long ones left to the merge level
    "name",
    [
        pytest.param(name, marks=pytest.mark.core_model if is_short else pytest.mark.advanced_model)
        for name, is_short in ((name, run["frames"] < 10) for name, run in RUNS.items())
    ],
)


def load_tiny(checkpoint, platform="cpu", dtype="float32", only=None, **options):
    options = ModelOptions(str(TINY / checkpoint), platform, dtype, **{"max_sessions": 3} | options)
    return registry.load(options, only)


def runs_of(checkpoint):
    return [name for name, run in RUNS.items() if run["checkpoint"] == checkpoint]


@cache
def arrays(name):
    return load_file(TRACES / f"{name}.safetensors")


@cache
def clip():
    return reference_clip(CLIP_FILE, "ref_audio")


def fields_of(name):
    """A trace's request as vllm-omni's fields, with its text as `input`."""
    renamed = {"text": "input", "instruct": "instructions"}
    fields = {renamed.get(key, key): value for key, value in RUNS[name]["request"].items()}
    return fields | GREEDY | ({"ref_audio": CLIP_URL} if "ref_audio" in fields else {})


def request_of(tts, fields):
    reference = clip() if "ref_audio" in fields else None
    asked = Voice(fields.get("speaker"), reference, fields.get("speed", 1))
    voice = tts.catalog.choose(asked, fields.get("language"))
    sampling, options = Sampling(seed=fields.get("seed")), tts.read_options(fields, voice)
    text = ReadAloud(fields["input"])
    return SpeechRequest(text, voice, sampling, fields.get("max_new_tokens"), options)


async def speak(tts, fields, ticket=None):
    """The chunks, and the finish reason."""
    chunks = []
    try:
        async for chunk in tts.speak(request_of(tts, fields), ticket or background()):
            chunks.append(chunk.samples)
    except SpeechCutShort:
        return chunks, "length"
    return chunks, "stop"


async def audio(tts, **fields):
    return np.concatenate((await speak(tts, fields))[0])


def assert_pcm(levels, name):
    """`levels` is an array, or 16-bit PCM."""
    levels = np.frombuffer(levels, np.int16) if isinstance(levels, bytes) else levels
    expected = arrays(name)["pcm"].numpy()
    assert levels.shape == expected.shape
    assert np.abs(levels.astype(int) - expected).max() <= 2


async def replay(tts, name, **fields):
    chunks, finish_reason = await speak(tts, fields_of(name) | fields)
    assert finish_reason == RUNS[name]["finish_reason"]
    assert_pcm(np.round(np.concatenate(chunks) * 32767), name)
    return chunks


def assert_close(actual, expected, tolerance):
    actual = torch.as_tensor(actual).float().cpu()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def said(served, **fields):
    return served.http.post(SPEECH, json=SHORT | fields).raise_for_status().content
