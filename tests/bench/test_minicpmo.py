"""`bench duplex` against MiniCPM-o at the tiny checkpoint's size. It checks form, not speed."""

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


def test_the_model_follows_the_load_benchmarks_script(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_DRAIN_S", 120)  # a slow machine must not lose units
    options = ModelOptions(
        str(FIXTURES / "minicpmo-tiny"), "cpu", load_format="dummy", max_sessions=2
    )
    load = ("--sessions", 2, "--duration", 4, "--turn-units", 2, "--camera", "--distinct-voices")
    with closing(load_model(options)) as model, serve(model) as served:
        _, result = measure("duplex", served.url, tmp_path / "a.json", *load)
    (run,) = result["runs"]
    assert (run["refusals"], run["errors"], run["missing_units"]) == ({}, {}, 0)
    assert (run["turns"], run["units_with_audio"]) == (2, 4)
