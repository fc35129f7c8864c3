"""Drives the sessions in real time and records what arrives when. `score` evaluates that."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from rich.progress import Progress

from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime, ServerError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

_OPENING_AT_ONCE = 4  # each opening prepares a voice, which is not what is measured
_OPEN_TIMEOUT_S = 120
_DRAIN_S = 5  # after the last input; whatever has not come by then is missing


@dataclass(frozen=True)
class Delta:
    unit_index: int
    response_id: str
    arrived_at: float
    duration_s: float


@dataclass
class Trace:
    """One session's record, in time.monotonic()."""

    started_at: float = 0  # when its microphone opened
    refusal: str | None = None
    errors: list[str] = field(default_factory=list)
    unit_ends: list[float] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    send_lags_s: list[float] = field(default_factory=list)

    def input_ended_at(self, unit_index: int) -> float:
        """When the unit's last sample was due, not when it was sent: send lag adds to latency."""
        return self.started_at + unit_index + 1


async def run_sessions(target: Target, load: Load, count: int, progress: Progress) -> list[Trace]:
    """Open every session, then start their microphones evenly over one second."""
    traces = [Trace() for _ in range(count)]
    frames = load.frames  # encoded before any session starts
    opening = asyncio.Semaphore(_OPENING_AT_ONCE)
    everyone = asyncio.Barrier(count)
    bar = progress.add_task(f"Opening {count} sessions", total=count)

    def start_microphones() -> None:
        progress.reset(bar, total=count * load.duration_s, description=f"{count} sessions, units")
        first = time.monotonic() + 0.2
        for index, trace in enumerate(traces):
            trace.started_at = first + index / count

    async def session(index: int, trace: Trace) -> None:
        async with AsyncExitStack() as stack:
            realtime = None
            try:
                async with opening, asyncio.timeout(_OPEN_TIMEOUT_S):
                    realtime = await stack.enter_async_context(
                        Realtime.connect(
                            target.url, load.session(index), duplex=True, api_key=target.api_key
                        )
                    )
            except ServerError as error:
                trace.refusal = _describe(error)
            except TimeoutError:
                trace.refusal = f"timeout: The session did not open in {_OPEN_TIMEOUT_S} s."
            progress.advance(bar)
            if await everyone.wait() == 0:
                start_microphones()
            await everyone.wait()
            if realtime:
                speaking = asyncio.create_task(_send(realtime, trace, load, frames, index))
                try:
                    async with asyncio.timeout(load.duration_s + 1.2 + _DRAIN_S):
                        while len(trace.unit_ends) < load.duration_s:
                            await _record_unit(realtime, trace)
                            progress.advance(bar)
                except ServerError as error:
                    trace.errors.append(_describe(error))
                except TimeoutError:
                    pass  # scored as missing units
                finally:
                    speaking.cancel()
            # Closing is work for the server too, so no session closes while others are measured.
            await everyone.wait()

    async with asyncio.TaskGroup() as group:
        for index, trace in enumerate(traces):
            group.create_task(session(index, trace))
    progress.remove_task(bar)
    return traces


async def _send(
    realtime: Realtime, trace: Trace, load: Load, frames: list[bytes], first_second: int
) -> None:
    first_frame = first_second * load.chunks_per_unit
    for chunk in range(load.duration_s * load.chunks_per_unit):
        due_at = trace.started_at + (chunk + 1) / load.chunks_per_unit
        await asyncio.sleep(due_at - time.monotonic())
        trace.send_lags_s.append(max(time.monotonic() - due_at, 0))
        try:
            await realtime.send_encoded(frames[(first_frame + chunk) % len(frames)])
        except ServerError:
            return  # the receiving side reports the closed connection


async def _record_unit(realtime: Realtime, trace: Trace) -> None:
    index = len(trace.unit_ends)
    while (event := await realtime.receive()).type != "duplex.unit":
        if audio := event.audio:
            duration_s = len(audio) / 2 / OUTPUT_RATE_HZ
            response_id = event.data["response_id"]
            trace.deltas.append(Delta(index, response_id, event.received_at, duration_s))
        try:
            event.raise_for_error()
        except ServerError as error:
            trace.errors.append(_describe(error))
    if event.data["unit_index"] != index:
        message = f"Expected unit {index}, got {event.data['unit_index']}."
        raise ServerError("unit_out_of_order", message)
    trace.unit_ends.append(event.received_at)


def _describe(error: ServerError) -> str:
    return f"{error.code}: {error.message}"
