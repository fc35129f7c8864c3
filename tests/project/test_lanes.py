"""The Buildkite files, read as an agent would upload them, against the tests that exist."""

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from string import Template
from typing import NamedTuple

import pytest
import yaml

from omni_duplex.entrypoints.deployment import load_deployment
from tests.support.marks import CARDS, LEVELS, PLATFORM_OF

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]
ENTRY = ROOT / "ci/buildkite/pipeline.yml"
# The schema accepts any text as a condition.
CONDITIONS = {
    "core_model": None,
    "advanced_model": (
        'build.branch == pipeline.default_branch || build.pull_request.labels includes "merge-test"'
    ),
    "full_model": 'build.env("NIGHTLY") == "1"',
}
# Runs the pull request's tests, but nightly.
FLOORS = "make test-floors"
# Only the CPU's tests need these, and the machines with cards may lack them.
NOT_ON_CARD_MACHINES = ("openai", "piper", "jiwer", "check_jsonschema", "playwright")


class Selection(NamedTuple):
    step: dict
    words: list  # after `pytest`

    def option(self, name):
        return next((w.partition("=")[2] for w in self.words if w.startswith(f"{name}=")), None)

    def pick(self, tests):
        """The tests that this command runs, of those given with their marks."""
        expression, ignored = self.words[self.words.index("-m") + 1], self.option("--ignore")
        folder = self.words[0] if self.words[0].startswith("tests/") else "tests/"
        return {
            test
            for test, marks in tests.items()
            if test.startswith(folder)
            and not (ignored and test.startswith(ignored))
            and eval(expression, {}, defaultdict(bool, dict.fromkeys(marks, True)))
        }


def commands_of(step):
    commands = step["command"]
    return [shlex.split(each) for each in ([commands] if isinstance(commands, str) else commands)]


def upload(path, variables):
    """The pipeline at `path`, and then each that it uploads."""
    pipeline = yaml.safe_load(Template(path.read_text()).substitute(variables))
    yield path, pipeline
    for words in (words for step in pipeline["steps"] for words in commands_of(step)):
        if words[-4:-1] == ["buildkite-agent", "pipeline", "upload"]:
            yield from upload(ROOT / words[-1], dict(word.split("=") for word in words[:-4]))


def pytest_calls(words):
    if words[0] == "make":
        env = {name: value for name, value in os.environ.items() if name == "PATH"}
        recipe = subprocess.check_output(["make", "-n", *words[1:]], cwd=ROOT, env=env, text=True)
        lines = recipe.replace("\\\n", " ").splitlines()
        return [call for line in lines for call in pytest_calls(shlex.split(line))]
    starts = [at + 2 for at in range(len(words)) if words[at : at + 2] == ["-m", "pytest"]]
    return [words[start:] for start in starts]


@pytest.fixture(scope="module")
def uploads():
    return list(upload(ENTRY, {}))


@pytest.fixture(scope="module")
def steps(uploads):
    return [{"agents": each["agents"]} | step for _, each in uploads for step in each["steps"]]


@pytest.fixture(scope="module")
def selections(steps):
    return [
        Selection(step, call)
        for step in steps
        for words in commands_of(step)
        for call in pytest_calls(words)
    ]


def collect(folder, *words, without=()):
    """Each selected test's marks."""
    hiding = f"sys.modules.update(dict.fromkeys({without}))"
    command = [sys.executable, "-c", f"import sys, pytest; {hiding}; sys.exit(pytest.main())"]
    command += ["-p", "tests.project.list_marks", f"--list-marks={folder / 'marks.json'}"]
    words = [word for word in words if not word.startswith("--junitxml")]
    subprocess.check_call([*command, "--collect-only", "-qq", *words], cwd=ROOT)
    return json.loads((folder / "marks.json").read_text())


@pytest.fixture(scope="module")
def tests(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("marks"), "--run-level=full_model")


def test_every_file_is_uploaded_and_fits_buildkites_schema(uploads, tmp_path):
    assert {path for path, _ in uploads} == set(ENTRY.parent.glob("*.yml"))
    for index, (_, pipeline) in enumerate(uploads):
        (tmp_path / f"{index}.json").write_text(json.dumps(pipeline))
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.buildkite"]
    subprocess.check_call([*command, *tmp_path.iterdir()])
    (tmp_path / "0.json").write_text(json.dumps({"steps": [{"command": "x", "timeout": 1}]}))
    assert subprocess.call([*command, tmp_path / "0.json"]) == 1


def test_steps_depend_on_earlier_ones_and_have_a_queue_and_a_time_limit(steps):
    keys = set()
    for step in steps:
        assert step.get("depends_on") in {None, *keys}, step["label"]
        assert step.get("key") not in keys, step["label"]
        assert step["agents"]["queue"] and step["timeout_in_minutes"], step["label"]
        keys |= {step.get("key")} - {None}


def test_every_card_and_the_cpu_have_a_step_at_every_depth(selections):
    found = {(each.option("--hardware-lane"), each.option("--run-level")) for each in selections}
    assert found == {(card, level) for card in (None, *PLATFORM_OF) for level in LEVELS}
    for each in selections:
        depth = "full_model" if each.step["command"] == FLOORS else each.option("--run-level")
        assert each.step.get("if") == CONDITIONS[depth], each.step["label"]
        assert each.option("--junitxml").startswith("reports/")
        assert each.step["artifact_paths"] == "reports/**/*"
        if card := each.option("--hardware-lane"):
            assert card.lower() in each.step["agents"]["queue"]
            assert f"in-image {PLATFORM_OF[card]} " in each.step["command"]


def test_the_lowest_versions_run_the_pull_requests_cpu_tests(selections, tests):
    (floors,) = (each for each in selections if each.step["command"] == FLOORS)
    usual = next(each for each in selections if each.step.get("key") == "cpu-pull-request")
    assert floors.pick(tests) == usual.pick(tests)


def test_every_selection_collects_something(selections, tests):
    assert [each.step["label"] for each in selections if not each.pick(tests)] == []


@pytest.mark.parametrize("card", [*PLATFORM_OF, None])
def test_every_test_is_in_a_lane_of_each_card_that_it_names(selections, tests, card):
    lanes = [each for each in selections if each.option("--hardware-lane") == card]
    marked = {test for test, marks in tests.items() if (card or "cpu") in marks}
    assert marked == set().union(*(each.pick(tests) for each in lanes))


def test_a_cards_lane_collects_the_same_without_the_cpu_tests_packages(selections, tests, tmp_path):
    lane = next(each for each in selections if each.option("--hardware-lane") == "H100")
    assert collect(tmp_path, *lane.words, without=NOT_ON_CARD_MACHINES).keys() == lane.pick(tests)


@pytest.mark.parametrize("platform", CARDS)
def test_each_vendor_has_an_image_that_serves_its_deploy_file(platform):
    assert load_deployment(ROOT / f"deploy/{platform}.yaml").platform == platform
    lines = (ROOT / f"docker/Dockerfile.{platform}").read_text().splitlines()
    assert lines[-1] == f'CMD ["--deploy-config", "/etc/omni-duplex/{platform}.yaml"]'
    copies = [line.split()[1:-1] for line in lines if line.startswith("COPY ")]
    sources = [word for words in copies for word in words if not word.startswith("--")]
    allowed = (ROOT / ".dockerignore").read_text().split()
    assert all((ROOT / each).exists() and f"!{each.split('/')[0]}" in allowed for each in sources)
