"""The manual's links lead somewhere, and its flags are those of `serve`."""

import re
from argparse import ArgumentParser
from pathlib import Path

import pytest

from omni_duplex.entrypoints.cli import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """Each relative link, with its file and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} - {file for _, file, _ in links(readme)} == set()


def test_the_tables_of_flags_are_those_of_serve_hidden_ones_included():
    commands = ArgumentParser().add_subparsers()
    serve.add_command(commands)
    flags = {flag for each in commands.choices["serve"]._actions for flag in each.option_strings}
    first_cells = re.findall(r"(?m)^\|([^|]+)\|", prose(ROOT / "docs/operations.md"))
    assert set(re.findall(r"`(--[a-z-]+)", " ".join(first_cells))) == flags - {"-h", "--help"}
