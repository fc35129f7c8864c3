"""The command: its options, the choice of session counts, and the table."""

import asyncio
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from omni_duplex.bench.duplex.calls import duration_for_turns_s
from omni_duplex.bench.duplex.load import BASIC, LOADS, STEADY, Load
from omni_duplex.bench.duplex.plot import draw, require_matplotlib
from omni_duplex.bench.duplex.score import GOALS, Goal, score
from omni_duplex.bench.duplex.sessions import run_sessions
from omni_duplex.bench.pacing import without_garbage_collection
from omni_duplex.bench.report import RunsTable, print_verdict, print_warnings
from omni_duplex.bench.results import BenchError, Result, new_result, recorded, write_result
from omni_duplex.bench.target import Target
from omni_duplex.bench.terminal import console, positive, progress_bars

_MAX_SESSIONS = 4096
_STEADY_ONLY = {
    "seed": "--seed",
    "call_duration_s": "--call-duration",
    "early_stop_share": "--early-stop-share",
    "missed_guess_share": "--missed-guess-share",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--sessions", type=positive, nargs="+", default=[8], metavar="N", help="one run for each")
    add("--search", action="store_true", help="go on from --sessions to the largest N that holds")
    add("--search-step", type=positive, default=4, metavar="N", help="how close the search gets")
    add("--label", help="names this load in the result and the plot")
    add("--plot", type=Path, metavar="FILE", help="draw the runs, as .png or .svg")

    load = parser.add_argument_group("load (the defaults are the standard load)")
    add = load.add_mutually_exclusive_group().add_argument
    add("--duration", dest="duration_s", type=positive, metavar="SECONDS")
    add("--turns", type=positive, metavar="N", help="run until the first session has had so many")
    add = load.add_argument
    basic = f"{BASIC}: empty contexts, one voice, equal turns and no call that ends"
    add("--load", dest="name", choices=LOADS, default=STEADY, help=basic)
    add("--chunk-ms", type=positive, metavar="MS", help="audio per append")
    add("--speaking-share", type=float, metavar="0..1")
    add("--turn-units", type=positive, metavar="N", help="seconds in every turn")
    add("--tokens-per-unit", type=positive, metavar="N", help="in every speaking unit")
    add("--no-script", dest="scripted", action="store_false", help="real weights take own turns")
    add("--distinct-voices", action="store_true", help="a different voice for each session")
    add("--camera", action="store_true", help="one 640x480 frame a second from each session")
    add("--audio", type=Path, metavar="FILE", help="the speech to send, in a loop")
    add("--voice", type=Path, metavar="FILE", help="the reference voice of every session")

    add = parser.add_argument_group(f"only for --load {STEADY}").add_argument
    add("--seed", type=int)
    add("--call-duration", dest="call_duration_s", type=positive, metavar="SECONDS")
    add("--early-stop-share", type=float, metavar="0..1", help="of the turns' first units")
    add("--missed-guess-share", type=float, metavar="0..1", help="of the speaking units")

    add = parser.add_argument_group("goal").add_argument
    add("--max-late-percent", type=float, metavar="PERCENT")
    add("--max-gap-percent", type=float, metavar="PERCENT", help="of turns")
    add("--max-first-audio-ms", type=float, metavar="P95")
    add("--max-first-audio-p50-ms", type=float, metavar="P50", help="of turns")
    add("--max-first-audio-p99-ms", type=float, metavar="P99", help="of turns")
    add("--jitter-buffer-ms", type=float, metavar="MS")


def load_and_goal(arguments: Namespace) -> tuple[Load, Goal]:
    """Those that --load names, changed by the options that were given."""

    def given(kind: type[Load | Goal]) -> dict[str, Any]:
        values = {field.name: getattr(arguments, field.name) for field in fields(kind)}
        return {name: value for name, value in values.items() if value is not None}

    if arguments.name == BASIC and (names := given(Load).keys() & _STEADY_ONLY):
        raise BenchError(f"{_STEADY_ONLY[min(names)]} does not apply to --load {BASIC}.")
    load = replace(LOADS[arguments.name], **given(Load))
    if arguments.turns:
        load = replace(load, duration_s=duration_for_turns_s(load, arguments.turns))
    return load, replace(GOALS[arguments.name], **given(Goal))


def run(arguments: Namespace) -> int:
    result = asyncio.run(_measure(arguments))
    console.print(_table(result))
    for each in result["runs"]:
        print_warnings(f"{each['sessions']} sessions", each)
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
    load, goal = load_and_goal(arguments)
    if arguments.plot:
        require_matplotlib()
    target = Target(arguments.url, arguments.api_key)
    model = await target.model()
    _check_model(model, load)
    described = recorded(asdict(load))
    label = arguments.label or _label(load)
    runs: list[Result] = []
    result = new_result("duplex", model, label=label, load=described, goal=asdict(goal), runs=runs)

    def counts() -> Iterator[int]:
        yield from arguments.sessions
        if arguments.search:
            yield from search(runs, arguments.search_step)

    for count in counts():
        with without_garbage_collection(), progress_bars() as progress:
            traces = await run_sessions(target, load, count, progress)
        runs.append(score(traces, load, goal))
        runs[-1]["peak_memory_bytes"] = await target.peak_memory_bytes()
        result["max_sessions_held"] = max((r["sessions"] for r in runs if r["holds"]), default=0)
        write_result(result, arguments.output)
        print_verdict(f"{count} sessions", runs[-1])
    return result


def _check_model(model: Result, load: Load) -> None:
    can = model.get("capabilities", {})
    if can.get("speaks_continuously"):
        raise BenchError(f"{model['id']} answers every frame. Measure it with `bench frames`.")
    if can.get("decides_to_listen") is False:
        raise BenchError(f"{model['id']} does not run in one-second units. Serve MiniCPM-o.")
    if load.scripted and can.get("follows_scripts") is False:
        raise BenchError(
            "Only a server with --load-format dummy follows a script. Add --no-script."
        )


def _label(load: Load) -> str:
    parts = [STEADY] if load.name == STEADY else []
    parts += [f"{load.speaking_share:.0%} speaking" if load.scripted else "unscripted"]
    parts += ["distinct voices"] * load.distinct_voices + ["camera"] * load.camera
    return ", ".join([*parts, f"{load.duration_s} s"])


def _table(result: Result) -> RunsTable:
    runs = sorted(result["runs"], key=lambda run: run["sessions"])
    title = f"{result['model']['id']}: {result['label']}"
    table = RunsTable(title, "Sessions", runs, lambda run: str(run["sessions"]))
    table.add_row("Refused", *(str(sum(each["refusals"].values())) for each in runs))
    table.row("Late units", "{late_units} ({late_percent:.2f}%)")
    table.row("Units with audio", "{units_with_audio}/{units}")
    table.spread("Turn's first audio", "turn_first_audio_ms", "p50", "p95", "p99")
    table.spread("Unit's first audio", "first_audio_ms", "p50", "p95", "p99")
    table.spread("Unit complete", "unit_ms", "p50", "p95", "p99")
    name = f"Turns with a gap, {result['goal']['jitter_buffer_ms']:.0f} ms buffer"
    table.row(name, "{turns_with_gaps}/{turns} ({gap_percent:.2f}%)")
    table.spread("Buffer for no gaps", "buffer_needed_ms", "p99", "max")
    table.row("Calls replaced", "{calls_replaced}")
    table.spread("Their opening", "open_ms", "p50", "max")
    table.spread("Tokens of context", "context_tokens", "p50", "max")
    table.add_lag_and_memory()
    return table
