"""What release 0.1.0 offered still works. These tests pass on its source too."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest
import uvicorn
import yaml
from prometheus_client.parser import text_string_to_metric_families

from omni_duplex.client import Event, Realtime, ServerError, SpeechStream
from omni_duplex.core.errors import SetupError
from omni_duplex.core.splitter import TextSplitter
from omni_duplex.entrypoints.app import create_app
from omni_duplex.entrypoints.cli import main
from omni_duplex.entrypoints.deployment import load_deployment
from omni_duplex.entrypoints.guards import Access
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.service import Service
from omni_duplex.models import ModelOptions, load_model

pytestmark = pytest.mark.cpu

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED, TINY = FIXTURES / "released", FIXTURES / "minicpmo-tiny"
EVERY_KEY = RELEASED / "deploy/every-key.yaml"
MODEL_FIELDS = (
    *("model", "platform", "dtype", "load_format", "max_sessions", "max_context"),
    *("memory_fraction", "host_cache", "graphs", "max_pending_input_s", "max_image_pixels"),
    *("llm", "llm_url", "llm_api_key", "llm_command", "stt", "tts"),
)
METRICS = {  # without the prefix omni_duplex_: the type, and the labels
    "sessions_max": ("gauge",),
    "sessions_active": ("gauge",),
    "sessions_parked": ("gauge",),
    "speech_streams_active": ("gauge",),
    "http_requests_active": ("gauge",),
    "device_memory_peak_bytes": ("gauge",),
    "cache_used_ratio": ("gauge", "pool"),
    "sessions_closed": ("counter", "reason"),
    "refusals": ("counter", "code"),
    "responses": ("counter", "status"),
    "reading_paused_seconds": ("counter",),
    "late_units": ("counter",),
    "batch_size": ("histogram", "le", "stage"),
    "first_audio_seconds": ("histogram", "le", "route"),
    "unit_seconds": ("histogram", "le"),
}


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    monkeypatch.delenv("OMNI_DUPLEX_API_KEY", raising=False)
    monkeypatch.delenv("OMNI_DUPLEX_LLM_API_KEY", raising=False)


@pytest.fixture
def model():
    with closing(load_model(ModelOptions(str(TINY), "cpu", "float32", "auto", 1, 2048))) as model:
        yield model


@asynccontextmanager
async def hosted(service, access):
    """Another ASGI host than ours."""
    server = uvicorn.Server(uvicorn.Config(create_app(service, access), port=0, log_config=None))
    serving = asyncio.create_task(server.serve())
    while not (server.started or serving.done()):  # noqa: ASYNC110 (uvicorn has no event)
        await asyncio.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        await service.drain()
        server.should_exit = True
        await serving


@pytest.mark.core_model
async def test_its_python_names_serve_a_turn_and_export_its_metrics(model):
    async with hosted(Service(model, Limits(idle_timeout_s=600)), Access("key")) as url:
        with pytest.raises(ServerError):
            async with Realtime.connect(url, api_key="wrong"):
                pass
        session = {"instructions": "Be brief.", "max_output_tokens": 8}
        async with Realtime.connect(url, session, api_key="key") as realtime:
            assert realtime.session["instructions"] == "Be brief."
            await realtime.append_audio(bytes(4800))
            await realtime.ask("Why is the sky blue?")
            events = [event async for event in realtime.until("response.done")]
        assert all(isinstance(event, Event) for event in events)
        assert "".join(event.text for event in events)
        assert any(b"".join(event.audio for event in events))

        config = {"response_format": "pcm", "stream_audio": True, "max_new_tokens": 30, "seed": 1}
        async with SpeechStream.connect(url, api_key="key", **config) as stream:
            await stream.add_text("One moment.")
            await stream.finish()
            assert any(b"".join([event.audio async for event in stream.until("session.done")]))

        async with httpx.AsyncClient(trust_env=False) as http:
            text = (await http.get(f"{url}/metrics")).text
    exported = {
        family.name: (family.type, *sorted({k for each in family.samples for k in each.labels}))
        for family in text_string_to_metric_families(text)
    }
    assert {name: exported.get(f"omni_duplex_{name}") for name in METRICS} == METRICS


@pytest.mark.core_model
def test_the_splitter():
    splitter = TextSplitter("sentence")
    assert splitter.feed("One moment. Here it") == ["One moment."]
    assert splitter.feed(" comes") + splitter.flush() == ["Here it comes"]


@pytest.mark.core_model
def test_options_keep_their_positions_and_are_hashable():
    options = ModelOptions(*MODEL_FIELDS)
    assert tuple(getattr(options, name) for name in MODEL_FIELDS) == MODEL_FIELDS
    assert len({options, ModelOptions(*MODEL_FIELDS), ModelOptions()}) == 2
    limits = yaml.safe_load(EVERY_KEY.read_text())["limits"]
    assert astuple(Limits(*limits.values())) == astuple(Limits(**limits))
    assert Access("key", ("*",)) == Access(api_key="key", allowed_origins=("*",))


@pytest.mark.core_model
@pytest.mark.parametrize("file", sorted(RELEASED.glob("deploy/*.yaml")), ids=lambda file: file.stem)
def test_its_deploy_files_mean_what_they_meant(file):
    written = yaml.safe_load(file.read_text())
    assert written.pop("version") == 1
    if isinstance(command := written.get("llm_command"), str):
        written["llm_command"] = command.split()
    deployment = load_deployment(file)
    assert deployment.limits == Limits(**written.pop("limits", {}))
    for key, value in written.items():
        holder = deployment.model_options if key in MODEL_FIELDS else deployment
        assert json.dumps(getattr(holder, key)) in (json.dumps(value), f"{value}.0"), key


@pytest.mark.core_model
@pytest.mark.parametrize("command", ["serve", "speak"])
def test_its_flags_and_their_choices_are_still_offered(command, capsys):
    def offered(usage):
        flags = re.findall(r"(?<=[\[ ])(--?[a-z-]+)(?: \{(.*?)\})?", usage)
        return {(flag, each) for flag, choices in flags for each in choices.split(",")}

    with pytest.raises(SystemExit):
        main([command, "--help"])
    released = offered((RELEASED / f"{command}-usage.txt").read_text())
    assert len(released) > 10
    assert released <= offered(capsys.readouterr().out)


@pytest.mark.core_model
def test_its_serve_flags_mean_what_its_keys_mean(monkeypatch):
    values = yaml.safe_load(EVERY_KEY.read_text())
    words = ["serve", values.pop("model")]
    values |= values.pop("limits")
    del values["version"]
    for key, value in values.items():
        words.append(f"--{key.replace('_', '-')}")
        words += [] if value is True else value if isinstance(value, list) else [str(value)]
    read = []

    def load(*arguments):
        read.append(load_deployment(*arguments))
        raise SetupError("Far enough.")

    monkeypatch.setattr("omni_duplex.entrypoints.cli.flags.load_deployment", load)
    main(words)
    assert read == [load_deployment(EVERY_KEY)]


@pytest.mark.core_model
def test_its_ray_application_and_arguments_exist():
    """By the source, since Ray is an extra. tests/integrations runs it."""
    for application in yaml.safe_load((RELEASED / "ray.yaml").read_text())["applications"]:
        module, builder = application["import_path"].split(":")
        nodes = list(ast.walk(ast.parse(Path(find_spec(module).origin).read_bytes())))
        assert builder in {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        fields = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
        assert application["args"].keys() <= fields


@pytest.mark.advanced_model
def test_its_documented_platform_plugin_conforms_and_speaks(tmp_path):
    page = (RELEASED / "writing-a-platform.md").read_text()
    plugin, declaration, suite = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (tmp_path / "acme_platform.py").write_text(plugin)
    (tmp_path / "test_acme.py").write_text(suite)
    (installed := tmp_path / "acme-1.dist-info").mkdir()  # what pip makes of the declaration
    (installed / "METADATA").write_text("Name: acme\nVersion: 1\n")
    points = declaration.replace("project.entry-points.", "").replace('"', "")
    (installed / "entry_points.txt").write_text(points)
    words = ["speak", "Hi.", "--model", str(TINY), "--platform", "acme", "--seed", "1"]
    script = (
        "import sys, pytest; from omni_duplex.entrypoints.cli import main\n"
        f"sys.exit(pytest.main(['-q', 'test_acme.py']) or main({words}))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(FIXTURES.parents[1])])}
    subprocess.check_call([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert (tmp_path / "speech.wav").stat().st_size > 1000
