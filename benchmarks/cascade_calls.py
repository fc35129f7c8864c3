"""Phone calls to the whole cascade, with random weights at full size and scripted lengths.

    python benchmarks/cascade_calls.py -o results/calls.json --baseline

It starts the server itself, with any flags that are not listed here. A run is
CALLS,ENDING,SECONDS[,PERIOD]: so many calls ask a 4 s question every PERIOD (15) seconds, evenly
staggered, and the turns that end within SECONDS are counted. ENDING is `detected`, `committed`, or
`mixed` for every other call. docs/cascade.md says what is timed. Exits 1 if a goal is missed.
"""

import argparse
import asyncio
import base64
import json
import math
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from itertools import count
from multiprocessing.pool import Pool
from pathlib import Path

from launch import FIXTURES, SPEECH, Launched, describe_usage, launch
from talking import BYTES_PER_MS, INSTRUCTIONS

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.bench.clips import CLIP_RATE_HZ, read_clip
from omni_duplex.bench.pacing import lag_figures, wait_until, without_garbage_collection
from omni_duplex.bench.player import Chunk, buffer_needed_s, play
from omni_duplex.bench.results import MS, Result, distribution, new_result, recorded, write_result
from omni_duplex.client import Realtime, ServerError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples

QUESTION_S = 4
ANSWER = (
    "It will be mild and dry in the city today, with a light wind from the west. "
    "Some rain may come in by the evening, so take a light coat if you go out late today."
)
ANSWER_TOKENS, FIRST_CLAUSE_TOKENS = 40, 11
BUFFER_S = 0.3
ALONE_P50_MS, LOADED_P95_MS, MAX_GAP_PERCENT = 120, 300, 1
CALLS_PER_PROCESS = 25
RAMP_S = 4  # of turns that load the server before any is counted
PATIENCE_S = 12  # for the last counted answer
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over an append


@dataclass(frozen=True)
class Load:
    calls: int
    ending: str
    duration_s: float
    period_s: float = 15

    @classmethod
    def parse(cls, text: str) -> "Load":
        calls, ending, *times_s = text.split(",")
        if ending not in ("detected", "committed", "mixed"):
            raise ValueError(ending)
        return cls(int(calls), ending, *map(float, times_s))

    @property
    def ramp_s(self) -> float:
        return RAMP_S if self.period_s / self.calls < 1 else 0


@dataclass
class Turn:
    ending: str
    is_counted: bool
    last_word_s: float  # when the question's last append is due, on time.monotonic()
    ended_s: float  # when the append that ends the turn is due
    chunks: list[Chunk] = field(default_factory=list)
    response_id: str = ""
    outcome: str = "unfinished"


def question(rate_hz: int) -> Samples:
    """It has two short pauses, and ends in a word."""
    return read_clip(SPEECH, rate_hz)[rate_hz : (1 + QUESTION_S) * rate_hz]


def append_events(pcm: bytes, append_ms: int) -> list[bytes]:
    step = append_ms * BYTES_PER_MS
    pieces = (base64.b64encode(pcm[at : at + step]).decode() for at in range(0, len(pcm), step))
    return [json.dumps({"type": "input_audio_buffer.append", "audio": p}).encode() for p in pieces]


class Call:
    """Its microphone is always open. Append n, from 0, is due when its last sample is spoken."""

    def __init__(self, index: int, load: Load, append_ms: int, began_s: float) -> None:
        commits = load.ending == "committed" or (load.ending == "mixed" and index % 2)
        self.ending = "committed" if commits else "detected"
        self.lags_s: list[float] = []
        self.errors: list[str] = []
        self.is_done = asyncio.Event()
        self._append_ms, self._ramp_ms = append_ms, load.ramp_s * MS
        self._began_s = began_s + index * _GOLDEN % 1 * append_ms / MS
        self._length = QUESTION_S * MS // append_ms
        self.turns: dict[int, Turn] = {}  # by first append
        end_s = load.ramp_s + load.duration_s
        for number in range(math.ceil((end_s + QUESTION_S + PATIENCE_S) / load.period_s)):
            start_s = (number + index / load.calls) * load.period_s
            first = round(start_s * MS / append_ms)
            due_s = self._due_s(first + self._length - 1)
            self.turns[first] = Turn(self.ending, load.ramp_s <= start_s < end_s, due_s, due_s)
        self._asked: Turn | None = None
        self._check_done()

    async def speak(self, client: Realtime, speech: list[bytes], quiet: bytes) -> None:
        first = -self._length
        for index in count():
            lag_s = await wait_until(self._due_s(index))
            if index * self._append_ms >= self._ramp_ms:  # a call that connected late catches up
                self.lags_s.append(lag_s)
            if index in self.turns:
                first = index
                if self.ending == "committed":
                    await client.send("input_audio_buffer.clear")
            await client.send_encoded(
                speech[index - first] if index - first < len(speech) else quiet
            )
            if index - first == self._length - 1:
                self._asked = self.turns[first]
                if self.ending == "committed":
                    await client.send("input_audio_buffer.commit")
                    await client.send("response.create")

    async def listen(self, client: Realtime) -> None:
        answered: dict[str, Turn] = {}
        while True:
            event = await client.receive()
            match event.type:
                case "response.output_audio.delta":
                    duration_s = len(event.data["delta"]) * 3 / 4 / BYTES_PER_MS / MS
                    chunk = Chunk(event.received_at, duration_s)
                    answered[event.data["response_id"]].chunks.append(chunk)
                case "input_audio_buffer.speech_stopped" if self._asked:
                    last = (event.data["audio_end_ms"] - 1) // self._append_ms
                    self._asked.ended_s = self._due_s(last)
                case "response.created":
                    turn, self._asked = self._asked or Turn(self.ending, False, 0, 0), None
                    turn.response_id = event.data["response"]["id"]
                    answered[turn.response_id] = turn
                case "response.done":
                    response = event.data["response"]
                    answered[response["id"]].outcome = response["status"]
                    self._check_done()
                case "error":
                    self.errors.append(event.data["error"]["code"])

    def _check_done(self) -> None:
        if all(each.outcome != "unfinished" for each in self.turns.values() if each.is_counted):
            self.is_done.set()

    def _due_s(self, index: int) -> float:
        return self._began_s + (index + 1) * self._append_ms / MS


Share = tuple[list[Turn], list[float], list[str]]  # counted turns, send lags, errors


async def make_calls(url: str, load: Load, indexes: range, append_ms: int, began_s: float) -> Share:
    speech = append_events(encode_pcm(question(OUTPUT_RATE_HZ), "pcm16"), append_ms)
    (quiet,) = append_events(bytes(append_ms * BYTES_PER_MS), append_ms)
    calls, errors = [Call(index, load, append_ms, began_s) for index in indexes], []
    end_s = began_s + load.ramp_s + load.duration_s + QUESTION_S + PATIENCE_S
    try:
        async with AsyncExitStack() as stack, asyncio.timeout_at(end_s), asyncio.TaskGroup() as run:
            tasks = []
            for call in calls:
                manual = {"audio": {"input": {"turn_detection": None}}}
                fields = {"instructions": INSTRUCTIONS} | (
                    manual if call.ending == "committed" else {}
                )
                client = await stack.enter_async_context(Realtime.connect(url, fields))
                tasks += map(
                    run.create_task, (call.speak(client, speech, quiet), call.listen(client))
                )
            for call in calls:  # all go on until the last counted answer has ended
                await call.is_done.wait()
            for task in tasks:
                task.cancel()
    except* (ServerError, TimeoutError) as failures:
        errors += map(repr, failures.exceptions)
    turns = [turn for call in calls for turn in call.turns.values() if turn.is_counted]
    errors += [error for call in calls for error in call.errors]
    return turns, [lag_s for call in calls for lag_s in call.lags_s], errors


def run_share(url: str, load: Load, indexes: range, append_ms: int, began_s: float) -> Share:
    with without_garbage_collection():
        return asyncio.run(make_calls(url, load, indexes, append_ms, began_s))


def score(turns: list[Turn], logged: dict[str, Result]) -> Result:
    """A turn that did not complete counts as one with a gap."""
    heard = [turn for turn in turns if turn.chunks]
    lines = [logged[turn.response_id] for turn in turns if turn.response_id in logged]
    stages = "transcript_ms", "first_token_ms", "first_audio_ms", "total_ms", "input_tokens"
    return {
        "turns": len(turns),
        "outcomes": Counter(turn.outcome for turn in turns),
        "turns_with_gaps": sum(
            turn.outcome != "completed" or not turn.chunks or bool(play(turn.chunks, BUFFER_S))
            for turn in turns
        ),
        "first_audio_ms": distribution([t.chunks[0].arrived_at - t.ended_s for t in heard], MS),
        "from_last_word_ms": distribution(
            [turn.chunks[0].arrived_at - turn.last_word_s for turn in heard], MS
        ),
        "buffer_needed_ms": distribution([buffer_needed_s(turn.chunks) for turn in heard], MS),
        "speech_ms": distribution([sum(c.duration_s for c in t.chunks) for t in heard], MS),
        "server": {
            name: distribution([line[name] for line in lines if name in line])
            for name in (*stages, "output_tokens")
        },
    }


def holds(figures: Result, load: Load) -> bool:
    key, goal_ms = ("p50", ALONE_P50_MS) if load.calls == 1 else ("p95", LOADED_P95_MS)
    is_smooth = 100 * figures["turns_with_gaps"] < MAX_GAP_PERCENT * figures["turns"]
    return is_smooth and figures["first_audio_ms"][key] <= goal_ms


def measure(server: Launched, pool: Pool, load: Load, append_ms: int) -> Result:
    processes = math.ceil(load.calls / CALLS_PER_PROCESS)
    began_s = time.monotonic() + 0.3 + 0.01 * load.calls  # once all have connected
    jobs = [
        (server.url, load, range(first, load.calls, processes), append_ms, began_s)
        for first in range(processes)
    ]
    with server.watching() as usage:
        shares = pool.starmap(run_share, jobs, chunksize=1)
    turns, lags_s, errors = (
        [x for part in parts for x in part] for parts in zip(*shares, strict=True)
    )
    logged = server.turns()
    endings = {
        ending: score([turn for turn in turns if turn.ending == ending], logged)
        for ending in sorted({turn.ending for turn in turns})
    }
    is_held = not errors and all(holds(each, load) for each in endings.values())
    run = {"load": asdict(load), "holds": is_held, "endings": endings, "errors": Counter(errors)}
    return run | lag_figures(lags_s) | usage


def show(run: Result) -> None:
    def spreads(figures: Result) -> str:
        return ", ".join(
            f"{name} {each['p50']:.0f}/{each['p95']:.0f}/{each['p99']:.0f}"
            for name, each in figures.items()
            if isinstance(each, dict) and "p50" in each
        )

    print(run["load"], "holds" if run["holds"] else "MISSES", "(p50/p95/p99)", dict(run["errors"]))
    for ending, figures in run["endings"].items():
        print(f"  {ending}: {dict(figures['outcomes'])}, {figures['turns_with_gaps']} with a gap")
        print(f"    client: {spreads(figures)}\n    server: {spreads(figures['server'])}")
    print(f"  {spreads(run)}\n{describe_usage(run)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    runs = [*map(Load.parse, ("1,detected,45", "1,committed,45", "100,mixed,60"))]
    parser.add_argument("--runs", type=Load.parse, nargs="*", default=runs)
    parser.add_argument("--append-ms", type=int, default=100, choices=(20, 40, 50, 100, 200))
    parser.add_argument("--baseline", action="store_true", help="then time transformers")
    parser.add_argument("--stt", type=Path, default=FIXTURES / "whisper-turbo-layout")
    parser.add_argument("--llm", type=Path, default=FIXTURES / "qwen3-8b-layout")
    parser.add_argument("--tts", type=Path, default=FIXTURES / "qwen3-tts-layout/0.6B-CustomVoice")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the log goes beside it")
    given, flags = parser.parse_known_args()
    parts = {name: getattr(given, name) for name in ("stt", "llm", "tts")}
    result = new_result(
        "cascade-calls", recorded(parts), append_ms=given.append_ms, flags=flags, runs=[]
    )
    if given.runs:
        most = max(load.calls for load in given.runs)
        words = [f"--{name}={folder}" for name, folder in parts.items()]
        words += ["--family-option", f"dummy_answer={ANSWER}", "--max-sessions", most, *flags]
        with (
            multiprocessing.get_context("spawn").Pool(math.ceil(most / CALLS_PER_PROCESS)) as pool,
            launch(words, given.output.with_suffix(".log")) as server,
        ):
            result["start_up_s"] = server.start_up_s
            for load in given.runs:
                result["runs"].append(measure(server, pool, load, given.append_ms))
                write_result(result, given.output)
                show(result["runs"][-1])
    if given.baseline:
        from baselines import time_turn  # only now, since the callers' processes need no torch

        asked = "What is the weather like in the city today? What is the weather like in"
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": asked}]
        counts = {"first_token": 1, "first_clause": FIRST_CLAUSE_TOKENS, "answer": ANSWER_TOKENS}
        result["baseline"] = time_turn(
            given.stt, given.llm, question(CLIP_RATE_HZ), messages, counts
        )
        write_result(result, given.output)
        print("transformers, without speech:", result["baseline"])
    return int(not all(run["holds"] for run in result["runs"]))


if __name__ == "__main__":
    sys.exit(main())
