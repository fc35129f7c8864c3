"""`doctor` beside the real torch-npu, with each of the ways in which it is installed wrongly."""

import os
import subprocess
import sys

import pytest

from omni_duplex.platforms import survey

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.usefixtures("torch_npu")]


def run(*words, **variables):
    """A variable given as None is unset."""
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-m", "omni_duplex", *words]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def test_a_missing_card_is_explained():
    status, report = run("doctor", "--platform", "npu")
    assert status == 1
    assert "torch-npu sees no card; check npu-smi" in report


@pytest.mark.parametrize("command", [["doctor"], ["serve", "--port", "0"]], ids=["doctor", "serve"])
def test_torch_npu_breaking_import_torch_is_explained(command):
    status, report = run(*command, LD_LIBRARY_PATH=None)
    assert status == 1
    assert "torch-npu breaks `import torch`: CANN does not load" in report
    assert "set TORCH_DEVICE_BACKEND_AUTOLOAD=0" in report
    assert "--force-reinstall" not in report


def test_the_advised_variable_gives_the_cpu_back_and_missing_cann_is_still_named():
    status, report = run("doctor", LD_LIBRARY_PATH=None, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert status == 0
    assert "Serving would use cpu" in report
    assert "install CANN 9.1 or later" in report


@pytest.mark.parametrize(
    ("version", "file", "advice"),
    [
        ("2.12.1+cpu", "torch/lib/libtorch_cpu.so", "needs torch 2.13.0, not 2.12.1+cpu"),
        ("2.13.0", "torch/lib/libtorch_cuda.so", "beside a CUDA build of torch"),
    ],
)
def test_a_mismatched_torch_is_explained(tmp_path, monkeypatch, version, file, advice):
    for name, text in {file: "", "torch-0.dist-info/METADATA": f"Version: {version}"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert advice in survey()["npu"]
    assert "install the CPU build of torch==2.13.0" in survey()["npu"]
