"""Drives the sessions in real time and records what arrives when. `score` evaluates that."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from rich.progress import Progress

from omni_duplex.bench.duplex.calls import Call, plan_calls
from omni_duplex.bench.duplex.inputs import Inputs
from omni_duplex.bench.duplex.load import Load
from omni_duplex.bench.pacing import wait_until
from omni_duplex.bench.player import Chunk
from omni_duplex.bench.results import describe
from omni_duplex.bench.target import Target
from omni_duplex.client import Event, Realtime, ServerError

_OPENING_AT_ONCE = 4  # before the clock starts
_DRAIN_S = 5  # after a call's last input; whatever has not come by then is missing


@dataclass
class Turn:
    unit_index: int  # of the unit that began it, which may have had no audio
    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Trace:
    """One call's record, in time.monotonic()."""

    call: Call
    started_at: float = 0  # when its microphone was due to open
    open_s: float | None = None  # from dialling until the session was ready
    refusal: str | None = None
    errors: list[str] = field(default_factory=list)
    unit_ends: list[float] = field(default_factory=list)
    listens: list[bool] = field(default_factory=list)  # by unit
    first_audio_at: dict[int, float] = field(default_factory=dict)  # by unit
    turns: dict[str, Turn] = field(default_factory=dict)  # by response
    context_tokens: list[int] = field(default_factory=list)  # at the end of each turn
    send_lags_s: list[float] = field(default_factory=list)

    def input_ended_at(self, unit_index: int) -> float:
        """When the unit's last sample was due, not when it was sent: send lag adds to latency."""
        return self.started_at + unit_index + 1

    def record(self, event: Event) -> None:
        """Raises `ServerError` if the units can no longer be told apart."""
        index = len(self.unit_ends)
        if event.type == "duplex.unit":
            if event.data["unit_index"] != index:
                message = f"Expected unit {index}, got {event.data['unit_index']}."
                raise ServerError("unit_out_of_order", message)
            self.unit_ends.append(event.received_at)
            self.listens.append(event.data["is_listen"])
        elif event.type == "response.created":
            self.turns[event.data["response"]["id"]] = Turn(index)
        elif event.type == "response.done" and (usage := event.data["response"].get("usage")):
            self.context_tokens.append(usage["input_tokens"])
        elif pcm := event.audio:
            self.first_audio_at.setdefault(index, event.received_at)
            self.turns[event.data["response_id"]].chunks.append(Chunk.of(pcm, event.received_at))
        try:
            event.raise_for_error()
        except ServerError as error:
            self.errors.append(describe(error))


async def run_sessions(target: Target, load: Load, count: int, progress: Progress) -> list[Trace]:
    """Open every session, then start their microphones evenly over one second.

    A later call keeps its schedule however long it takes to open, so a slow server gets no rest.
    """
    sessions = [[Trace(call) for call in plan_calls(load, index)] for index in range(count)]
    inputs = Inputs(load)
    opening = asyncio.Semaphore(_OPENING_AT_ONCE)
    everyone = asyncio.Barrier(count)
    bar = progress.add_task(f"Opening {count} sessions", total=count)
    advance = partial(progress.advance, bar)

    def start_microphones() -> None:
        units = sum(trace.call.duration_s for traces in sessions for trace in traces)
        progress.reset(bar, total=units, description=f"{count} sessions, units")
        first = time.monotonic() + 0.2
        for index, traces in enumerate(sessions):
            for trace in traces:
                trace.started_at = first + index / count + trace.call.start_s

    async def session(index: int, traces: list[Trace]) -> None:
        async with AsyncExitStack() as stack:
            async with opening:
                realtime = await _open(stack, target, inputs, traces[0])
            advance()
            if not realtime:
                del traces[1:]
            if await everyone.wait() == 0:
                start_microphones()
            await everyone.wait()
            for trace in traces:
                if trace.call.start_s:
                    await stack.aclose()
                    realtime = await _open(stack, target, inputs, trace)
                if realtime:
                    await _talk(realtime, trace, inputs, index, advance)
            # The run's end is no part of the load, so nobody leaves while others are measured.
            await everyone.wait()

    async with asyncio.TaskGroup() as group:
        for index, traces in enumerate(sessions):
            group.create_task(session(index, traces))
    progress.remove_task(bar)
    return [trace for traces in sessions for trace in traces]


async def _open(
    stack: AsyncExitStack, target: Target, inputs: Inputs, trace: Trace
) -> Realtime | None:
    settings, dialled_at = inputs.session(trace.call), time.monotonic()
    try:
        realtime = await target.open_duplex(stack, settings)
    except ServerError as error:
        trace.refusal = describe(error)
        return None
    trace.open_s = time.monotonic() - dialled_at
    return realtime


async def _talk(
    realtime: Realtime, trace: Trace, inputs: Inputs, first_second: int, advance: Callable[[], None]
) -> None:
    units = trace.call.duration_s
    microphone = asyncio.create_task(_send(realtime, trace, inputs, first_second))
    try:
        async with asyncio.timeout(trace.started_at + units + _DRAIN_S - time.monotonic()):
            while len(trace.unit_ends) < units:
                trace.record(event := await realtime.receive())
                if event.type == "duplex.unit":
                    advance()
    except ServerError as error:
        trace.errors.append(describe(error))
    except TimeoutError:
        pass  # scored as missing units
    finally:
        microphone.cancel()


async def _send(realtime: Realtime, trace: Trace, inputs: Inputs, first_second: int) -> None:
    per_unit, frames, opened_at = inputs.load.chunks_per_unit, inputs.frames, time.monotonic()
    for chunk in range(trace.call.duration_s * per_unit):
        due_at = trace.started_at + (chunk + 1) / per_unit
        # A slow opening is the server's delay, not the client's lag.
        trace.send_lags_s.append(await wait_until(max(due_at, opened_at)))
        try:
            await realtime.send_encoded(frames[(first_second * per_unit + chunk) % len(frames)])
        except ServerError:
            return  # the receiving side reports the closed connection
