"""A platform that lives in another package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from omni_duplex.platforms.conformance import CHECKS
from tests.support.process import install, server_process

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """Options for a process that has the plugin installed, and no card to compete with it."""
    folder = tmp_path_factory.mktemp("plugin")
    install(shutil.copytree(FIXTURES / "platform-plugin", folder / "source"), folder / "site")
    shutil.copy(folder / "source/conformance_suite.py", folder)
    variables = {"PYTHONPATH": str(folder / "site"), "CUDA_VISIBLE_DEVICES": ""}
    return {"cwd": folder, "env": os.environ | variables}


def test_the_server_finds_the_plugin_and_serves_on_it(with_plugin, capfd):
    words = [FIXTURES / "minicpmo-tiny", "--max-sessions", 1]
    with server_process(words, **with_plugin) as url:
        request = {"input": "Hello.", "response_format": "pcm", "max_new_tokens": 30, "seed": 1}
        reply = httpx.post(f"{url}/v1/audio/speech", json=request, timeout=120, trust_env=False)
    assert reply.status_code == 200, reply.text
    assert any(reply.content)
    assert "acme: SwiGLU ran here" in capfd.readouterr().err


def test_the_plugin_runs_the_conformance_suite_from_its_own_tests(with_plugin):
    command = [sys.executable, "-m", "pytest", "-q", "conformance_suite.py"]
    assert f"{len(CHECKS)} passed" in subprocess.check_output(command, text=True, **with_plugin)
