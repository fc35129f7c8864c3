"""Draws duplex results: latency and late units by session count, and latency over time."""

from collections.abc import Sequence
from importlib.util import find_spec
from math import nan
from pathlib import Path

from omni_duplex.bench.results import BenchError, Result


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise BenchError("Plots need matplotlib: pip install 'omni-duplex[bench]'")


def draw(results: Sequence[Result], path: Path, title: str | None = None) -> None:
    """Results that share a label form one curve."""
    require_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 3.9), dpi=110, layout="constrained")
    figure.suptitle(title or results[0]["model"]["id"], parse_math=False)
    latency, late, over_time = figure.subplots(1, 3)
    curves: dict[str, list[Result]] = {}
    for result in results:
        curves.setdefault(result["label"], []).extend(r for r in result["runs"] if r["admitted"])

    for index, (label, runs) in enumerate(item for item in curves.items() if item[1]):
        runs.sort(key=lambda run: run["admitted"])
        counts, color = [run["admitted"] for run in runs], f"C{index}"
        for name, style in ("p95", "o-"), ("p50", ".:"):
            values = [(run["turn_first_audio_ms"] or {}).get(name, nan) for run in runs]
            latency.plot(counts, values, style, color=color)
        late.plot(counts, [run["late_percent"] for run in runs], "o-", color=color, label=label)
        shown = ([run for run in runs if run["holds"]] or runs)[-1]
        values = [(second or {}).get("p95", nan) for second in shown["first_audio_ms_by_second"]]
        name = f"{shown['admitted']} sessions"
        over_time.plot(values, ".-", color=color, linewidth=1, markersize=2, label=name)

    goal = results[0]["goal"]
    for axes, heading, across, limit in (
        (latency, "First audio of a turn, ms (p95, p50 dotted)", "Sessions", "max_first_audio_ms"),
        (late, "Late units, %", "Sessions", "max_late_percent"),
        (over_time, "First audio of a unit, ms (p95)", "Second of the run", "max_first_audio_ms"),
    ):
        axes.axhline(goal[limit], color="gray", linestyle="--", linewidth=1)
        axes.set_title(heading, fontsize=10)
        axes.set_xlabel(across)
        top = max(axes.get_ylim()[1], 1.15 * goal[limit])
        axes.set_ylim(-0.02 * top, top)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if any(curves.values()):
        late.legend(fontsize=8)
        over_time.legend(fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(path)
    except ValueError as unknown_format:
        raise BenchError(f"{path}: {unknown_format}") from unknown_format
