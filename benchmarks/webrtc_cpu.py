"""The server's CPU time for a call over WebRTC, beside one over a Live WebSocket.

    python -m benchmarks.webrtc_cpu

The server runs in a child process, on the tests' model without weights, so only the transport and
the session are counted. Both sides speak all the time. It needs the `dev` extra.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from websockets import ConnectionClosed

from omni_duplex.audio.resample import resample
from omni_duplex.bench.clips import CLIP_RATE_HZ, read_clip
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.entrypoints.limits import Limits
from tests.support.live import live_client, loud_s, sound_of
from tests.support.scripted import ScriptedModel
from tests.support.server import serve
from tests.support.webrtc import RATE_HZ, webrtc_call

SPEECH = Path(__file__).parents[1] / "omni_duplex/bench/data/speech.flac"
PACKET_S = 0.02
SETTLING_S = 2


def run_server(pipe: Connection, calls: int) -> None:
    model = ScriptedModel(max_sessions=calls)
    model.is_endless = True
    with serve(model, Limits(max_webrtc_calls=calls, drain_timeout_s=0)) as served:
        pipe.send((served.url, served.ws_url))
        pipe.recv()


def microphone(rate_hz: int, duration_s: float) -> np.ndarray:
    samples = resample(read_clip(SPEECH), CLIP_RATE_HZ, rate_hz)
    return np.resize(samples, round(duration_s * rate_hz))


@asynccontextmanager
async def over_webrtc(served: SimpleNamespace, duration_s: float) -> AsyncIterator[None]:
    async with webrtc_call(served) as client:
        await client.update(type="realtime", audio={"input": {"turn_detection": None}})
        await client.say("Go on.")
        client.socket.microphone.say(microphone(RATE_HZ, 4 * duration_s))
        yield
        assert loud_s(client.socket.heard, RATE_HZ) > 0.9 * duration_s, "the call fell behind"


@asynccontextmanager
async def over_websocket(served: SimpleNamespace, duration_s: float) -> AsyncIterator[None]:
    packets = microphone(OUTPUT_RATE_HZ, 4 * duration_s).reshape(-1, OUTPUT_RATE_HZ // 50)

    async def speak() -> None:
        began_s = time.monotonic()
        for index, packet in enumerate(packets):
            await asyncio.sleep(began_s + index * PACKET_S - time.monotonic())
            await client.speak(packet)

    async def listen() -> None:
        with suppress(ConnectionClosed):
            while await client.receive():
                pass

    async with live_client(served) as client:
        await client.start(overlap_policy="listen_only")
        await client.add("commentary", "Go on.")
        tasks = [asyncio.create_task(speak()), asyncio.create_task(listen())]
        yield
        for task in tasks:
            task.cancel()
        assert loud_s(sound_of(client.log)) > 0.9 * duration_s, "the call fell behind"


async def core_shares(
    served: SimpleNamespace, server: psutil.Process, calls: int, duration_s: int
) -> dict[str, float]:
    shares = {}
    for name, call in ("webrtc", over_webrtc), ("websocket", over_websocket):
        async with AsyncExitStack() as stack:
            for _ in range(calls):
                await stack.enter_async_context(call(served, duration_s))
            await asyncio.sleep(SETTLING_S)
            before_s = sum(server.cpu_times()[:2])
            await asyncio.sleep(duration_s)
            shares[name] = (sum(server.cpu_times()[:2]) - before_s) / duration_s / calls
        await asyncio.sleep(SETTLING_S)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--calls", type=int, default=8)
    parser.add_argument("--duration", type=int, default=20, metavar="SECONDS")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipe, servers_end = context.Pipe()
    child = context.Process(target=run_server, args=(servers_end, arguments.calls), daemon=True)
    child.start()
    url, ws_url = pipe.recv()
    served, server = SimpleNamespace(url=url, ws_url=ws_url), psutil.Process(child.pid)
    shares = asyncio.run(core_shares(served, server, arguments.calls, arguments.duration))
    pipe.send("done")
    child.join()
    result = {
        "version": 1,
        "calls": arguments.calls,
        "percent_of_a_core_per_call": {name: round(100 * s, 2) for name, s in shares.items()},
        "ratio": round(shares["webrtc"] / shares["websocket"], 2),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
