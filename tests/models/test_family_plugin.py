"""A model family that lives in another package, with 80 ms frames at 24 kHz."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import encode_pcm
from tests.support.process import install, server_process
from tests.support.realtime import audio_of, duplex_client, of_type, sdk_client

pytestmark = pytest.mark.cpu

TESTS = Path(__file__).parents[1]
SOURCE = TESTS / "support/echo_family.py"
PROJECT = """
[project]
name = "omni-duplex-echo"
version = "1.0"

[project.entry-points."omni_duplex.models"]
echo = "echo_family:EchoFamily"

[tool.setuptools]
py-modules = ["echo_family"]
"""
RATE_HZ, FRAME_BYTES = 24_000, 3840
BEGINS_MS, ENDS_MS = 2000, 3800  # of the words in `question`


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """Options for a process that has the plugin installed."""
    folder = tmp_path_factory.mktemp("plugin")
    (source := folder / "source").mkdir()
    shutil.copy(SOURCE, source)
    (source / "pyproject.toml").write_text(PROJECT)
    install(source, folder / "site")
    paths = os.pathsep.join([str(folder / "site"), str(TESTS.parent)])
    variables = {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    return {"cwd": folder, "env": os.environ | variables}


@pytest.fixture(scope="module")
def served(with_plugin):
    with server_process(["echo"], **with_plugin) as url:
        yield SimpleNamespace(url=url, ws_url=url.replace("http", "ws"))


@pytest.fixture(scope="module")
def question():
    """Five seconds and a little: whole frames of silence, speech and silence."""
    speech = decode_file((TESTS / "fixtures/questions/capital.wav").read_bytes(), RATE_HZ, 5, "")
    pcm = encode_pcm(np.pad(speech, (2 * RATE_HZ, RATE_HZ)), "pcm16")
    return pcm + bytes(-len(pcm) % FRAME_BYTES)


def assert_echoes(said, heard):
    """`said` is loud, and whole frames of `heard` but for rounding."""
    said, heard = (np.frombuffer(each, "<i2").astype(int) for each in (said, heard))
    starts = range(0, len(heard) - len(said) + 1, FRAME_BYTES // 2)
    assert np.abs(said).max() > 3000
    assert min(np.abs(heard[at : at + len(said)] - said).max() for at in starts) <= 1


def assert_boundaries(events):
    (started,) = of_type(events, "input_audio_buffer.speech_started")
    (stopped,) = of_type(events, "input_audio_buffer.speech_stopped")
    assert started["audio_start_ms"] == pytest.approx(BEGINS_MS - 300, abs=64)
    assert stopped["audio_end_ms"] == pytest.approx(ENDS_MS + 500, abs=128)


@pytest.mark.core_model
def test_the_family_is_short():
    assert len(SOURCE.read_text().splitlines()) < 150


@pytest.mark.core_model
def test_the_server_lists_the_model_and_its_facets(served):
    (model,) = httpx.get(f"{served.url}/v1/models", trust_env=False).json()["data"]
    assert model["id"] == "echo"
    able = {name for name, value in model["capabilities"].items() if value}
    assert able == {"converses", "decides_to_listen"}


@pytest.mark.core_model
async def test_the_model_takes_a_turn_by_itself_at_its_own_rate(served, question):
    async with duplex_client(served, extra_body={"echo_frames": 20}) as client:
        session = client.log[-1]["session"]
        assert session["sample_rate_hz"] == RATE_HZ
        assert session["extra_body"]["echo_frames"] == 20
        await client.append(question + bytes(20 * FRAME_BYTES), chunk_bytes=1002)
        events = await client.until("response.done")
    assert events[-1]["response"]["status"] == "completed"
    assert len(audio_of(events)) == 20 * FRAME_BYTES
    assert_echoes(audio_of(events), question)


@pytest.mark.core_model
async def test_its_session_option_is_checked_and_other_families_options_are_absent(served):
    async with duplex_client(served) as client:
        assert "listen_prob_scale" not in client.log[-1]["session"]["extra_body"]
        await client.send("session.update", session={"extra_body": {"echo_frames": 0}})
        assert (await client.error())["param"] == "session.extra_body.echo_frames"


@pytest.mark.core_model
async def test_server_vad_finds_the_turn_at_the_right_milliseconds(served, question):
    async with duplex_client(served, turn_detection={"type": "server_vad"}) as client:
        await client.append(question, chunk_bytes=FRAME_BYTES)
        assert_boundaries(await client.until("response.created"))


@pytest.mark.core_model
async def test_the_openai_sdk_holds_a_turn(served, question):
    async with sdk_client(served) as client:
        await client.update(type="realtime", echo_frames=30)
        await client.append(question)
        events = await client.until("response.done")
    assert_boundaries(events)
    assert events[-1]["response"]["status"] == "completed"
    assert_echoes(audio_of(events), question)


@pytest.mark.advanced_model
def test_the_plugin_runs_the_conformance_suite_as_the_manual_says(with_plugin):
    manual = (TESTS.parent / "docs/adding-a-model.md").read_text()
    *_, example = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (with_plugin["cwd"] / "test_echo.py").write_text(example)
    command = [sys.executable, "-m", "pytest", "-q", "test_echo.py"]
    assert "6 passed, 6 skipped" in subprocess.check_output(command, text=True, **with_plugin)
