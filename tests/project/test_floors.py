"""ci/floors.py, which gives `make test-floors` its pins."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]


def floors(path):
    command = [sys.executable, ROOT / "ci/floors.py", path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_dependency_is_pinned_to_its_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    tested = [each for name in ("cascade", "bench", "webrtc", "otel") for each in extras[name]]
    declared = map(Requirement, project["dependencies"] + tested)
    assert floors(ROOT / "pyproject.toml").stdout.split() == [
        f"{each.name}=={bound.version}"
        for each in declared
        for bound in each.specifier
        if bound.operator == ">="
    ]


def test_a_dependency_without_a_floor_is_an_error(tmp_path):
    path = tmp_path / "pyproject.toml"
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    unbounded = "six<2; python_version >= '3.11'"
    path.write_text(text.replace("dependencies = [", f'dependencies = ["{unbounded}",'), "utf-8")
    result = floors(path)
    assert result.returncode == 1 and f"{unbounded} declares no lowest version" in result.stderr
