"""First audio against stock Piper, fairness, and how much a maximal frame delays others.

    omni-duplex serve &
    python benchmarks/piper_first_audio.py

The server must run on this machine, with the voice named by --tts. Its times include the socket;
stock Piper is called in this process, with its default threads. Exits 1 if a goal is missed.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

from piper import PiperVoice
from websockets.sync.client import ClientConnection, connect

from omni_duplex.entrypoints.speech.stream_wire import MAX_MESSAGE_BYTES
from omni_duplex.models import ModelOptions, registry
from omni_duplex.models.cascade.options import DEFAULT_TTS

SENTENCE = "The quick brown fox jumps over the lazy dog near the river."
FRAME_PATTERNS = ("a.", ".", "Hi. ", "A. (1, ", "_", "[a](")
MIN_SPEED_UP, MAX_SLOWDOWN, MAX_DELAY_MS = 2, 3, 50


def send(socket: ClientConnection, kind: str, **fields: object) -> None:
    socket.send(json.dumps({"type": kind, **fields}))


@contextmanager
def stream(url: str, granularity: str = "none") -> Iterator[ClientConnection]:
    with connect(f"{url}/v1/audio/speech/stream") as socket:
        config = {"response_format": "pcm", "stream_audio": True, "split_granularity": granularity}
        send(socket, "session.config", **config)
        yield socket


def finish(socket: ClientConnection) -> list[float]:
    """When each piece of audio came, up to the end of the utterance."""
    arrivals_s = []
    for frame in socket:
        if isinstance(frame, bytes):
            arrivals_s.append(time.perf_counter())
        elif (message := json.loads(frame))["type"] == "error":
            raise RuntimeError(message["message"])
        elif message["type"] == "session.done":
            return arrivals_s
    raise RuntimeError("the server closed the socket")


def time_sentence_s(socket: ClientConnection) -> tuple[float, float]:
    """To its first audio, and to its last."""
    began_s = time.perf_counter()
    send(socket, "input.text", text=SENTENCE)
    send(socket, "input.done")
    arrivals_s = finish(socket)
    return arrivals_s[0] - began_s, arrivals_s[-1] - began_s


def time_stock_s(voice: PiperVoice) -> float:
    began_s = time.perf_counter()
    next(iter(voice.synthesize(SENTENCE)))
    elapsed_s = time.perf_counter() - began_s
    time.sleep(0.3)  # its threads spin for a while, which would slow the next measurement
    return elapsed_s


@contextmanager
def maximal_frame(url: str, pattern: str, granularity: str) -> Iterator[None]:
    """Another client sends the largest legal frame, and takes its audio as fast as it comes."""
    room = MAX_MESSAGE_BYTES - len(json.dumps({"type": "input.text", "text": ""}))
    text = (pattern * room)[:room]
    with ThreadPoolExecutor(1) as thread, stream(url, granularity) as socket:
        reading = thread.submit(finish, socket)
        send(socket, "input.text", text=text)
        send(socket, "input.done")
        yield
        send(socket, "input.cancel")
        reading.result()
    time.sleep(0.5)  # for the step that was running


def worst_round_trip_s(socket: ClientConnection, during_s: float) -> float:
    worst_s, end_s = 0.0, time.perf_counter() + during_s
    while (began_s := time.perf_counter()) < end_s:
        send(socket, "input.done")
        finish(socket)
        worst_s = max(worst_s, time.perf_counter() - began_s)
        time.sleep(0.001)
    return worst_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--url", default="ws://127.0.0.1:8000")
    parser.add_argument("--tts", default=DEFAULT_TTS)
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    url, runs = arguments.url, range(arguments.runs)
    stock = PiperVoice.load(registry.download(ModelOptions(arguments.tts)))
    time_stock_s(stock)

    with stream(url) as socket:
        alternating = [(time_stock_s(stock), *time_sentence_s(socket)) for _ in runs]
        stock_s, first_s, whole_s = map(median, zip(*alternating, strict=True))
        with maximal_frame(url, f"{SENTENCE} ", "none"):
            beside_s = median(time_sentence_s(socket)[1] for _ in runs)
        delays_ms = {}
        for pattern in FRAME_PATTERNS:
            for granularity in ("none", "clause"):
                with maximal_frame(url, pattern, granularity):
                    worst_s = worst_round_trip_s(socket, during_s=0.5)
                delays_ms[f"{pattern!r} {granularity}"] = round(1000 * worst_s, 1)

    result = {
        "version": 1,
        "voice": arguments.tts,
        "cores": os.cpu_count(),
        "stock_first_audio_ms": round(1000 * stock_s),
        "first_audio_ms": round(1000 * first_s),
        "speed_up": round(stock_s / first_s, 2),
        "sentence_alone_ms": round(1000 * whole_s),
        "sentence_beside_huge_text_ms": round(1000 * beside_s),
        "slowdown": round(beside_s / whole_s, 2),
        "worst_round_trip_ms_beside_a_maximal_frame": delays_ms,
    }
    print(json.dumps(result, indent=1))
    goals = (
        stock_s / first_s >= MIN_SPEED_UP,
        beside_s / whole_s <= MAX_SLOWDOWN,
        max(delays_ms.values()) < MAX_DELAY_MS,
    )
    return 0 if all(goals) else 1


if __name__ == "__main__":
    sys.exit(main())
