"""The tiny Moshi and PersonaPlex checkpoints, and the authors' traces as sessions."""

import base64
import json
import wave
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from omni_duplex.audio.files import reference_clip
from omni_duplex.audio.pcm import decode_pcm
from omni_duplex.client import Realtime
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import Audio, Text, UnitEnded
from omni_duplex.core.settings import Duplex, Instructions, Sampling, Settings, Voice
from omni_duplex.models import ModelOptions, load_model
from tests.support.marks import hardware_marks

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY, TRACES, LAYOUT = (FIXTURES / f"moshi-{each}" for each in ("tiny", "traces", "layout"))
RUNS = {path.stem: json.loads(path.read_bytes()) for path in sorted(TRACES.glob("*.json"))}
CLIP_FILE = (TRACES / "inputs/voice.wav").read_bytes()
CLIP_URL = "data:audio/wav;base64," + base64.b64encode(CLIP_FILE).decode()
GREEDY = {"temperature": 0, "talker_temperature": 0}
FRAME_SAMPLES = 1920
CONTINUOUS = Duplex(model_decides=True, is_continuous=True)

CARDS = hardware_marks(res={"cuda": ["H100", "H800", "B200"], "npu": "A3"}, num_cards=1)
everywhere = pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("card", marks=CARDS)]
)


def load_tiny(checkpoint, platform="cpu", dtype="float32", **options):
    options = {"max_sessions": 3} | options
    return load_model(ModelOptions(str(TINY / checkpoint), platform, dtype, **options))


def model_of(name):
    """`load_tiny`'s arguments for a trace: its checkpoint, and any window but the default."""
    run = RUNS[name]
    return run["checkpoint"], {} if run["context"] == 3000 else {"max_context": run["context"]}


@cache
def arrays(name):
    return load_file(TRACES / f"{name}.safetensors")


@cache
def speech():
    with wave.open(str(TRACES / "inputs/speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


def frames_from(start_sample, count):
    return speech()[start_sample:][: count * FRAME_SAMPLES].reshape(count, FRAME_SAMPLES)


def input_of(name):
    return frames_from(RUNS[name]["input"]["start_sample"], RUNS[name]["input"]["frames"])


def late_frames(name):
    """NVIDIA's loop gives the last frame of the prompt first, and ours does not."""
    return int(RUNS[name]["checkpoint"] == "personaplex")


def settings_of(name):
    run, voice = RUNS[name], Voice()
    if run.get("voice", "").endswith(".wav"):
        voice = Voice(reference=reference_clip(CLIP_FILE, "ref_audio"))
    return Settings(
        instructions=Instructions(run["role_text"]) if "role_text" in run else None,
        voice=voice,
        turn_detection=None,
        sampling=Sampling(**GREEDY),
        duplex=CONTINUOUS,
    )


def session_of(name):
    """The same under duplex=1, as vllm-omni's client sends it."""
    run = RUNS[name]
    session = {"input_audio_format": "pcm_f32le", "turn_detection": None, "extra_body": GREEDY}
    if "voice" in run:
        is_clip = run["voice"].endswith(".wav")
        session |= {"ref_audio": CLIP_URL} if is_clip else {"voice": run["voice"]}
        session["instructions"] = run["role_text"]
    return session


async def exchange(conversation, frames):
    """The outputs of those frames, which are sent at once."""
    conversation.hear(Heard(frames.reshape(-1)))
    outputs = []
    while sum(isinstance(each, UnitEnded) for each in outputs) < len(frames):
        outputs.append(await conversation.next_output())
    return outputs


async def talk(model, settings, frames):
    conversation = await model.conversations.open(settings)
    try:
        return await exchange(conversation, frames)
    finally:
        await conversation.close()


def sound_of(outputs):
    return np.concatenate([each.samples for each in outputs if isinstance(each, Audio)])


def pieces_of(outputs):
    pieces = [each.text for each in outputs if isinstance(each, UnitEnded)]
    assert "".join(pieces) == "".join(each.text for each in outputs if isinstance(each, Text))
    return pieces


def assert_trace(name, pieces, samples):
    late = late_frames(name)
    count = RUNS[name]["input"]["frames"]
    assert len(pieces) == count and len(samples) == count * FRAME_SAMPLES
    assert pieces[: count - late] == RUNS[name]["text_pieces"][late:]
    if "pcm" in arrays(name):
        expected = arrays(name)["pcm"][late * FRAME_SAMPLES :] / 32767
        np.testing.assert_allclose(samples[: len(expected)], expected, atol=1e-4, rtol=0)


async def replay(model, name):
    outputs = await talk(model, settings_of(name), input_of(name))
    assert_trace(name, pieces_of(outputs), sound_of(outputs))


async def replay_served(served, name, **fields):
    """Returns the session and its events."""
    async with Realtime.connect(served.url, session_of(name) | fields, duplex=True) as client:
        for frame in input_of(name):
            await client.append_audio(frame.tobytes(), format="pcm_f32le", sample_rate_hz=24_000)
        events = [event for _ in input_of(name) async for event in client.until("duplex.unit")]
    pieces = [each.data["text"] for each in events if each.type == "duplex.unit"]
    assert_trace(name, pieces, decode_pcm(b"".join(each.audio for each in events), "pcm16"))
    assert "".join(each.text for each in events) == "".join(pieces)
    return client.session, events


def record_steps(monkeypatch, model):
    """Gives the list to which each step's request and result are added, with its batch's size."""
    stage, steps = model.conversations.stages.frame, []
    run = stage.run

    def recording(items):
        results = run(items)
        steps.extend((*each, len(items)) for each in zip(items, results, strict=True))
        return results

    monkeypatch.setattr(stage, "run", recording)
    return steps


def assert_ids(name, steps):
    """Of one session: every column that a step was fed, and all that it drew and heard."""
    expected = arrays(name)
    count = len(expected["choices"])
    drawn, heard, columns = (
        np.stack(each)
        for each in zip(*((r.drawn, r.heard, q.column) for q, r, _ in steps), strict=True)
    )
    np.testing.assert_array_equal(heard[1:], expected["user_codes"])
    np.testing.assert_array_equal(drawn[0, :2], expected["choices"][0, :2])  # the rest are given
    np.testing.assert_array_equal(drawn[1:count], expected["choices"][1:])
    columns[1:, 9] = heard[1:, 0]
    np.testing.assert_array_equal(columns[:count], expected["columns"][-count:])
