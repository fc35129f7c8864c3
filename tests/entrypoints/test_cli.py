"""The command line and the deploy file."""

import os
import re
import signal
import subprocess
import sys
import wave
from dataclasses import fields
from pathlib import Path

import httpx
import pytest

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints.cli import main
from omni_duplex.entrypoints.deployment import Deployment, load_deployment
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.server import answering_not_ready, listen
from omni_duplex.models.options import ModelOptions
from tests.support.realtime import raw_client
from tests.support.scripted import ScriptedModel
from tests.support.server import Served

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]
DEPLOY_FILE = """\
version: 1
model: modèles/minicpm
port: 9000
api_key: 0123
max-context: 4096
graphs: no
stt:
llm_command: vllm serve 'my model'
allowed_origins: [https://App.example/]
limits:
  idle_timeout_s: 60
  max_session_s: 1e3
"""
SERVE_SCRIPTED = """
import sys
from omni_duplex.entrypoints.cli import main, serve
from tests.support.scripted import ScriptedModel
serve.load_model = lambda options: ScriptedModel()
sys.exit(main(["serve", "--port", "0", "--api-key", "sk-private", "--log-level", "debug"]))
"""


@pytest.fixture(autouse=True)
def _untouched_process(monkeypatch):
    monkeypatch.delenv("OMNI_DUPLEX_API_KEY", raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "deploy.yaml").write_text(DEPLOY_FILE, "utf-8")
    return tmp_path / "deploy.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_deploy_file_means_what_it_says_however_it_is_saved(file, encoding):
    file.write_text(DEPLOY_FILE, encoding, newline="\r\n")
    deployment = load_deployment(file)
    assert (deployment.port, deployment.api_key) == (9000, "0123")
    assert deployment.allowed_origins == ("https://app.example",)
    assert deployment.limits == Limits(idle_timeout_s=60, max_session_s=1000)
    assert deployment.model_options == ModelOptions(
        "modèles/minicpm", max_context=4096, graphs=False, llm_command=("vllm", "serve", "my model")
    )


def test_flags_beat_the_environment_which_beats_the_file(file, monkeypatch):
    monkeypatch.setenv("OMNI_DUPLEX_API_KEY", "from-environment")
    deployment = load_deployment(file, {"port": "8000", "idle_timeout_s": "5"})
    assert (deployment.port, deployment.api_key) == (8000, "from-environment")
    assert deployment.limits == Limits(idle_timeout_s=5, max_session_s=1000)
    assert load_deployment(file, {"api_key": "from-flag"}).api_key == "from-flag"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version: 1"),
        ("port: 1", "version: 1"),
        ("async_chunk: true\nstages:\n  - stage_id: 0", "is a deploy file of vllm-omni"),
        ("base_config: other.yaml", "leave out --deploy-config"),
        ("version: 2", "has version 2"),
        ("version: 1\nmax_session: 3", "unknown key 'max_session'. Is it max_sessions?"),
        ("version: 1\nlimits: {idle: 3}", "unknown key 'limits.idle'"),
        ("version: 1\nlimits: {idle_timeout_s: 0}", "idle_timeout_s must be above 0"),
        ("version: 1\nlimits: {idle_timeout_s: nan}", "idle_timeout_s: Input should be a finite"),
        ("version: 1\nport: many", "port: Input should be a valid integer"),
        ("version: 1\nport: 1\nport: 2", "port is set twice"),
        ("version: 1\nport: [", "not valid YAML"),
        ("version: 1\napi_key:", "api_key is empty"),
        ("version: 1\nmodel: é", "not UTF-8"),
    ],
)
def test_a_bad_deploy_file_is_refused_by_name(file, text, message):
    file.write_text(text, "latin-1")
    with pytest.raises(SetupError, match=f"deploy.yaml.*{re.escape(message)}"):
        load_deployment(file)


def test_every_model_option_is_a_flag_and_every_flag_is_documented(capsys):
    assert {field.name for field in fields(ModelOptions)} <= set(Deployment.model_fields)
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = set(re.findall(r"--[a-z-]+[a-z]\b(?![a-z-])", capsys.readouterr().out.split("\n\n")[0]))
    manual = (ROOT / "docs/operations.md").read_text("utf-8")
    assert len(flags) > 30
    assert {flag for flag in flags if f"`{flag}" not in manual} == set()


def test_serve_hands_its_flags_to_the_model_and_reports_a_failure_in_one_line(
    file, monkeypatch, capsys
):
    def load_model(options):
        raise SetupError(f"{options.model} {options.max_sessions} {options.graphs}")

    monkeypatch.setattr("omni_duplex.entrypoints.cli.serve.load_model", load_model)
    common = ["--deploy-config", str(file), "--port", "0"]
    assert main(["serve", *common]) == 1
    assert main(["serve", "other", *common, "--max-sessions", "3", "--graphs"]) == 1
    assert main(["serve", *common, "--max-sessions", "0"]) == 1
    assert [line for line in capsys.readouterr().err.splitlines() if "Loading" not in line] == [
        "omni-duplex: modèles/minicpm None False",
        "omni-duplex: other 3 True",
        "omni-duplex: --max-sessions: Input should be greater than or equal to 1.",
    ]


def test_trust_remote_code_is_accepted_and_changes_nothing(monkeypatch):
    loaded = []

    def load_model(options):
        loaded.append(options)
        raise SetupError("Far enough.")

    monkeypatch.setattr("omni_duplex.entrypoints.cli.serve.load_model", load_model)
    main(["serve", "some/model", "--trust-remote-code", "--port", "0"])
    assert loaded == [ModelOptions("some/model")]


def test_family_options_are_merged_key_by_key_and_checked_by_the_family(file, monkeypatch, capsys):
    file.write_text("version: 1\nrevision: 1.10\nfamily_options: {beam-size: 2, style: calm}")
    loaded = []

    def load_model(options):
        loaded.append(options)
        raise SetupError("Far enough.")

    serve = ["serve", "--deploy-config", str(file), "--port", "0", "--family-option"]
    with monkeypatch.context() as patch:
        patch.setattr("omni_duplex.entrypoints.cli.serve.load_model", load_model)
        main([*serve, "beam-size=4", "--family-option", "rule=a=b"])
    own = {"beam_size": "4", "style": "calm", "rule": "a=b"}
    assert loaded == [ModelOptions(revision="1.10", family_options=own)]
    assert main([*serve, "style=loud"]) == 1
    assert "The option beam_size: cascade has only these: stt" in capsys.readouterr().err
    assert main([*serve, "stt=other"]) == 1  # it would silently beat --stt
    assert "stt has a flag and a key of its own" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*serve, "style"])
    assert "'style' is not KEY=VALUE" in capsys.readouterr().err


def test_a_taken_port_is_reported_before_the_models_load(monkeypatch, capsys):
    monkeypatch.setattr("omni_duplex.entrypoints.cli.serve.load_model", pytest.fail)
    with listen("127.0.0.1", 0) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use" in capsys.readouterr().err


def test_health_says_503_while_the_models_load():
    with listen("127.0.0.1", 0) as listener, answering_not_ready(listener):
        health = httpx.get(f"http://127.0.0.1:{listener.getsockname()[1]}/health", trust_env=False)
    assert (health.status_code, health.json()["status"]) == (503, "loading")


async def test_sigterm_closes_sessions_with_a_reason_and_exits_0():
    command = [sys.executable, "-c", SERVE_SCRIPTED]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:  # noqa: ASYNC220
        try:
            ready = next(line for line in process.stderr if "Serving" in line)
            served = Served(int(ready.rsplit(":", 1)[1]), None, None, None)
            bearer = {"Authorization": "Bearer sk-private"}
            async with raw_client(served, additional_headers=bearer) as client:
                await client.next("session.created")
                process.terminate()
                assert (await client.error())["code"] == "server_shutdown"
            assert process.wait(60) == 0
            log = process.stderr.read()
            assert "(server_shutdown)" in log
            assert not re.search("sk-private|Traceback", log)
        finally:
            process.kill()


def test_speak_writes_a_file_and_checks_its_arguments_before_loading(tmp_path, monkeypatch, capsys):
    loader = "omni_duplex.models.piper.PiperFamily.load"
    monkeypatch.setattr(loader, lambda *_: ScriptedModel().facets)
    monkeypatch.setattr("omni_duplex.models.cascade.import_torch", pytest.fail)  # only its voice
    assert main(["speak", "Three short words", "-o", str(tmp_path / "out.wav")]) == 0
    with wave.open(str(tmp_path / "out.wav")) as audio:
        assert (audio.getframerate(), audio.getnframes()) == (24_000, 7200)
    monkeypatch.setattr(loader, pytest.fail)
    for arguments, message in [
        ([" "], "nothing to speak"),
        (["Hi", "-o", "out.txt"], "must end in"),
        (["Hi", "-o", str(tmp_path / "absent/out.wav")], "folder does not exist"),
        (["Hi", "--ref-audio", str(tmp_path / "absent.wav")], "Cannot read"),
    ]:
        assert main(["speak", *arguments]) == 1
        assert message in capsys.readouterr().err


def test_doctor_names_the_platform(capsys):
    assert main(["doctor", "--platform", "cpu"]) == 0
    assert "Serving would use cpu" in capsys.readouterr().out


def test_doctor_works_when_torch_does_not(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    done = subprocess.run(
        [sys.executable, "-m", "omni_duplex", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search("torch .*libcudart.so is missing.*pip install", done.stdout)
