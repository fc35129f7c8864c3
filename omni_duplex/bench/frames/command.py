"""The command: its options, each run's figures and verdict, and the table."""

import asyncio
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from omni_duplex.bench.frames.calls import FRAME_S, Call, Load, run_calls
from omni_duplex.bench.pacing import lag_figures, without_garbage_collection
from omni_duplex.bench.report import RunsTable, print_verdict, print_warnings
from omni_duplex.bench.results import (
    MS,
    BenchError,
    Result,
    distribution,
    new_result,
    percent,
    recorded,
    write_result,
)
from omni_duplex.bench.target import Target
from omni_duplex.bench.terminal import console, positive, positive_number


@dataclass(frozen=True)
class Goal:
    max_late_percent: float = 1
    max_latency_ms: float | None = None  # at p95


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--sessions", type=positive, nargs="+", default=[8], metavar="N", help="one run for each")
    add = parser.add_argument_group("load").add_argument
    add("--duration", dest="duration_s", type=positive_number, metavar="SECONDS")
    add("--call-duration", dest="call_duration_s", type=positive_number, metavar="SECONDS")
    add("--history-frames", type=int, metavar="N", help="that a call begins with; real weights: 0")
    add("--seed", type=int)
    add("--audio", type=Path, metavar="FILE", help="the speech to send, in a loop")
    add = parser.add_argument_group("goal").add_argument
    add("--max-late-percent", type=float, metavar="PERCENT")
    add("--max-latency-ms", type=float, metavar="P95", help="from a frame to its audio")
    parser.set_defaults(**asdict(Load()), **asdict(Goal()))


def run(arguments: Namespace) -> int:
    result = asyncio.run(_measure(arguments))
    console.print(_table(result))
    for each in result["runs"]:
        print_warnings(f"{each['sessions']} sessions", each)
    console.print(f"Wrote {arguments.output}")
    return 0 if all(each["holds"] for each in result["runs"]) else 1


def score(calls: Sequence[Call], goal: Goal) -> Result:
    admitted = [call for call in calls if call.refusal is None]
    latencies_s = [each for call in admitted for each in call.latencies_s]
    frames = sum(call.frames for call in admitted)
    late = frames - sum(each <= FRAME_S for each in latencies_s)
    run: Result = {
        "sessions": sum(not call.first_frame for call in calls),
        "calls_replaced": sum(bool(call.first_frame) for call in admitted),
        "refusals": Counter(call.refusal for call in calls if call.refusal),
        "errors": Counter(error for call in calls for error in call.errors),
        "frames": frames,
        "missing_frames": frames - len(latencies_s),
        "late_frames": late,
        "late_percent": percent(late, frames),
        "latency_ms": distribution(latencies_s, MS),
        **lag_figures([lag for call in admitted for lag in call.send_lags_s]),
    }
    missed = [f"{count} refused: {why}" for why, count in run["refusals"].items()]
    missed += [f"{count} errors: {why}" for why, count in run["errors"].most_common(3)]
    if late and run["late_percent"] >= goal.max_late_percent:
        missed.append(f"{run['late_percent']:.2f}% of frames were late")
    limit_ms, latency_ms = goal.max_latency_ms, run["latency_ms"]
    if latency_ms and limit_ms is not None and latency_ms["p95"] > limit_ms:
        missed.append(f"a frame's audio took {latency_ms['p95']:.1f} ms at p95")
    return run | {"shortfalls": missed, "holds": not missed}


async def _measure(arguments: Namespace) -> Result:
    load = Load(**{each.name: getattr(arguments, each.name) for each in fields(Load)})
    goal = Goal(arguments.max_late_percent, arguments.max_latency_ms)
    target = Target(arguments.url, arguments.api_key)
    model = await target.model()
    can = model.get("capabilities", {})
    if not can.get("speaks_continuously"):
        raise BenchError(f"{model['id']} does not answer every frame. Serve Moshi or PersonaPlex.")
    if load.history_frames and not can.get("follows_scripts"):
        raise BenchError(
            "Only a server with --load-format dummy makes up a history. Add --history-frames 0."
        )
    runs: list[Result] = []
    result = new_result("frames", model, load=recorded(asdict(load)), goal=asdict(goal), runs=runs)
    for count in arguments.sessions:
        with without_garbage_collection(), console.status(f"{count} sessions"):
            calls = await run_calls(target, load, count)
        runs.append(score(calls, goal) | {"peak_memory_bytes": await target.peak_memory_bytes()})
        write_result(result, arguments.output)
        print_verdict(f"{count} sessions", runs[-1])
    return result


def _table(result: Result) -> RunsTable:
    title = f"{result['model']['id']}: {result['load']['duration_s']:g} s"
    table = RunsTable(title, "Sessions", result["runs"], lambda run: str(run["sessions"]))
    table.add_row("Refused", *(str(sum(each["refusals"].values())) for each in result["runs"]))
    table.row("Late frames", "{late_frames} ({late_percent:.2f}%)")
    table.spread("Frame's audio", "latency_ms", "p50", "p95", "p99")
    table.row("Calls replaced", "{calls_replaced}")
    table.add_lag_and_memory()
    return table
