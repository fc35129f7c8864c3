"""The command: its options, the order of its runs, and the table."""

import asyncio
import time
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from dataclasses import asdict, fields
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any

import httpx

from omni_duplex.bench.clips import data_url
from omni_duplex.bench.pacing import without_garbage_collection
from omni_duplex.bench.report import RunsTable, print_verdict, print_warnings
from omni_duplex.bench.results import BenchError, Result, new_result, recorded, write_result
from omni_duplex.bench.speech import traffic
from omni_duplex.bench.speech.score import Goal, score
from omni_duplex.bench.speech_routes import over_http, over_socket
from omni_duplex.bench.target import Target
from omni_duplex.bench.terminal import console, json_object, positive, positive_number

_TEXTS = Path(__file__).parent.parent / "data" / "texts.txt"
_LOAD_OPTIONS = (
    *("route", "duration_s", "num_warmups", "seed"),
    *("texts", "voice", "ref_audio", "extra_body"),
)


def add_arguments(parser: ArgumentParser) -> None:
    load = parser.add_argument_group("load")
    add = load.add_mutually_exclusive_group().add_argument
    closed, poisson = "closed loop: one run for each", "Poisson, per second: one run for each"
    add("--concurrency", type=positive, nargs="+", default=[1], metavar="N", help=closed)
    add("--request-rate", type=positive_number, nargs="+", metavar="RATE", help=poisson)
    add = load.add_argument
    add("--route", choices=["http", "socket"], default="http", help="default: %(default)s")
    add("--duration", dest="duration_s", type=positive_number, default=30, metavar="SECONDS")
    add("--num-warmups", type=int, default=2, metavar="N", help="unmeasured requests first")
    add("--seed", type=int, default=0, help="of the arrivals and the order of the texts")
    add("--texts", type=Path, default=_TEXTS, metavar="FILE", help="one on each line")
    add("--voice", metavar="NAME", help="one of the server's")
    add("--ref-audio", type=Path, metavar="FILE", help="a voice to clone")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="sent with each text")

    add = parser.add_argument_group("goal").add_argument
    add("--jitter-buffer-ms", type=float, default=Goal.jitter_buffer_ms, metavar="MS")
    add("--mark-ms", type=positive_number, metavar="MS", help="also time this much audio")
    add("--max-underrun-percent", type=float, default=Goal.max_underrun_percent, metavar="PERCENT")
    add("--max-first-audio-ms", type=float, metavar="P95")
    add("--max-time-to-mark-ms", type=float, metavar="P95")
    add("--min-audio-s-per-s", type=float, metavar="SECONDS", help="of speech a second")


def run(arguments: Namespace) -> int:
    result = asyncio.run(_measure(arguments))
    console.print(_table(result))
    for each in result["runs"]:
        print_warnings(_name(each), each)
    console.print(f"Wrote {arguments.output}")
    return 0 if all(each["holds"] for each in result["runs"]) else 1


async def _measure(arguments: Namespace) -> Result:
    goal = Goal(**{field.name: getattr(arguments, field.name) for field in fields(Goal)})
    if goal.max_time_to_mark_ms is not None and not goal.mark_ms:
        raise BenchError("--max-time-to-mark-ms needs --mark-ms.")
    texts, duration_s = _read_texts(arguments.texts), arguments.duration_s
    Random(arguments.seed).shuffle(texts)
    target = Target(arguments.url, arguments.api_key)
    model = await target.model()
    body = _request_fields(arguments, model["id"])
    load = recorded({name: getattr(arguments, name) for name in _LOAD_OPTIONS})
    runs: list[Result] = []
    result = new_result("speech", model, load=load, goal=asdict(goal), runs=runs)

    async with AsyncExitStack() as stack:
        idle: list[httpx.AsyncClient] = []

        async def post(text: str) -> AsyncIterator[bytes]:
            """With a client to itself: one client's work grows with the square of its requests."""
            http = idle.pop() if idle else await stack.enter_async_context(target.http())
            async for pcm in over_http(http, text, body):
                yield pcm
            idle.append(http)

        def speaking(upcoming: Iterator[str]) -> traffic.Speak:
            if arguments.route == "http":
                return lambda: post(next(upcoming))
            return lambda: over_socket(target, next(upcoming), body)

        for _ in range(arguments.num_warmups):
            if error := (await traffic.request(speaking(iter(texts)), time.monotonic())).error:
                raise BenchError(f"A warm-up request failed: {error}")
        for level in arguments.request_rate or arguments.concurrency:
            speak, each = speaking(cycle(texts)), {"concurrency": None, "request_rate": None}
            with without_garbage_collection():
                if arguments.request_rate:
                    each["request_rate"] = level
                    traces = await traffic.poisson(speak, level, duration_s, arguments.seed)
                else:
                    each["concurrency"] = level
                    traces = await traffic.closed_loop(speak, level, duration_s)
            runs.append(each | score(traces, duration_s, goal))
            runs[-1]["peak_memory_bytes"] = await target.peak_memory_bytes()
            write_result(result, arguments.output)
            print_verdict(_name(runs[-1]), runs[-1])
    return result


def _read_texts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as failure:
        raise BenchError(f"{path} is not UTF-8 text: {failure}") from failure
    if not (texts := [line.strip() for line in lines if line.strip()]):
        raise BenchError(f"{path} holds no text.")
    return texts


def _request_fields(arguments: Namespace, model_id: str) -> dict[str, Any]:
    body = {"model": model_id}
    if arguments.voice:
        body["voice"] = arguments.voice
    if arguments.ref_audio:
        body["ref_audio"] = data_url(arguments.ref_audio.read_bytes())
    return {**body, **arguments.extra_body}


def _name(run: Result) -> str:
    if run["request_rate"]:
        return f"{run['request_rate']:g} a second"
    return f"{run['concurrency']} at once"


def _table(result: Result) -> RunsTable:
    goal, title = result["goal"], f"{result['model']['id']}: {result['load']['route']}"
    table = RunsTable(title, "Requests", result["runs"], _name)
    table.row("Completed", "{completed}/{requests}")
    table.row("Seconds of speech a second", "{audio_s_per_s:.1f}")
    table.spread("First audio", "first_audio_ms", "p50", "p95", "p99")
    if goal["mark_ms"]:
        table.spread(f"{goal['mark_ms']:g} ms of audio", "time_to_mark_ms", "p50", "p95", "p99")
    table.spread("Last audio", "last_audio_ms", "p50", "p95", "p99")
    name = f"With an underrun, {goal['jitter_buffer_ms']:g} ms buffer"
    table.row(name, "{requests_with_underruns} ({underrun_percent:.2f}%)")
    table.spread("Buffer for no underruns", "buffer_needed_ms", "p99", "max")
    table.add_lag_and_memory()
    return table
