"""Hours of audio through one session, then thousands of requests: do memory and time stay flat?

    omni-duplex serve --port 8123 &
    python benchmarks/soak.py --url http://127.0.0.1:8123

The audio is faint noise with a spoken turn every 24 s, sent as fast as the server takes it.
A second session stays open throughout, and a typed turn of its own is answered again and again.

Each half is cut into equal stretches of the same work. The first warms up; the second is compared
with the last. Memory and time are the server's resident size and CPU time from /metrics, which
other jobs disturb less than the clock. Exits 1 if the timestamps drift, if memory grows, or if time
grows by more than a fixed job's, timed here meanwhile: a shared machine's speed wanders. Memory and
time do grow until the language model's context is full, so its longest lengths are printed too.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import httpx
import numpy as np
from floods import SPEECH_FILE
from prometheus_client.parser import text_string_to_metric_families

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.bench.clips import read_clip
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime

RATE_HZ = 24_000  # not the models' own, so that the resampler could drift too
SESSION = {"sample_rate_hz": RATE_HZ, "max_output_tokens": 8, "extra_body": {"seed": 0}}
CYCLE_S = 24  # a whole number of the voice detector's frames
SPEECH_S, PAUSE_S = 3, 3
STRETCHES = 6
CYCLES_PER_HEALTHY_TURN = 5  # well inside its idle timeout
REQUESTS_AT_ONCE = 8
SHORT_REQUEST = {"input": "Hi.", "response_format": "pcm", "max_new_tokens": 5, "seed": 0}
TIMEOUT_S = 600
MAX_MEMORY_RATIO, MAX_TIME_RATIO = 1.05, 1.25
MAX_DRIFT_MS = 32  # one frame of the detector


class Reading(NamedTuple):
    cpu_s: float
    resident_mb: float
    device_peak_mb: float


async def read_metrics(http: httpx.AsyncClient) -> Reading:
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return Reading(
        values["process_cpu_seconds_total"],
        values["process_resident_memory_bytes"] / 1e6,
        values["omni_duplex_device_memory_peak_bytes"] / 1e6,
    )


class Caller:
    """Sends the same cycle of audio again and again, and notes where the server places it."""

    def __init__(self, session: Realtime) -> None:
        self.sent_s = self.units = 0
        self.context_tokens: list[int] = []  # at each answer
        self._session = session
        self._has_units = session.session["turn_detection"] is None
        self._onsets_ms: list[int] = []  # of each turn, from the start of its cycle
        samples = np.random.default_rng(0).normal(0, 1e-4, CYCLE_S * RATE_HZ).astype(np.float32)
        speech = read_clip(SPEECH_FILE, RATE_HZ)
        samples[-(SPEECH_S + PAUSE_S) * RATE_HZ : -PAUSE_S * RATE_HZ] = speech[: SPEECH_S * RATE_HZ]
        self._seconds = [encode_pcm(second, "pcm16") for second in np.split(samples, CYCLE_S)]

    async def cycle(self) -> None:
        async with asyncio.timeout(TIMEOUT_S):
            await asyncio.gather(self._send(), self._follow(self.sent_s + CYCLE_S))

    async def drift_ms(self) -> int:
        """How far the server's clock has moved from the count of samples sent."""
        if not self._has_units:
            return max(self._onsets_ms) - min(self._onsets_ms)
        await self._session.send("input_audio_buffer.commit")  # the resampler holds the last bit
        await asyncio.wait_for(self._follow(self.sent_s + 1), TIMEOUT_S)
        with suppress(TimeoutError):  # there must be no more
            await asyncio.wait_for(self._follow(sys.maxsize), 3)
        return 1000 * abs(self.units - self.sent_s)

    async def _send(self) -> None:
        for second in self._seconds:
            await self._session.append_audio(second)
            self.sent_s += 1

    async def _follow(self, end_s: int) -> None:
        """Read until the cycle's turn is answered, or every unit but its last has run."""
        is_last_turn = False
        while not (self._has_units and self.units >= end_s - 1):
            event = await self._session.receive()
            event.raise_for_error()
            if event.type == "duplex.unit":
                self.units = event.data["unit_index"] + 1
            elif event.type == "input_audio_buffer.speech_started" and not is_last_turn:
                self._onsets_ms.append(event.data["audio_start_ms"] - 1000 * (end_s - CYCLE_S))
                is_last_turn = True
            elif event.type == "response.done" and event.data["response"]["status"] != "cancelled":
                self.context_tokens.append(event.data["response"]["usage"]["input_tokens"])
                if not self._has_units:
                    return


async def take_turn(healthy: Realtime) -> None:
    """With input of its own, or this session's growing context would count as a leak."""
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hello!"}]}
    await healthy.send("response.create", response={"input": [question]})
    async with asyncio.timeout(TIMEOUT_S):
        if not any([event.audio async for event in healthy.until("response.done")]):
            sys.exit("The healthy session's answer had no audio.")


async def time_yardstick(times_ms: list[float]) -> None:
    """The same small job over and over, which shows how the machine's own speed changes."""
    values = np.ones(1 << 22, np.float32)
    while True:
        began_s = time.thread_time()
        values.sum()
        sum(range(100_000))
        times_ms.append(1000 * (time.thread_time() - began_s))
        await asyncio.sleep(0.5)


async def stays_flat(
    http: httpx.AsyncClient, stretch: Callable[[], Awaitable[None]], count: int, unit: str
) -> bool:
    """Run the stretches, each of which does `count` of `unit`, and print what they cost."""
    line = "{:>8} {:>26} {:>12} {:>12} {:>15}".format
    print(line("so far", f"CPU ms per {unit}", "yardstick ms", "resident MB", "device peak MB"))
    before, rows = await read_metrics(http), []
    for index in range(STRETCHES):
        yardstick_ms: list[float] = []
        timing = asyncio.create_task(time_yardstick(yardstick_ms))
        await stretch()
        timing.cancel()
        after = await read_metrics(http)
        cpu_ms = 1000 * (after.cpu_s - before.cpu_s) / count
        rows.append((cpu_ms, np.mean(yardstick_ms), *after[1:]))
        print(line((index + 1) * count, *(f"{each:.2f}" for each in rows[-1])), flush=True)
        before = after
    time_ratio, machine_ratio, *memory_ratios = ratios = np.divide(rows[-1], rows[1])
    print(line("last/2nd", *(f"{each:.3f}" for each in ratios)))
    time_is_flat = time_ratio / max(machine_ratio, 1) <= MAX_TIME_RATIO
    return bool(time_is_flat and max(memory_ratios) <= MAX_MEMORY_RATIO)


async def soak_audio(target: Target, healthy: Realtime, hours: float) -> bool:
    cycles = max(round(hours * 3600 / CYCLE_S / STRETCHES), 1)
    connection = Realtime.connect(target.url, SESSION, duplex=True, api_key=target.api_key)
    async with target.http(TIMEOUT_S) as http, connection as session:
        caller = Caller(session)

        async def stretch() -> None:
            for index in range(cycles):
                beside = [] if index % CYCLES_PER_HEALTHY_TURN else [take_turn(healthy)]
                await asyncio.gather(caller.cycle(), *beside)

        is_flat = await stays_flat(http, stretch, cycles * CYCLE_S, "second of audio")
        drift_ms = await caller.drift_ms()
    longest = [max(part, default=0) for part in np.array_split(caller.context_tokens, STRETCHES)]
    print("Longest context in each sixth of the answers:", *longest)
    answers = len(caller.context_tokens)
    print(f"{answers} answers, {caller.units} units; timestamps drifted by {drift_ms} ms\n")
    return is_flat and drift_ms <= MAX_DRIFT_MS


async def soak_requests(target: Target, healthy: Realtime, requests: int) -> bool:
    in_a_row = -(-requests // (STRETCHES * REQUESTS_AT_ONCE))
    async with target.http(TIMEOUT_S) as http:

        async def ask() -> None:
            for _ in range(in_a_row):
                reply = await http.post("/v1/audio/speech", json=SHORT_REQUEST)
                if not reply.raise_for_status().content:
                    sys.exit("A speech request got no audio.")

        async def stretch() -> None:
            await asyncio.gather(take_turn(healthy), *(ask() for _ in range(REQUESTS_AT_ONCE)))

        return await stays_flat(http, stretch, in_a_row * REQUESTS_AT_ONCE, "request")


async def soak(target: Target, hours: float, requests: int) -> bool:
    print((await target.model())["id"])
    fields = {"max_output_tokens": 4, "extra_body": {"seed": 0}}
    async with Realtime.connect(target.url, fields, api_key=target.api_key) as healthy:
        audio_is_flat = not hours or await soak_audio(target, healthy, hours)
        return (not requests or await soak_requests(target, healthy, requests)) and audio_is_flat


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", required=True, help="a server that nobody else is using")
    parser.add_argument("--api-key")
    parser.add_argument("--hours", type=float, default=2, help="of audio; 0 leaves it out")
    parser.add_argument("--requests", type=int, default=2400, help="0 leaves them out")
    given = parser.parse_args()
    is_flat = asyncio.run(soak(Target(given.url, given.api_key), given.hours, given.requests))
    print("Flat." if is_flat else "Something grew or drifted.")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
