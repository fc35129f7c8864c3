"""Do admitted sessions stay in real time while other clients flood the server?

    omni-duplex serve --port 8123 &
    python benchmarks/overload.py --url http://127.0.0.1:8123

The same sessions run in quiet, then beside each flood. On MiniCPM-o they are
`bench duplex --load basic`, whose calls never end: a flood would take the slot of one that did. On
the cascade each asks a spoken question again and again. The server needs one slot more than
--sessions, for the floods that come from a session.

Exits 1 if, beside any flood, a session meets an error, 1% of the units are late, a player with
a 300 ms buffer runs dry in one turn of ten more than in quiet, or the median first audio takes
over twice as long.
"""

import argparse
import asyncio
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from floods import SPEECH_FILE, flooding, wait_for_load
from rich.progress import Progress
from talking import Talker, Turn

from omni_duplex.bench.clips import read_clip
from omni_duplex.bench.duplex.load import BASIC, LOADS, Load
from omni_duplex.bench.duplex.score import Goal, score
from omni_duplex.bench.duplex.sessions import run_sessions
from omni_duplex.bench.results import new_result, write_result
from omni_duplex.bench.target import Target
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

# Each flood, and the capability that it needs.
FLOODS = {
    "newcomers": None,
    "speech": None,
    "speech_first": None,
    "streams": None,
    "voices": "clones_voices",
    "uploads": "transcribes",
    "large_frames": None,
    "small_frames": None,
}
QUESTION_S, REPLY_TOKENS = 3, 20
MAX_SLOW_DOWN, MAX_GAPS_PER_TURN = 2, 0.1
GOAL = Goal()


class Figures(NamedTuple):
    first_audio_p50_ms: float
    first_audio_p95_ms: float
    late_percent: float
    gaps: int
    turns: int
    errors: int

    def hold_against(self, quiet: "Figures") -> bool:
        return (
            not self.errors
            and self.turns > 0
            and self.late_percent < GOAL.max_late_percent
            and self.gaps / self.turns < quiet.gaps / quiet.turns + MAX_GAPS_PER_TURN
            and self.first_audio_p50_ms <= MAX_SLOW_DOWN * quiet.first_audio_p50_ms
        )


async def run_units(target: Target, sessions: int, load: Load) -> Figures:
    run = score(await run_sessions(target, load, sessions, Progress(disable=True)), load, GOAL)
    first_ms = run["turn_first_audio_ms"] or dict.fromkeys(("p50", "p95"), float("inf"))
    errors = run["errors"].total() + run["refusals"].total()
    return Figures(
        first_ms["p50"], first_ms["p95"], run["late_percent"], run["gaps"], run["turns"], errors
    )


async def take_turns(target: Target, sessions: int, duration_s: int) -> Figures:
    question = read_clip(SPEECH_FILE, OUTPUT_RATE_HZ)[: QUESTION_S * OUTPUT_RATE_HZ]
    turns: list[Turn] = []

    async def talk(index: int) -> None:
        async with Talker.connect(target, REPLY_TOKENS) as talker:
            await asyncio.sleep(3 + index * QUESTION_S)  # the flood builds up
            until_s = time.monotonic() + duration_s
            while time.monotonic() < until_s:
                turns.append(await talker.take_turn(question))

    await asyncio.gather(*map(talk, range(sessions)))
    first_ms = sorted(1000 * turn.first_audio_s for turn in turns)
    # A stall uses the buffer up for the rest of its turn.
    stalls_ms = (-1000 * sum(min(lead_s, 0) for lead_s in turn.leads_s) for turn in turns)
    gaps = sum(stall_ms > GOAL.jitter_buffer_ms for stall_ms in stalls_ms)
    return Figures(median(first_ms), first_ms[int(0.95 * len(turns))], 0, gaps, len(turns), 0)


async def measure(given: argparse.Namespace) -> bool:
    target = Target(given.url, given.api_key)
    model = await target.model()
    can = model["capabilities"]
    load = replace(LOADS[BASIC], duration_s=given.duration, scripted=can["follows_scripts"])
    rows: dict[str, Figures] = {}
    result = new_result("overload", model, sessions=given.sessions, duration_s=given.duration)
    print(f"{'flood':13} first audio p50/p95 ms  slow-down  late %  gaps/turns  errors  the flood")
    for name in ["none", *(name for name in given.floods if can.get(FLOODS[name], True))]:
        async with target.http() as http:
            await wait_for_load(http, 0)
        async with flooding(name, target, given.sessions) as outcomes:
            if can["decides_to_listen"]:
                row = rows[name] = await run_units(target, given.sessions, load)
            else:
                row = rows[name] = await take_turns(target, given.sessions, given.duration)
        slow_down = row.first_audio_p50_ms / rows["none"].first_audio_p50_ms
        print(
            f"{name:13} {row.first_audio_p50_ms:15.0f}/{row.first_audio_p95_ms:<6.0f} "
            f"{slow_down:10.2f} {row.late_percent:7.2f} {row.gaps:6}/{row.turns:<4} "
            f"{row.errors:7}  {outcomes}",
            flush=True,
        )
        result.setdefault("floods", {})[name] = row._asdict() | {"flood": outcomes}
    if given.output:
        write_result(result, given.output)
    return all(row.hold_against(rows["none"]) for row in rows.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", required=True, help="a server that nobody else is using")
    parser.add_argument("--api-key")
    parser.add_argument("--sessions", type=int, default=1)
    parser.add_argument("--duration", type=int, default=30, help="seconds for each flood")
    parser.add_argument("--floods", nargs="+", choices=FLOODS, default=list(FLOODS))
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for the figures")
    holds = asyncio.run(measure(parser.parse_args()))
    print("The sessions stayed in real time." if holds else "A flood harmed the sessions.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
