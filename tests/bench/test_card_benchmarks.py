"""The scripts that time the cascade and Whisper on a card, at tiny sizes. No time is checked."""

import json
import subprocess
import sys

import pytest

from tests.support.tiny_cascade import tiny_parts
from tests.support.whisper import FIXTURES

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]


def run(script, tmp_path, *words):
    output = tmp_path / "result.json"
    command = [FIXTURES.parents[1] / "benchmarks" / script, "-o", output, "--platform", "cpu"]
    subprocess.run([sys.executable, *map(str, [*command, *words])], check=False)
    return json.loads(output.read_text())


def test_calls_get_the_scripted_answer_whichever_way_they_end(tmp_path):
    parts = [f"--{name}={folder}" for name, folder in tiny_parts(tmp_path).items()]
    result = run("cascade_calls.py", tmp_path, *parts, "--runs", "2,mixed,8", "--baseline")
    (measured,) = result["runs"]
    assert list(measured["endings"]) == ["committed", "detected"] and not measured["errors"]
    for figures in measured["endings"].values():
        assert figures["outcomes"] == {"completed": 1}
        assert figures["server"]["output_tokens"]["max"] == 40
        assert 9500 < figures["speech_ms"]["max"] < 12_000
    assert {"whisper_encoder", "whisper_decoder", "llm"} < set(measured["batches"])
    assert list(result["baseline"])[::3] == ["transcript_ms", "answer_ms"]


def test_the_server_and_the_pipeline_write_as_many_tokens(tmp_path):
    load = "--files", 2, "--file-s", 60, "--repeats", 1, "--batch-sizes", 3
    result = run("whisper_files.py", tmp_path, "--model", tiny_parts(tmp_path)["stt"], *load)
    ((server,), (pipeline,)) = result["server"], result["pipeline"]
    assert result["warm_up"][-1][2] > 480
    assert pipeline["decoder_steps"] == 4 * 121
    assert 480 <= server["tokens"] <= 486  # each window's count is rounded up
