"""Reads Seed-TTS data: ROOT/LOCALE/meta.lst, whose lines are `id|transcript|wav|target text`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omni_duplex.bench.results import BenchError


@dataclass(frozen=True)
class Row:
    id: str
    reference_text: str
    reference_wav: Path
    text: str


def read_rows(meta: Path) -> tuple[list[Row], list[str]]:
    """The usable rows, and why each other line was skipped. Comments and blanks need no reason."""
    try:
        lines = meta.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as failure:
        raise BenchError(f"{meta} is not UTF-8 text. Save it as UTF-8. ({failure})") from failure
    if "\0" in lines[0]:
        raise BenchError(f"{meta} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    rows: dict[str, Row] = {}
    skipped = []
    for number, line in enumerate(lines, 1):
        fields = [field.strip() for field in line.split("|")]
        if not any(fields) or fields[0].startswith("#"):
            continue
        if len(fields) < 4 or not any(character.isalnum() for character in fields[3]):
            skipped.append(f"line {number} is not id|transcript|wav|target text")
            continue
        # The published lists may end with the path of a human recording of the target.
        if any(field and not field.lower().endswith(".wav") for field in fields[4:]):
            raise BenchError(
                f"{meta}, line {number}: it has {len(fields)} fields, not 4. "
                "A text cannot hold '|'."
            )
        row = Row(fields[0], fields[1], meta.parent / fields[2].replace("\\", "/"), fields[3])
        if not row.reference_wav.is_file():
            skipped.append(f"line {number} names {fields[2]!r}, which is not a file")
        elif row.id in rows:
            raise BenchError(f"{meta}, line {number}: the id {row.id!r} was used before.")
        else:
            rows[row.id] = row
    if not rows:
        raise BenchError(f"{meta} has no usable line" + (f": {skipped[0]}." if skipped else "."))
    return list(rows.values()), skipped


def make_groups(
    rows: Sequence[Row], size: int, count: int | None, shuffle_seed: int | None
) -> list[list[Row]]:
    """Runs of `size` targets that share their first one's reference. None takes every row."""
    rows = list(rows)
    if shuffle_seed is not None:
        random.Random(shuffle_seed).shuffle(rows)
    if count is not None and count * size > len(rows):
        raise BenchError(
            f"{count} groups of {size} need {count * size} targets, but the data has {len(rows)}. "
            "Targets are never repeated: lower --num-prompts."
        )
    groups = [rows[start : start + size] for start in range(0, len(rows), size)][:count]
    return [[replace(group[0], id=row.id, text=row.text) for row in group] for group in groups]
