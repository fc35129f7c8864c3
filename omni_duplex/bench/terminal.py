"""What the benchmark commands share on the command line."""

import json
import math
from argparse import ArgumentTypeError
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

# Without markup, brackets in a server's message or a target's text stay as they are.
console = Console(markup=False, highlight=False, emoji=False)


def progress_bars() -> Progress:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Drawing takes the interpreter lock from the sessions, so it is rare.
    return Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as failure:
        raise ArgumentTypeError(f"{text!r} is not a JSON object") from failure
