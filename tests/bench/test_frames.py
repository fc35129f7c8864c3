"""`bench frames`: its figures from chosen times, and its load through the real server."""

from contextlib import closing

import pytest

from omni_duplex.bench.frames.calls import Call, Load, plan_calls
from omni_duplex.bench.frames.command import Goal, score
from tests.bench.commands import bench, measure
from tests.bench.unit_model import UnitModel
from tests.support.moshi import load_tiny, record_steps
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


def test_a_frame_is_late_after_80_ms_or_if_it_never_comes():
    calls = [
        Call(0, 100, latencies_s=[0.01] * 98 + [0.081]),
        Call(5, 100, latencies_s=[0.02] * 100),
    ]
    run = score(calls, Goal())
    assert (run["sessions"], run["calls_replaced"], run["missing_frames"]) == (1, 1, 1)
    assert run["shortfalls"] == ["1.00% of frames were late"]
    assert score(calls, Goal(1.1, 20))["holds"] and not score(calls, Goal(1.1, 19))["holds"]
    assert score([Call(0, 9, refusal="Full.")], Goal())["shortfalls"] == ["1 refused: Full."]


def test_calls_end_all_through_a_run_and_are_replaced():
    sessions = [plan_calls(Load(), index) for index in range(54)]
    assert len({calls[0].frames for calls in sessions}) > 45
    for calls in sessions:
        assert len(calls) in (2, 3) and max(call.frames for call in calls) <= 750
        assert 1500 - 24 <= sum(call.frames for call in calls) < 1500


def test_every_call_runs_on_a_full_window(tmp_path, monkeypatch):
    with closing(load_tiny("personaplex", load_format="dummy", max_context=100)) as model:
        steps = record_steps(monkeypatch, model)
        with serve(model) as served:
            words = "--sessions", 2, "--duration", 2.4, "--call-duration", 0.8
            _, result = measure("frames", served.url, tmp_path / "frames.json", *words)
    (run,) = result["runs"]
    assert run["calls_replaced"] >= 2 and not run["refusals"] and not run["errors"]
    heard = [request for request, _, _ in steps if request.heard_frames]
    assert run["frames"] == run["latency_ms"]["count"] == len(heard)
    assert min(request.position for request in heard) > 3000


def test_each_benchmark_names_the_model_that_it_needs(tmp_path, capsys):
    output = tmp_path / "result.json"
    with serve(UnitModel()) as served:
        assert bench("frames", "--url", served.url, "-o", output) == 2
    assert "Serve Moshi or PersonaPlex" in capsys.readouterr().err
    with closing(load_tiny("moshi")) as model, serve(model) as served:
        for name, remedy in ("frames", "--history-frames 0"), ("duplex", "`bench frames`"):
            assert bench(name, "--url", served.url, "-o", output) == 2
            assert remedy in capsys.readouterr().err
