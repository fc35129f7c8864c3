"""Drives calls in real time, and records how long each frame's answer takes."""

import asyncio
import base64
import json
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.bench.clips import read_clip
from omni_duplex.bench.pacing import wait_until
from omni_duplex.bench.results import describe
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime, ServerError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

FRAME_S = 0.08
FRAME_SAMPLES = round(FRAME_S * OUTPUT_RATE_HZ)

_SPEECH = Path(__file__).parent.parent / "data" / "speech.flac"
_HANDOVER_FRAMES = 12  # from a call's last frame to the next call's first
_PROMPT_S = 0.03  # allowed for each session's prompt, before the clock starts
_DRAIN_S = 5  # after a call's last input; whatever has not come by then is missing


@dataclass(frozen=True)
class Load:
    duration_s: float = 120
    call_duration_s: float = 60
    history_frames: int = 3000  # which fills every window
    seed: int = 0
    audio: Path | None = None


@dataclass
class Call:
    first_frame: int  # in the run
    frames: int
    started_at: float = 0  # when its microphone was due to open, in time.monotonic()
    refusal: str | None = None
    errors: list[str] = field(default_factory=list)
    latencies_s: list[float] = field(default_factory=list)  # of the frames that came with audio
    send_lags_s: list[float] = field(default_factory=list)

    def due_at(self, frame: int) -> float:
        """When its last sample was due, not when it was sent: send lag adds to latency."""
        return self.started_at + (frame + 1) * FRAME_S


def plan_calls(load: Load, session_index: int) -> list[Call]:
    """The first is at a random age, so that calls end all through the run."""
    total, length = (max(round(s / FRAME_S), 1) for s in (load.duration_s, load.call_duration_s))
    age = Random(f"{load.seed} {session_index}").randrange(length)
    starts = range(-age, total, length + _HANDOVER_FRAMES)
    return [Call(max(at, 0), min(at + length, total) - max(at, 0)) for at in starts]


async def run_calls(target: Target, load: Load, count: int) -> list[Call]:
    """Open every session, then start their microphones evenly over one frame.

    A later call keeps its schedule however long it takes to open, so a slow server gets no rest.
    """
    sessions = [plan_calls(load, index) for index in range(count)]
    appends, everyone = _appends(load), asyncio.Barrier(count)

    async def session(index: int, calls: list[Call]) -> None:
        async with AsyncExitStack() as stack:
            if not (realtime := await _open(stack, target, load, calls[0])):
                del calls[1:]
            if await everyone.wait() == 0:
                first_at = time.monotonic() + 0.2 + count * _PROMPT_S
                for number, of_session in enumerate(sessions):
                    for call in of_session:
                        call.started_at = first_at + (call.first_frame + number / count) * FRAME_S
            await everyone.wait()
            for call in calls:
                if call is not calls[0]:
                    await stack.aclose()
                    realtime = await _open(stack, target, load, call)
                if realtime:
                    await _talk(realtime, call, appends[index % len(appends) :] + appends)

    async with asyncio.TaskGroup() as group:
        for index, calls in enumerate(sessions):
            group.create_task(session(index, calls))
    return [call for calls in sessions for call in calls]


def _appends(load: Load) -> list[bytes]:
    """An event for each frame of the clip, encoded only once."""
    samples = read_clip(load.audio or _SPEECH, OUTPUT_RATE_HZ)
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    encoded = (base64.b64encode(encode_pcm(frame, "pcm16")).decode() for frame in frames)
    return [json.dumps({"type": "input_audio_buffer.append", "audio": e}).encode() for e in encoded]


async def _open(stack: AsyncExitStack, target: Target, load: Load, call: Call) -> Realtime | None:
    settings = {
        "sample_rate_hz": OUTPUT_RATE_HZ,
        "turn_detection": None,
        "extra_body": {"history_frames": load.history_frames},
    }
    try:
        return await target.open_duplex(stack, settings)
    except ServerError as error:
        call.refusal = describe(error)
    return None


async def _talk(realtime: Realtime, call: Call, appends: Sequence[bytes]) -> None:
    microphone = asyncio.create_task(_send(realtime, call, appends))
    frame, audio_at = -1, None
    try:
        async with asyncio.timeout(call.due_at(call.frames) + _DRAIN_S - time.monotonic()):
            while frame < call.frames - 1:
                event = await realtime.receive()
                if event.type == "response.output_audio.delta":
                    audio_at = event.received_at
                elif event.type == "duplex.unit":  # it follows its frame's audio
                    frame = event.data["unit_index"]
                    if audio_at is not None:
                        call.latencies_s.append(audio_at - call.due_at(frame))
                    audio_at = None
                elif event.type == "error":
                    call.errors.append(event.data["error"]["code"])
    except ServerError as error:
        call.errors.append(describe(error))
    except TimeoutError:
        pass  # scored as missing frames
    finally:
        microphone.cancel()


async def _send(realtime: Realtime, call: Call, appends: Sequence[bytes]) -> None:
    opened_at = time.monotonic()
    with suppress(ServerError):  # the receiving side reports the closed connection
        for frame in range(call.frames):
            # A slow opening is the server's delay, not the client's lag.
            call.send_lags_s.append(await wait_until(max(call.due_at(frame), opened_at)))
            await realtime.send_encoded(appends[frame % len(appends)])
