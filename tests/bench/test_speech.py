"""`bench speech`: its figures from chosen times, and its loads through the real server."""

import asyncio
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from omni_duplex.bench.clips import wav_file
from omni_duplex.bench.player import Chunk
from omni_duplex.bench.speech import traffic
from omni_duplex.bench.speech.score import Goal, score
from omni_duplex.entrypoints.limits import Limits
from tests.bench.commands import bench, measure
from tests.bench.unit_model import UnitModel, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROUTES = pytest.mark.parametrize("route", ["http", "socket"])


def spoken(*chunks, error=None):
    """A request whose chunks are (seconds after it was due, seconds of audio)."""
    arrived = [Chunk(100 + after_s, audio_s) for after_s, audio_s in chunks]
    return traffic.Trace(100, 0, arrived[-1].arrived_at, arrived, error)


SMOOTH = spoken((0.02, 0.08), (0.03, 0.08), (0.1, 1.84))
STALLING = spoken((0.04, 0.08), (0.17, 0.08), (2, 1.84))


def test_the_figures_follow_their_definitions():
    run = score([SMOOTH, STALLING, spoken((4, 9), error="Broke off.")], 1, Goal(mark_ms=160))
    assert (run["requests"], run["completed"], run["errors"]) == (3, 2, {"Broke off.": 1})
    assert (run["audio_s"], run["elapsed_s"], run["audio_s_per_s"]) == (4, 4, 1)
    assert (run["first_audio_ms"]["mean"], run["time_to_mark_ms"]["mean"]) == (30, 100)
    assert (run["underruns"], run["underrun_total_ms"], run["underrun_percent"]) == (2, 1800, 50)
    assert run["shortfalls"] == ["1 errors: Broke off.", "50.00% of requests had an underrun"]
    assert score([STALLING], 1, Goal(jitter_buffer_ms=1801))["holds"]


@pytest.mark.parametrize(
    ("met", "missed", "shortfall"),
    [
        (Goal(max_first_audio_ms=20), Goal(max_first_audio_ms=19), "first audio took 20.0 ms"),
        (Goal(0, 160, max_time_to_mark_ms=30), Goal(0, 161, max_time_to_mark_ms=30), "100.0 ms"),
        (Goal(mark_ms=2000), Goal(mark_ms=2001), "1 requests had less audio"),
        (Goal(min_audio_s_per_s=2), Goal(min_audio_s_per_s=2.1), "only 2.0 s of speech a second"),
    ],
)
def test_each_goal_decides_the_verdict(met, missed, shortfall):
    assert score([SMOOTH], 1, met)["holds"]
    (found,) = score([SMOOTH], 1, missed)["shortfalls"]
    assert shortfall in found


def test_arrivals_are_poisson_and_seeded():
    times_s = list(traffic.arrivals_s(20, 500, seed=0))
    intervals_s = [later - earlier for earlier, later in pairwise(times_s)]
    assert (fmean(intervals_s), stdev(intervals_s)) == pytest.approx((0.05, 0.05), rel=0.05)
    assert times_s == list(traffic.arrivals_s(20, 500, 0)) != list(traffic.arrivals_s(20, 500, 1))


async def test_poisson_requests_do_not_wait_for_one_another():
    times_s = list(traffic.arrivals_s(100, 0.2, seed=0))
    all_open = asyncio.Barrier(len(times_s))

    async def speak():
        await all_open.wait()
        yield bytes(2)

    traces = await asyncio.wait_for(traffic.poisson(speak, 100, 0.2, seed=0), 60)
    assert [each.due_at - traces[0].due_at for each in traces] == pytest.approx(times_s, abs=1e-6)


async def test_a_closed_loop_keeps_its_number_of_requests_open():
    open_now, counts = set(), []

    async def speak():
        open_now.add(token := object())
        await asyncio.sleep(0.01)
        counts.append(len(open_now))
        yield bytes(2)
        open_now.remove(token)

    traces = await traffic.closed_loop(speak, 3, 0.2)
    assert (max(counts), len(traces)) == (3, len(counts))


@ROUTES
@pytest.mark.parametrize("load", ["--concurrency", "--request-rate"])
def test_the_load_reaches_the_model_and_its_speech_is_counted(route, load, tmp_path):
    (tmp_path / "voice.wav").write_bytes(wav_file(tone(1), 24_000))
    (tmp_path / "texts.txt").write_text("One.\n\nTwo.\n")
    options = ("--route", route, load, 2, 20, "--duration", 0.2, "--mark-ms", 160)
    options += ("--texts", tmp_path / "texts.txt", "--ref-audio", tmp_path / "voice.wav")
    options += ("--api-key", "key", "--extra-body", '{"seed": 7}', "--max-underrun-percent", 101)
    with serve(model := UnitModel(), api_key="key") as served:
        status, result = measure("speech", served.url, tmp_path / "a.json", *options)
    runs = result["runs"]
    assert (status, [run[load[2:].replace("-", "_")] for run in runs]) == (0, [2, 20])
    assert sum(run["completed"] for run in runs) == len(model.requests) - 2  # the warm-ups
    for run in runs:
        assert run["audio_s"] == 0.5 * run["requests"] == 0.5 * run["time_to_mark_ms"]["count"]
    assert {each.text.text for each in model.requests} == {"One.", "Two."}
    assert all(each.voice.reference and each.sampling.seed == 7 for each in model.requests)


@ROUTES
def test_speech_cut_short_fails_unless_its_length_was_set(route, tmp_path):
    (tmp_path / "texts.txt").write_text("A runaway.")
    options = ("--route", route, "--texts", tmp_path / "texts.txt", "--num-warmups", 0)
    options += ("--request-rate", 1, "--duration", 0.01)
    length = ("--extra-body", '{"max_new_tokens": 12}')
    with serve(UnitModel()) as served:
        status, unasked = measure("speech", served.url, tmp_path / "a.json", *options)
        _, asked = measure("speech", served.url, tmp_path / "a.json", *options, *length)
    assert (status, unasked["runs"][0]["audio_s"], asked["runs"][0]["audio_s"]) == (1, 0, 0.5)


@ROUTES
def test_a_refusal_fails_the_run(route, tmp_path, capsys):
    class Slow(UnitModel):
        async def speak(self, request, ticket):
            await asyncio.to_thread(wait_until, refused)
            async for chunk in super().speak(request, ticket):
                yield chunk

    def refused():
        return served.metric("omni_duplex_refusals_total", code="resource_exhausted")

    options = ("--route", route, "--concurrency", 2, "--duration", 0.1, "--num-warmups", 0)
    with serve(Slow(), Limits(max_http_requests=1, max_speech_streams=1)) as served:
        assert measure("speech", served.url, tmp_path / "a.json", *options)[0] == 1
    assert "errors: resource_exhausted" in capsys.readouterr().out


@ROUTES
def test_a_bad_request_stops_at_the_warm_up(route, capsys):
    with serve(UnitModel()) as served:
        assert bench("speech", "--url", served.url, "--route", route, "--voice", "nobody") == 2
    assert "nobody" in capsys.readouterr().err
