"""tests/conftest.py, run on small suites of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.marks import hardware_marks

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]
SUITE = """
import sys
import pytest
from pytest import mark, param
from tests.support.marks import hardware_marks as on

@mark.parametrize("name", [
    param("quick", marks=[mark.core_model, mark.cpu]),
    param("slow", marks=[mark.full_model, mark.cpu]),
    param("hopper", marks=[mark.core_model, *on(res={"cuda": ["H100", "H800"]})]),
    param("any", marks=[mark.advanced_model, *on(res={"cuda": ["H100", "B200"], "npu": "A3"})]),
    param("pair", marks=[mark.core_model, *on(res={"cuda": "H100"}, num_cards=2)]),
    param("noisy", marks=[mark.core_model, *on(res={"npu": "A3"})], id="noisy"),
])
def test_it(name, platform_name, run_level):
    print(f"{name} ran on {platform_name} at {run_level}")
    if name == "noisy":
        print("The operator 'aten::istft' will fall back to run on the CPU.", file=sys.stderr)
"""
# Stands in for the machine, so that these tests mean the same beside a real card.
MACHINE = """
import os, sys, types
from omni_duplex import platforms

name, _, card = os.environ["MACHINE"].partition(" ")
counter = types.SimpleNamespace(device_count=lambda: 1)
sys.modules["torch"] = types.SimpleNamespace(cuda=counter, npu=counter)
platforms.survey = lambda: {"cuda": "no driver", "npu": "no CANN", name: None}
platforms.select_platform = lambda _: types.SimpleNamespace(describe=lambda: {"card": card})
"""


@pytest.fixture
def run(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "machine.py").write_text(MACHINE)

    def run(*words, suite=SUITE, machine="cpu"):
        (tmp_path / "test_suite.py").write_text(suite)
        command = [sys.executable, "-m", "pytest", "-p", "machine", "--strict-markers", "-vrA"]
        variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env = os.environ | variables | {"MACHINE": machine}
        done = subprocess.run(
            [*command, *words], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        outcomes = dict(re.findall(r"::test_it\[(\w+)\] ([A-Z]+) ", done.stdout))
        return done.returncode, outcomes, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    ("words", "selected"),
    [
        (["-m", "core_model and cpu", "--run-level=core_model"], {"quick"}),
        (["-m", "H100 and cards_1", "--run-level=advanced_model"], {"hopper", "any"}),
        (["-m", "H100 and B200 and cards_1"], {"any"}),
        (["-m", "A3 and cards_1"], {"any", "noisy"}),
        ([], {"quick", "hopper", "pair", "noisy"}),
        (["--run-level=advanced_model"], {"quick", "hopper", "any", "pair", "noisy"}),
        (["test_suite.py::test_it[slow]"], {"slow"}),
    ],
)
def test_selection_on_a_machine_without_cards(run, words, selected):
    status, outcomes, output = run(*words)
    assert status == 0
    assert outcomes == {n: "PASSED" if n in ("quick", "slow") else "SKIPPED" for n in selected}
    assert ("needs cuda: no driver; needs npu: no CANN" in output) == ("any" in selected)


def test_a_card_runs_what_it_can(run):
    _, outcomes, output = run("-m", "H100", "--run-level=full_model", machine="cuda NVIDIA H200")
    assert outcomes == {"hopper": "PASSED", "any": "PASSED", "pair": "SKIPPED"}
    assert "any ran on cuda at full_model" in output


@pytest.mark.parametrize(
    ("machine", "complaint"),
    [("cuda NVIDIA H100", None), ("cpu", "no driver"), ("cuda NVIDIA B200", "has NVIDIA B200")],
)
def test_a_lane_fails_without_its_card(run, machine, complaint):
    status, outcomes, output = run("-m", "H800", "--hardware-lane=H100", machine=machine)
    assert (status, outcomes) == (
        (1, {"hopper": "ERROR"}) if complaint else (0, {"hopper": "PASSED"})
    )
    assert (complaint or "hopper ran on cuda") in output


def test_the_ascend_lane_fails_when_an_operator_runs_on_the_cpu(run):
    _, outcomes, _ = run("-m", "A3", "--hardware-lane=A3", machine="npu Ascend910_9391 (A3)")
    assert outcomes == {"any": "PASSED", "noisy": "FAILED"}


@pytest.mark.parametrize(
    ("marks", "complaint"),
    [
        ("cpu", "no level mark"),
        ("core_model", "no platform mark"),
        ("core_model cuda cards_1", "use hardware_marks"),
        ("core_model cpu H100", "both cpu and for a card"),
        ("core_model cpu H200", "'H200' not found"),
    ],
)
def test_wrong_marks_fail_collection_whatever_is_selected(run, marks, complaint):
    decorators = "".join(f"@pytest.mark.{name}\n" for name in marks.split())
    status, _, output = run("-m", "A3", suite=f"import pytest\n{decorators}def test_x(): pass")
    assert status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED)
    assert complaint in output


@pytest.mark.parametrize(
    "arguments",
    [
        {"res": {}},
        {"res": {"cpu": "H100"}},
        {"res": {"cuda": "A3"}},
        {"res": {"cuda": []}},
        {"res": {"npu": "A3"}, "num_cards": 3},
    ],
)
def test_hardware_marks_refuses_what_no_lane_has(arguments):
    with pytest.raises(ValueError, match=r"res|cards"):
        hardware_marks(**arguments)
