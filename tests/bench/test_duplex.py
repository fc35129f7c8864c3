"""`bench duplex` through the real server, in real time, against a model with known behaviour."""

import asyncio
import socket
from pathlib import Path

import pytest
from PIL import Image

from omni_duplex.bench.results import read_result
from omni_duplex.core.model import Capabilities
from tests.bench.commands import bench, measure
from tests.bench.unit_model import PEAK_BYTES, UnitModel
from tests.support.server import serve

pytestmark = pytest.mark.cpu

RESULTS = Path(__file__).parents[2] / "docs" / "results"
RELEASED_RESULT = Path(__file__).parents[1] / "fixtures" / "released" / "standard.json"
UNTIMED = ("--max-first-audio-ms", 1e6, "--max-late-percent", 101, "--max-gap-percent", 101)


@pytest.fixture(autouse=True)
def patient_client(monkeypatch):
    monkeypatch.setattr("omni_duplex.bench.duplex.sessions._DRAIN_S", 60)


@pytest.mark.core_model
def test_the_basic_load_reaches_the_model_and_its_output_is_counted(tmp_path):
    model = UnitModel()
    options = ("--sessions", 4, "--duration", 2, "--turn-units", 1, "--distinct-voices", "--camera")
    options += ("--load", "basic")
    with serve(model, api_key="key") as served:
        status, result = measure(
            "duplex", served.url, tmp_path / "a.json", "--api-key", "key", *options, *UNTIMED
        )
    (run,) = result["runs"]
    assert (status, result["version"], result["max_sessions_held"]) == (0, 1, 4)
    assert (run["units"], run["missing_units"], run["turns"]) == (8, 0, 4)
    assert run["audio_s"] == pytest.approx(4 * 0.84)
    assert run["peak_memory_bytes"] == PEAK_BYTES

    voices = [each.settings.voice.reference for each in model.opened]
    assert len({voice.digest for voice in voices}) == 4
    assert {len(voice.samples_16k) for voice in voices} == {6 * 16_000}
    for conversation in model.opened:
        assert conversation.closed
        assert [len(heard.samples) for heard in conversation.heard] == [3200] * 10
        assert [len(heard.frames) for heard in conversation.heard] == [0, 0, 0, 0, 1] * 2
        assert {heard.is_speech for heard in conversation.heard} == {None}
        assert max(heard.samples.max() for heard in conversation.heard) > 0.1

    assert bench("plot", tmp_path / "a.json", tmp_path / "a.json", "-o", tmp_path / "a.png") == 0
    assert Image.open(tmp_path / "a.png").width > 1000


@pytest.mark.core_model
def test_the_standard_load_replaces_calls_on_a_full_server(tmp_path):
    model = UnitModel(max_sessions=8)
    options = ("--sessions", 8, "--duration", 4, "--call-duration", 2, "--speaking-share", 1)
    with serve(model) as served:
        status, result = measure("duplex", served.url, tmp_path / "a.json", *options, *UNTIMED)
    (run,) = result["runs"]
    assert (status, run["admitted"], run["calls_replaced"], run["missing_units"]) == (0, 8, 8, 0)
    assert run["units"] == 8 * 3 == sum(len(each.heard) for each in model.opened) / 5

    first, later = model.opened[:8], model.opened[8:]
    assert {each.settings.model_options.script.history_units for each in first} == {0, 1}
    assert {each.settings.model_options.script.history_units for each in later} == {0}
    voices = {each.settings.voice.reference.digest for each in first}
    assert len(voices) == 8
    assert sum(each.settings.voice.reference.digest not in voices for each in later) == 1
    lengths_s = [len(each.settings.voice.reference.samples_16k) / 16_000 for each in model.opened]
    assert (min(lengths_s), max(lengths_s)) == (6, 10)


@pytest.mark.advanced_model
def test_a_slow_opening_makes_the_next_calls_units_late(tmp_path):
    class SlowToReopen(UnitModel):
        async def open(self, settings):
            await asyncio.sleep(3.1 * len(self.opened))
            return await super().open(settings)

    options = ("--sessions", 1, "--duration", 3, "--call-duration", 1)
    with serve(SlowToReopen()) as served:
        status, result = measure("duplex", served.url, tmp_path / "a.json", *options)
    (run,) = result["runs"]
    assert (status, run["units"], run["missing_units"]) == (1, 2, 0)
    assert run["open_ms"]["max"] >= 3100
    assert run["unit_ms"]["max"] >= 1100


@pytest.mark.core_model
def test_released_results_still_open(tmp_path):
    paths = [each for each in RESULTS.glob("*.json") if b'"duplex"' in each.read_bytes()]
    paths.append(RELEASED_RESULT)
    assert any("name" not in read_result(path, "duplex")["load"] for path in paths)
    assert bench("plot", *paths, "-o", tmp_path / "all.png") == 0


@pytest.mark.core_model
def test_a_slow_full_server_does_not_hold(tmp_path, capsys):
    options = ("--sessions", 3, "--duration", 1, "--speaking-share", 1, "--early-stop-share", 0)
    with serve(UnitModel(max_sessions=2, delay_s=1.05)) as served:
        status, result = measure("duplex", served.url, tmp_path / "a.json", *options)
    (run,) = result["runs"]
    assert (status, run["admitted"], run["late_percent"]) == (1, 2, 100)
    assert run["first_audio_ms"]["p50"] >= 1050
    assert "1 refused: resource_exhausted" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capabilities", "advice"),
    [(Capabilities(), "Serve MiniCPM-o"), (Capabilities(decides_to_listen=True), "--no-script")],
)
@pytest.mark.core_model
def test_the_wrong_model_is_explained(capabilities, advice, capsys):
    with serve(UnitModel(capabilities=capabilities)) as served:
        assert bench("duplex", "--url", served.url) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.core_model
def test_an_absent_server_is_explained(capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert bench("duplex", "--url", f"http://127.0.0.1:{reserved.getsockname()[1]}") == 2
    assert "No server" in capsys.readouterr().err
