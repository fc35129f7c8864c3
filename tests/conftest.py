"""Levels, hardware marks and lanes; docs/testing.md describes them."""

import ast
import os
import re
from functools import cache

import pytest

from tests.support.marks import CARDS, COUNTS, DESCRIPTIONS, LEVELS, PLATFORM_OF, fault_in

# torch-npu's words when an operator has no kernel. It prints them; no Python warning is raised.
CPU_FALLBACK = "will fall back to run on the CPU"


def pytest_addoption(parser):
    parser.addoption(
        "--run-level",
        choices=LEVELS,
        default=LEVELS[0],
        help="How deep tests go. Without -m, tests of deeper levels are left out.",
    )
    parser.addoption(
        "--hardware-lane",
        choices=list(PLATFORM_OF),
        help="The card that this machine must have: without it, tests fail rather than skip.",
    )
    parser.addoption("--test-config-file", help="A JSON file of benchmark cases.")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # or the servers that tests start would export
    for name, description in DESCRIPTIONS.items():
        config.addinivalue_line("markers", f"{name}: {description}")


@pytest.fixture(scope="session")
def run_level(pytestconfig):
    return pytestconfig.getoption("run_level")


@pytest.fixture
def platform_name(request):
    """The platform, of those that the test is marked for, that this machine has."""
    names = _mark_names(request.node)
    return "cpu" if "cpu" in names else next(p for p, why in _obstacles(names).items() if not why)


def pytest_ignore_collect(collection_path, config):
    """A hardware lane imports neither the CPU's tests nor deeper ones, nor needs their packages."""
    is_folder = collection_path.is_dir()
    if not (
        config.getoption("hardware_lane") and (is_folder or collection_path.match("test_*.py"))
    ):
        return None
    unwanted = {"cpu", *LEVELS[LEVELS.index(config.getoption("run_level")) + 1 :]}
    modules = collection_path.rglob("test_*.py") if is_folder else [collection_path]
    return all(_module_marks(module) & unwanted for module in modules) or None


@pytest.hookimpl(tryfirst=True)  # before -m hides any test
def pytest_collection_modifyitems(config, items):
    faults = [f"{item.nodeid} {fault}" for item in items if (fault := fault_in(_mark_names(item)))]
    if faults:
        raise pytest.UsageError("\n".join(faults))
    named_one_by_one = any("::" in argument for argument in config.args)
    if not config.getoption("markexpr") and not named_one_by_one:
        levels = LEVELS[: LEVELS.index(config.getoption("run_level")) + 1]
        config.hook.pytest_deselected(items=[i for i in items if _mark_names(i).isdisjoint(levels)])
        items[:] = [item for item in items if not _mark_names(item).isdisjoint(levels)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    names, lane = _mark_names(item), item.config.getoption("hardware_lane")
    if "cpu" in names:
        return
    obstacles = _obstacles(names)
    if lane:
        obstacle = (
            obstacles[PLATFORM_OF[lane]] if lane in names else "the test is not marked for it"
        )
        if obstacle := obstacle or _why_not_the_card(lane):
            pytest.fail(f"The {lane} lane cannot run this: {obstacle}", pytrace=False)
    elif all(obstacles.values()):
        pytest.skip("; ".join(f"needs {name}: {why}" for name, why in obstacles.items()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_judged = item.config.getoption("hardware_lane") and call.when == "call" and report.passed
    if is_judged and CPU_FALLBACK in report.capstderr:
        report.outcome, report.longrepr = "failed", f"An operator {CPU_FALLBACK}; see stderr."
    return report


def _mark_names(item):
    return {mark.name for mark in item.iter_markers()}


def _module_marks(path):
    """The names in a module's `pytestmark`, read without importing it."""
    lines = map(ast.unparse, ast.parse(path.read_bytes()).body)
    marks = "".join(line for line in lines if line.startswith("pytestmark ="))
    return set(re.findall(r"\bmark\.(\w+)", marks))


def _obstacles(names):
    """For each platform among these marks, why it cannot run the test, or None."""
    (count,) = (COUNTS[name] for name in names & COUNTS.keys())
    return {platform: _obstacle(platform, count) for platform in CARDS if platform in names}


@cache
def _obstacle(platform, count):
    import torch

    from omni_duplex.platforms import survey

    if reason := survey().get(platform, "omni-duplex is not installed"):
        return reason
    present = getattr(torch, platform).device_count()
    return f"{count} cards are wanted and {present} present" if present < count else None


@cache
def _why_not_the_card(card):
    from omni_duplex.platforms import select_platform

    present = " ".join(select_platform(PLATFORM_OF[card]).describe().values())
    return None if card in present else f"this machine has {present}"
