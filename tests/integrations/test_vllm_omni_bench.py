"""vllm-omni's `vllm bench serve --omni`, with the options of its Seed-TTS cases.

OMNI_DUPLEX_VLLM_OMNI is the `vllm` command of an environment that has vllm and vllm-omni 0.30.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.process import server_process

COMMAND = os.environ.get("OMNI_DUPLEX_VLLM_OMNI")
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
FIXTURES = Path(__file__).parents[1] / "fixtures"
QWEN = FIXTURES / "qwen3-tts-tiny/base"

pytestmark = [
    pytest.mark.full_model,
    pytest.mark.cpu,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not COMMAND, reason="OMNI_DUPLEX_VLLM_OMNI names no vllm-omni"),
]


def bench(model, folder, *words):
    """The result of two prompts at once."""
    with server_process([model, "--platform", "cpu", "--max-sessions", 2]) as url:
        command = [
            *(COMMAND, "bench", "serve", "--omni", "--base-url", url, *words),
            # It only counts the prompts' tokens, and MiniCPM-o's tokenizer needs the authors' code.
            *("--model", model.name, "--tokenizer", QWEN),
            *("--dataset-name", "seed-tts", "--dataset-path", FIXTURES / "seed-tts"),
            *("--num-prompts", "2", "--max-concurrency", "2", "--disable-shuffle"),
            *("--percentile-metrics", "ttft,e2el,audio_ttfp,audio_rtf,audio_duration"),
            *("--save-result", "--result-dir", folder, "--result-filename", "result.json"),
        ]
        subprocess.check_call(command, env=os.environ | OFFLINE)
    result = json.loads((folder / "result.json").read_bytes())
    assert (result["completed"], result["failed"]) == (2, 0)
    return result


def test_minicpmo_reads_each_target_in_a_duplex_session(tmp_path):
    result = bench(
        FIXTURES / "minicpmo-tiny",
        tmp_path,
        *("--backend", "openai-realtime-tts", "--endpoint", "/v1/realtime"),
        *("--seed-tts-turns-per-session", "2"),
        *("--extra-body", '{"save_duplex_request_metrics": true}'),
    )
    assert [each["audio_turn_count"] for each in result["duplex_session_metrics"]] == [2, 2]
    assert min(result["total_output_tokens"], result["mean_audio_ttfp_ms"]) > 0


def test_qwen3_tts_streams_each_target_in_a_cloned_voice(tmp_path):
    words = ("--backend", "openai-audio-speech", "--endpoint", "/v1/audio/speech")
    result = bench(QWEN, tmp_path, *words)
    assert min(result["total_audio_duration_s"], result["mean_audio_ttfp_ms"]) > 0
