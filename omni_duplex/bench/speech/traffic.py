"""Sends requests in a closed loop or at random times, and records when their audio arrives."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count, takewhile
from random import Random
from typing import TypeAlias

from omni_duplex.bench.pacing import wait_until
from omni_duplex.bench.player import Chunk
from omni_duplex.bench.results import describe
from omni_duplex.client import ServerError

_TIMEOUT_S = 120
_PAUSE_AFTER_FAILURE_S = 0.5  # else a caller would spin on a server that refuses at once

Speak: TypeAlias = Callable[[], AsyncIterator[bytes]]  # makes the next request


@dataclass
class Trace:
    """One request's record, in time.monotonic()."""

    due_at: float  # its latencies count from here, so send lag adds to them
    send_lag_s: float = 0
    ended_at: float = 0
    chunks: list[Chunk] = field(default_factory=list)
    error: str | None = None


async def request(speak: Speak, due_at: float, send_lag_s: float = 0) -> Trace:
    """A failure is part of the record, and is not retried."""
    trace = Trace(due_at, send_lag_s)
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            async for pcm in speak():
                trace.chunks.append(Chunk.of(pcm, time.monotonic()))
        if not trace.chunks:
            trace.error = "no_audio: The request ended without audio."
    except ServerError as error:
        trace.error = describe(error)
    except TimeoutError:
        trace.error = f"timeout: The speech was not complete after {_TIMEOUT_S} s."
    trace.ended_at = time.monotonic()
    return trace


async def closed_loop(speak: Speak, concurrency: int, duration_s: float) -> list[Trace]:
    """Each caller makes its next request when its last one ends."""
    traces, until = [], time.monotonic() + duration_s

    async def caller() -> None:
        while True:
            traces.append(trace := await request(speak, time.monotonic()))
            if trace.error:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            if time.monotonic() >= until:
                return

    await asyncio.gather(*(caller() for _ in range(concurrency)))
    return traces


def arrivals_s(rate_hz: float, duration_s: float, seed: int) -> Iterator[float]:
    """A Poisson process whose first arrival is at 0."""
    random = Random(seed)
    times_s = accumulate((random.expovariate(rate_hz) for _ in count()), initial=0.0)
    return takewhile(lambda time_s: time_s < duration_s, times_s)


async def poisson(speak: Speak, rate_hz: float, duration_s: float, seed: int) -> list[Trace]:
    """Requests leave on schedule, however many are still open."""
    started_at, tasks = time.monotonic(), []
    async with asyncio.TaskGroup() as group:
        for time_s in arrivals_s(rate_hz, duration_s, seed):
            lag_s = await wait_until(due_at := started_at + time_s)
            tasks.append(group.create_task(request(speak, due_at, lag_s)))
    return [task.result() for task in tasks]
