"""`omni-duplex bench ...`"""

import os
import sys
from argparse import ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Callable
from functools import partial
from pathlib import Path

from omni_duplex.bench.duplex import command as duplex
from omni_duplex.bench.duplex.plot import draw
from omni_duplex.bench.frames import command as frames
from omni_duplex.bench.results import BenchError, read_result
from omni_duplex.bench.seed_tts import command as seed_tts
from omni_duplex.bench.speech import command as speech


def add_commands(subparsers: "_SubParsersAction[ArgumentParser]") -> None:
    """Add `bench`. Its commands exit with 0 for a goal met, 1 for one missed, 2 for no result."""
    bench = subparsers.add_parser("bench", help="measure a running server")
    commands = bench.add_subparsers(required=True, metavar="BENCHMARK")

    def command(name: str, summary: str, run: Callable[[Namespace], int]) -> ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=partial(_reporting_errors, run))
        return parser

    parser = command("duplex", "real-time sessions: late units, gaps and first audio", duplex.run)
    _add_server_arguments(parser, "duplex.json")
    duplex.add_arguments(parser)

    parser = command("frames", "calls to Moshi or PersonaPlex: late frames and latency", frames.run)
    _add_server_arguments(parser, "frames.json")
    frames.add_arguments(parser)

    parser = command("speech", "text to speech under load: first audio and throughput", speech.run)
    _add_server_arguments(parser, "speech.json")
    speech.add_arguments(parser)

    parser = command("seed-tts", "text to speech: latency and word error rate", seed_tts.run)
    _add_server_arguments(parser, "seed-tts.json")
    seed_tts.add_arguments(parser)

    parser = command("compare", "two results of `bench seed-tts`, by target", seed_tts.compare)
    parser.add_argument("before", type=Path, metavar="BEFORE.json")
    parser.add_argument("after", type=Path, metavar="AFTER.json")

    parser = command("plot", "draw results of `bench duplex` in one figure", _plot)
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULT.json")
    parser.add_argument("-o", "--output", type=Path, default="duplex.png", metavar="FILE")
    parser.add_argument("--title", help="default: the model's name")


def _add_server_arguments(parser: ArgumentParser, output: str) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", default=os.environ.get("OMNI_DUPLEX_API_KEY"), help="or $OMNI_DUPLEX_API_KEY")
    add("-o", "--output", type=Path, default=output, metavar="FILE", help="default: %(default)s")


def _plot(arguments: Namespace) -> int:
    results = [read_result(path, "duplex") for path in arguments.results]
    draw(results, arguments.output, arguments.title)
    return 0


def _reporting_errors(run: Callable[[Namespace], int], arguments: Namespace) -> int:
    try:
        return run(arguments)
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
