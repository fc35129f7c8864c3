"""The command: its options, the choice of session counts, and the table."""

import asyncio
import gc
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path

from rich.table import Table

from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.duplex.plot import draw, require_matplotlib
from omni_duplex.bench.duplex.score import Goal, score
from omni_duplex.bench.duplex.sessions import run_sessions
from omni_duplex.bench.results import BenchError, Result, new_result, write_result
from omni_duplex.bench.target import Target
from omni_duplex.bench.terminal import console, positive, progress_bars

_MAX_SESSIONS = 4096


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--sessions", type=positive, nargs="+", default=[8], metavar="N", help="one run for each")
    add("--search", action="store_true", help="go on from --sessions to the largest N that holds")
    add("--search-step", type=positive, default=4, metavar="N", help="how close the search gets")
    add("--label", help="names this load in the result and the plot")
    add("--plot", type=Path, metavar="FILE", help="draw the runs, as .png or .svg")

    add = parser.add_argument_group("load (the defaults are the standard load)").add_argument
    add("--duration", dest="duration_s", type=positive, default=Load.duration_s, metavar="SECONDS")
    add("--chunk-ms", type=positive, default=Load.chunk_ms, metavar="MS", help="audio per append")
    add("--speaking-share", type=float, default=Load.speaking_share, metavar="0..1")
    add("--turn-units", type=positive, default=Load.turn_units, metavar="N", help="seconds a turn")
    add("--tokens-per-unit", type=positive, default=Load.tokens_per_unit, metavar="N")
    add("--no-script", dest="scripted", action="store_false", help="real weights take own turns")
    add("--distinct-voices", action="store_true", help="a different voice for each session")
    add("--camera", action="store_true", help="one 640x480 frame a second from each session")
    add("--audio", type=Path, metavar="FILE", help="the speech to send, in a loop")
    add("--voice", type=Path, metavar="FILE", help="the reference voice (default: a 6 s clip)")

    add = parser.add_argument_group("goal").add_argument
    add("--max-late-percent", type=float, default=Goal.max_late_percent, metavar="PERCENT")
    add("--max-first-audio-ms", type=float, default=Goal.max_first_audio_ms, metavar="P95")
    add("--jitter-buffer-ms", type=float, default=Goal.jitter_buffer_ms, metavar="MS")


def run(arguments: Namespace) -> int:
    result = asyncio.run(_measure(arguments))
    console.print(_table(result))
    for each in result["runs"]:
        for shortfall in each["shortfalls"]:
            console.print(f"{each['sessions']} sessions: {shortfall}")
        if not each["client_kept_up"]:
            console.print(
                f"{each['sessions']} sessions: the client sent late, which counts in these "
                "latencies. Give it a core of its own."
            )
    console.print(f"Most sessions that held: {result['max_sessions_held'] or 'none'}")
    console.print(f"Wrote {arguments.output}")
    if arguments.plot:
        draw([result], arguments.plot)
    holds = [each["holds"] for each in result["runs"]]
    return 0 if (any(holds) if arguments.search else all(holds)) else 1


def search(runs: Sequence[Result], step: int) -> Iterator[int]:
    """Counts to try, given the runs so far: double until one fails, then halve the interval."""
    while True:
        # Nothing above what a full server admitted is worth trying.
        failed = [min(run["sessions"], run["admitted"] + 1) for run in runs if not run["holds"]]
        ceiling = min(failed, default=_MAX_SESSIONS + 1)
        held = [run["sessions"] for run in runs if run["holds"] and run["sessions"] < ceiling]
        floor = max(held, default=0)
        tried = {run["sessions"] for run in runs}
        if failed and ceiling not in tried and ceiling - 1 > floor:
            yield ceiling - 1
        elif ceiling - floor <= (step if floor else 1):
            return
        else:
            yield (floor + ceiling) // 2 if failed else min(2 * floor, _MAX_SESSIONS)


async def _measure(arguments: Namespace) -> Result:
    load = Load(**{field.name: getattr(arguments, field.name) for field in fields(Load)})
    goal = Goal(**{field.name: getattr(arguments, field.name) for field in fields(Goal)})
    if arguments.plot:
        require_matplotlib()
    target = Target(arguments.url, arguments.api_key)
    model = await target.model()
    _check_model(model, load)
    described = {k: v.name if isinstance(v, Path) else v for k, v in asdict(load).items()}
    label = arguments.label or _label(load)
    runs: list[Result] = []
    result = new_result("duplex", model, label=label, load=described, goal=asdict(goal), runs=runs)

    def counts() -> Iterator[int]:
        yield from arguments.sessions
        if arguments.search:
            yield from search(runs, arguments.search_step)

    for count in counts():
        gc.collect()
        gc.disable()  # a full collection would pause every session at once
        try:
            with progress_bars() as progress:
                traces = await run_sessions(target, load, count, progress)
        finally:
            gc.enable()
        runs.append(score(traces, load, goal))
        runs[-1]["peak_memory_bytes"] = await target.peak_memory_bytes()
        result["max_sessions_held"] = max((r["sessions"] for r in runs if r["holds"]), default=0)
        write_result(result, arguments.output)
        console.print(f"{count} sessions: {'; '.join(runs[-1]['shortfalls']) or 'held'}")
    return result


def _check_model(model: Result, load: Load) -> None:
    can = model.get("capabilities", {})
    if can.get("decides_to_listen") is False:
        raise BenchError(f"{model['id']} does not run in one-second units. Serve MiniCPM-o.")
    if load.scripted and can.get("follows_scripts") is False:
        raise BenchError(
            "Only a server with --load-format dummy follows a script. Add --no-script."
        )


def _label(load: Load) -> str:
    parts = [f"{load.speaking_share:.0%} speaking" if load.scripted else "unscripted"]
    parts += ["distinct voices"] * load.distinct_voices + ["camera"] * load.camera
    return ", ".join([*parts, f"{load.duration_s} s"])


def _table(result: Result) -> Table:
    """A column for each run, so that it fits a terminal and a CI log."""
    runs = sorted(result["runs"], key=lambda run: run["sessions"])
    table = Table(title=f"{result['model']['id']}: {result['label']}")
    table.add_column("Sessions", no_wrap=True)
    for each in runs:
        table.add_column(str(each["sessions"]), justify="right", overflow="fold")

    def row(name: str, template: str) -> None:
        table.add_row(name, *(template.format(**each) if each["units"] else "-" for each in runs))

    def spread(name: str, key: str, *figures: str) -> None:
        cells = ("/".join(f"{r[key][f]:.0f}" for f in figures) if r[key] else "-" for r in runs)
        table.add_row(f"{name} {'/'.join(figures)}, ms", *cells)

    table.add_row("Holds", *("yes" if each["holds"] else "no" for each in runs))
    table.add_row("Refused", *(str(each["sessions"] - each["admitted"]) for each in runs))
    table.add_row("Errors", *(str(sum(each["errors"].values())) for each in runs))
    row("Late units", "{late_units} ({late_percent:.2f}%)")
    row("Units with audio", "{units_with_audio}/{units}")
    spread("Turn's first audio", "turn_first_audio_ms", "p50", "p95", "p99")
    spread("Unit's first audio", "first_audio_ms", "p50", "p95", "p99")
    spread("Unit complete", "unit_ms", "p50", "p95", "p99")
    row(f"Gaps with a {result['goal']['jitter_buffer_ms']:.0f} ms buffer", "{gaps}")
    spread("Buffer for no gaps", "buffer_needed_ms", "p99", "max")
    spread("Client's send lag", "send_lag_ms", "p99", "max")
    peaks = (each["peak_memory_bytes"] for each in runs)
    table.add_row("Peak device memory, GB", *(f"{b / 1e9:.1f}" if b else "-" for b in peaks))
    return table
