"""What users install: the wheel, far from the checkout."""

import os
import shutil
import site
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.cascade import SMALL_LLM
from tests.support.process import install, server_process

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file()}


def test_the_wheel_is_complete_and_serves_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(ROOT / "omni_duplex", source / "omni_duplex", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install(source, target)
    assert files_of(target / "omni_duplex") == files_of(source / "omni_duplex")
    shutil.rmtree(source)

    # -S leaves out the .pth file through which the environment reaches the checkout.
    command = [sys.executable, "-S", target / "bin/omni-duplex"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    words = ["--platform", "cpu", "--llm", SMALL_LLM, "--stt", "openai/whisper-tiny"]
    with (
        server_process(words, command, cwd=tmp_path, env=env) as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        page = client.get("/")
        speech = client.post("/v1/audio/speech", json={"input": "Good morning, everyone."})
        heard = client.post("/v1/audio/transcriptions", files={"file": speech.content})
    assert page.text == (ROOT / "omni_duplex/entrypoints/playground/index.html").read_text("utf-8")
    assert "good morning" in heard.json()["text"].lower()
