"""A pytest plugin that writes each collected test's marks to a JSON file."""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--list-marks", type=Path)


def pytest_collection_finish(session):
    marks = {item.nodeid: [mark.name for mark in item.iter_markers()] for item in session.items}
    session.config.getoption("list_marks").write_text(json.dumps(marks))
