"""Runs the cases of `--test-config-file`, or else all that ship, each against its own server."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.bench.case_files import SHIPPED, bench_words, read_cases
from tests.support.process import COMMAND, server_process


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--test-config-file")
    cases = [case for path in ([chosen] if chosen else SHIPPED) for case in read_cases(path)]
    metafunc.parametrize("case", [pytest.param(c, id=c.name, marks=c.marks) for c in cases])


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
