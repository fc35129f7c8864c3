"""`omni-duplex download`, revisions, and working offline, with the real client and a mock hub."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from omni_duplex.entrypoints.cli import main
from omni_duplex.models import ModelOptions, registry
from tests.support.hub import mock_hub
from tests.support.process import COMMAND, server_process

pytestmark = pytest.mark.cpu

TINY = Path(__file__).parents[1] / "fixtures/minicpmo-tiny"
VOICE = "en/en_US/amy/low/en_US-amy-low.onnx"
WHISPER = {"config.json": json.dumps({"model_type": "whisper"}), "pytorch_model.bin": "unused"}
FILES = {
    "acme/ear": {
        "main": WHISPER | {"model.safetensors": "new"},
        "v1": WHISPER | {"model.safetensors": "old"},
    },
    "acme/gated": {"main": WHISPER},
    "acme/llm": {"main": {"config.json": "{}", "model.safetensors": "llm"}},
    "rhasspy/piper-voices": {
        "main": {VOICE: "new", f"{VOICE}.json": "{}", "de/other.onnx": "unused"},
        "v1": {VOICE: "old", f"{VOICE}.json": "{}"},
    },
}


def environment(home, url):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own = {"HF_HOME": str(home), "HF_ENDPOINT": url, "no_proxy": "127.0.0.1"}
    return inherited | own | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@pytest.fixture
def run(tmp_path):
    """Runs the command with an empty cache. The hub's client reads its variables only once."""
    repositories = {}
    for name, revisions in FILES.items():
        for revision, files in revisions.items():
            folder = repositories.setdefault(name, {})[revision] = tmp_path / name / revision
            for file, text in files.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(text)
    with mock_hub(repositories, gated={"acme/gated"}) as url:

        def run(*words, **variables):
            env = environment(tmp_path / "home", url) | variables
            return subprocess.run([*COMMAND, *words], env=env, capture_output=True, text=True)

        yield run


@pytest.mark.core_model
def test_the_cascade_s_parts_come_from_flags_and_the_deploy_file(run, tmp_path):
    (file := tmp_path / "deploy.yaml").write_text("version: 1\nstt: acme/ear\nllm: acme/absent")
    done = run("download", "--deploy-config", file, "--llm", "acme/llm", "--tts", "en_US-amy-low")
    assert done.returncode == 0, done.stderr
    cached = [path for path in tmp_path.glob("home/hub/*/snapshots/**/*") if path.is_file()]
    assert sorted(f"{path.relative_to(tmp_path).parts[2]} {path.name}" for path in cached) == [
        "models--acme--ear config.json",
        "models--acme--ear model.safetensors",
        "models--acme--llm config.json",
        "models--acme--llm model.safetensors",
        "models--rhasspy--piper-voices en_US-amy-low.onnx",
        "models--rhasspy--piper-voices en_US-amy-low.onnx.json",
    ]


@pytest.mark.core_model
def test_a_revision_is_fetched_and_is_then_the_only_one_offline(run):
    folder = run("download", "acme/ear", "--revision", "v1").stdout
    assert Path(folder.strip(), "model.safetensors").read_text() == "old"
    assert run("download", "acme/ear", "--revision", "v1", HF_HUB_OFFLINE="1").stdout == folder
    refusal = run("serve", "acme/ear", "--port", "0", HF_HUB_OFFLINE="1").stderr
    assert "lacks files of its revision main. Run 'omni-duplex download'" in refusal
    voice = run("download", "en_US-amy-low", "--revision", "v1").stdout
    assert Path(voice.strip()).read_text() == "old"


@pytest.mark.core_model
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["acme/gated"], "acme/gated is gated. Accept its terms"),
        (["acme/absent"], "'acme/absent' is not a folder, nor on Hugging Face"),
        (["acme/ear", "--revision", "v9"], "acme/ear has no branch, tag or commit named 'v9'"),
    ],
)
def test_what_the_hub_refuses_is_explained_in_one_line(run, words, message):
    done = run("download", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith(f"omni-duplex: {message}")


@pytest.mark.core_model
def test_a_token_opens_a_gated_model(run):
    assert run("download", "acme/gated", HF_TOKEN="hf_accepted").returncode == 0


@pytest.mark.core_model
def test_a_revision_of_what_has_none_is_refused(tmp_path, capsys):
    (file := tmp_path / "voice.onnx").touch()
    for model, message in [(TINY, "is a folder"), (file, "is a file"), ("cascade", "several")]:
        assert main(["download", str(model), "--revision", "v1"]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.advanced_model
@pytest.mark.parametrize("model", ["cascade", "acme/tiny"])
def test_after_download_the_server_starts_offline(model, tmp_path):
    stt, llm = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
    folders = {"acme/tiny": TINY, stt: registry.download(ModelOptions(stt))}
    words = [model, "--stt", stt]
    if model == "cascade":
        words += ["--llm", llm]
        folders[llm] = registry.download(ModelOptions(stt=stt, llm=llm))
        voice = registry.download(ModelOptions("en_US-ljspeech-medium"))
        folders["rhasspy/piper-voices"] = voice.parents[4]
    with mock_hub({name: {"main": folder} for name, folder in folders.items()}) as url:
        env = environment(tmp_path, url)
        subprocess.check_call([*COMMAND, "download", *words], env=env)
    with server_process([*words, "--max-sessions", 1], env=env | {"HF_HUB_OFFLINE": "1"}) as url:
        request = {"input": "Hello.", "response_format": "pcm", "max_new_tokens": 30}
        reply = httpx.post(f"{url}/v1/audio/speech", json=request, timeout=120, trust_env=False)
    assert reply.status_code == 200
    assert any(reply.content)
