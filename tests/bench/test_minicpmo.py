"""The load benchmarks against the tiny MiniCPM-o checkpoint. They check form, not speed."""

from contextlib import closing
from pathlib import Path

import pytest

from omni_duplex.bench.duplex import sessions
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.bench.commands import measure
from tests.support.server import serve

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def url():
    options = ModelOptions(
        str(FIXTURES / "minicpmo-tiny"), "cpu", load_format="dummy", max_sessions=2, max_context=512
    )
    with closing(load_model(options)) as model, serve(model) as served:
        yield served.url


@pytest.fixture
def run_of(url, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_DRAIN_S", 120)  # a slow machine must not lose units
    return lambda name, *load: measure(name, url, tmp_path / "a.json", *load)[1]["runs"][0]


def test_the_model_follows_the_basic_loads_script(run_of):
    load = ("--sessions", 2, "--duration", 4, "--turn-units", 2, "--camera", "--distinct-voices")
    run = run_of("duplex", "--load", "basic", *load)
    assert (run["refusals"], run["errors"], run["missing_units"]) == ({}, {}, 0)
    assert (run["turns"], run["units_with_audio"]) == (2, 4)


def test_the_standard_load_begins_deep_in_its_calls_and_replaces_them(run_of):
    run = run_of("duplex", "--sessions", 2, "--duration", 12, "--call-duration", 60, "--seed", 2)
    assert (run["refusals"], run["errors"], run["missing_units"]) == ({}, {}, 0)
    assert not [each for each in run["shortfalls"] if "script" in each]
    assert run["calls_replaced"] == 1
    assert 340 < run["context_tokens"]["max"] <= 512  # 12 s alone would not come to 300


@pytest.mark.parametrize("route", ["http", "socket"])
def test_speech_of_a_set_length(run_of, route):
    length = ("--extra-body", '{"max_new_tokens": 30}')
    run = run_of("speech", "--route", route, "--concurrency", 2, "--duration", 1, *length)
    assert (run["errors"], run["audio_duration_s"]["max"]) == ({}, pytest.approx(33 / 25))
