"""How the load benchmarks show their runs in a terminal."""

from collections.abc import Callable, Sequence
from string import Formatter

from rich.table import Table

from omni_duplex.bench.results import Result
from omni_duplex.bench.terminal import console


class RunsTable(Table):
    """A column for each run, so that it fits a terminal and a CI log."""

    def __init__(
        self, title: str, corner: str, runs: Sequence[Result], heading: Callable[[Result], str]
    ) -> None:
        super().__init__(title=title)
        self._runs = runs
        self.add_column(corner, no_wrap=True)
        for run in runs:
            self.add_column(heading(run), justify="right", overflow="fold")
        self.add_row("Holds", *("yes" if run["holds"] else "no" for run in runs))
        self.add_row("Errors", *(str(sum(run["errors"].values())) for run in runs))

    def row(self, name: str, template: str) -> None:
        """A dash for a run in which one of the template's figures was not measured."""
        keys = [key for _, key, _, _ in Formatter().parse(template) if key]
        cells = (
            "-" if any(run[key] is None for key in keys) else template.format(**run)
            for run in self._runs
        )
        self.add_row(name, *cells)

    def spread(self, name: str, key: str, *figures: str) -> None:
        spreads = (run[key] for run in self._runs)
        cells = ("/".join(f"{each[f]:.0f}" for f in figures) if each else "-" for each in spreads)
        self.add_row(f"{name} {'/'.join(figures)}{', ms' * key.endswith('_ms')}", *cells)

    def add_lag_and_memory(self) -> None:
        self.spread("Client's send lag", "send_lag_ms", "p99", "max")
        peaks = (run["peak_memory_bytes"] for run in self._runs)
        self.add_row("Peak device memory, GB", *(f"{b / 1e9:.1f}" if b else "-" for b in peaks))


def print_verdict(name: str, run: Result) -> None:
    console.print(f"{name}: {'; '.join(run['shortfalls']) or 'held'}")


def print_warnings(name: str, run: Result) -> None:
    for shortfall in run["shortfalls"]:
        console.print(f"{name}: {shortfall}")
    if not run["client_kept_up"]:
        console.print(
            f"{name}: the client sent late, which counts in these latencies. "
            "Give it a core of its own."
        )
