"""What only the published weights can show. They have not been run: see docs/minicpmo.md.

OMNI_DUPLEX_MINICPMO names another hub id or a folder.
"""

import base64
import io
import os
import wave

import pytest
from PIL import Image, ImageDraw

from omni_duplex.engine.hub import fetch
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo import DEFAULT_VOICE_FILE
from omni_duplex.models.options import ModelOptions
from tests.support.marks import hardware_marks
from tests.support.minicpmo import FIXTURES
from tests.support.realtime import audio_of, duplex_client, of_type, transcript_of
from tests.support.server import serve

pytestmark = [
    pytest.mark.advanced_model,
    pytest.mark.omni,
    pytest.mark.timeout(3600),  # the first downloads 20 GB
    *hardware_marks(res={"cuda": ["H100", "H800", "B200"], "npu": "A3"}, num_cards=1),
]

MODEL = os.environ.get("OMNI_DUPLEX_MINICPMO", "openbmb/MiniCPM-o-4_5")
SECOND_BYTES = 32_000
SILENT_UNTIL = "Stay silent until a red ball appears. Then tell me that you see it."


@pytest.fixture(scope="module")
def served():
    model = load_model(ModelOptions(MODEL, max_sessions=4))
    with serve(model) as served:
        yield served
    model.close()


def session(served, **extra_body):
    return duplex_client(served, temperature=0, extra_body={"seed": 1, **extra_body})


def question(name):
    with wave.open(str(FIXTURES / f"questions/{name}.wav")) as file:
        pcm = file.readframes(file.getnframes())
    return pcm + bytes(-len(pcm) % SECOND_BYTES)


def picture(with_ball):
    image, file = Image.new("RGB", (640, 480), "white"), io.BytesIO()
    if with_ball:
        ImageDraw.Draw(image).ellipse((200, 120, 440, 360), "red")
    image.save(file, "JPEG")
    return {"video_frames": [base64.b64encode(file.getvalue()).decode()]}


async def send(client, pcm, **fields):
    events = []
    for start in range(0, len(pcm), SECOND_BYTES):
        await client.append(pcm[start : start + SECOND_BYTES], SECOND_BYTES, **fields)
        events += await client.until("duplex.unit")
    return events


async def answer_to(client, pcm, **fields):
    events = await send(client, pcm, **fields)
    for _ in range(40):
        if of_type(events, "response.done"):
            assert len(audio_of(events)) > 24_000  # half a second
            return transcript_of(events).lower()
        events += await send(client, bytes(SECOND_BYTES), **fields)
    pytest.fail(f"No finished answer in 40 s of silence: {transcript_of(events)!r}")


async def test_a_spoken_question_is_answered(served):
    async with session(served) as client:
        assert "paris" in await answer_to(client, question("capital"))
        assert not of_type(await send(client, bytes(5 * SECOND_BYTES)), "response.created")


@pytest.mark.parametrize("cloned", [False, True])
async def test_conditional_silence_holds_until_its_condition(served, cloned):
    clip = (fetch(MODEL, [DEFAULT_VOICE_FILE]) / DEFAULT_VOICE_FILE).read_bytes()
    voice = "data:audio/wav;base64," + base64.b64encode(clip).decode() if cloned else None
    async with session(served, duplex_initial_user_text=SILENT_UNTIL, ref_audio=voice) as client:
        waiting = await send(client, bytes(10 * SECOND_BYTES), **picture(with_ball=False))
        assert not of_type(waiting, "response.created")
        assert "ball" in await answer_to(client, b"", **picture(with_ball=True))


async def test_a_question_after_two_minutes_of_input(served):
    async with session(served) as client:
        await send(client, bytes(120 * SECOND_BYTES))
        assert "paris" in await answer_to(client, question("capital"))


async def test_the_camera_is_seen(served):
    async with session(served) as client:
        assert "red" in await answer_to(client, question("colour"), **picture(with_ball=True))


async def test_a_session_inherits_nothing_from_the_one_before(served):
    answers = []
    for name in ("capital", "colour", "capital"):
        async with session(served) as client:
            answers.append(await answer_to(client, question(name)))
    assert answers[0] == answers[2] != answers[1]
