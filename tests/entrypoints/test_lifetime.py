"""A server process of each real model: hours of use, and its end by SIGTERM."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.process import port_and_process
from tests.support.realtime import close_code, raw_client
from tests.support.server import Served
from tests.support.stress import MODELS, ask_to_read, assert_answers

pytestmark = [pytest.mark.full_model, pytest.mark.cpu, pytest.mark.timeout(3600)]

SOAK = Path(__file__).parents[2] / "benchmarks/soak.py"


@contextmanager
def server(model, *flags):
    words = ["--platform", "cpu", "--max-sessions", 4, *flags]
    for name, value in MODELS[model].items():
        words += [value] if name == "model" else [f"--{name}", value]
    with port_and_process(words) as (port, process):
        yield Served(port, None, None, None), process


@pytest.fixture(params=MODELS)
def quick_to_drain(request):
    with server(request.param, "--drain-timeout-s", 3) as served_and_process:
        yield served_and_process


@pytest.mark.parametrize("model", MODELS)
def test_the_soak_benchmark_finds_no_growth(model):
    with server(model) as (served, _):
        subprocess.check_call([sys.executable, SOAK, "--url", served.url])


@pytest.mark.core_model
async def test_sigterm_in_mid_response(quick_to_drain):
    served, process = quick_to_drain
    async with raw_client(served) as healthy, raw_client(served) as talking:
        await assert_answers(healthy)
        for _ in range(16):
            await ask_to_read(talking)
        await talking.next("response.output_audio.delta")
        process.terminate()
        assert (await healthy.error())["code"] == "server_shutdown"
        assert served.http.get("/health").json() == {"status": "draining"}
        assert (await talking.error())["code"] == "server_shutdown"
        assert [await close_code(client) for client in (healthy, talking)] == [1001, 1001]
    kinds = [event["type"] for event in talking.log]
    assert kinds.count("response.created") == kinds.count("response.done") == 16
    assert process.wait(60) == 0
