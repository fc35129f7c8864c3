"""Runs the cases of `--test-config-file`, or else all that ship, each against its own server."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.bench.case_files import SHIPPED, bench_words, read_cases

COMMAND = [sys.executable, "-m", "omni_duplex"]


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--test-config-file")
    cases = [case for path in ([chosen] if chosen else SHIPPED) for case in read_cases(path)]
    metafunc.parametrize("case", [pytest.param(c, id=c.name, marks=c.marks) for c in cases])


@contextmanager
def server_process(words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*COMMAND, "serve", *map(str, words), "--port", str(port)]) as process:
        try:
            while not is_ready(url):
                assert process.poll() is None, "the server ended before it was ready"
                time.sleep(1)
            yield url
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.timeout(2 * 3600)
def test_benchmark(case, platform_name, tmp_path):
    folder = Path(os.environ.get("BENCHMARK_DIR") or tmp_path)
    commands = [bench_words(parameters) for parameters in case.benchmarks]
    missed = []
    with server_process(["--platform", platform_name, *case.serve_words]) as url:
        for index, (parameters, words) in enumerate(zip(case.benchmarks, commands, strict=True)):
            output = folder / f"{case.name}-{index}.json"
            if subprocess.call([*COMMAND, "bench", *words, "--url", url, "--output", output]):
                missed.append(" ".join(words))
            elif turns := parameters.get("expected_duplex_audio_turns_per_session"):
                rows = json.loads(output.read_bytes())["targets"]
                spoken = Counter(row["group"] for row in rows if row["status"] == "spoken")
                assert set(spoken.values()) == {turns}
    assert not missed, f"These benchmarks missed their goals or could not run; see {folder}"
