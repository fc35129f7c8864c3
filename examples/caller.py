"""A caller made of WAV files. It stands in for the microphone and speaker of the other examples.

It says its first clip, and each later one over the answer to the one before. Audio is 16-bit mono
at 24 kHz, as `omni-duplex speak` writes it, and moves at the pace of a real call.
"""

import argparse
import asyncio
import time
import wave
from collections.abc import AsyncIterator, Iterator

RATE_HZ = 24_000
BYTES_PER_S = 2 * RATE_HZ
FRAME_BYTES = BYTES_PER_S // 50
INSTRUCTIONS = "You are a friendly voice assistant."


def command_line(description: str, inputs: str = "WAV") -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("inputs", nargs="+", metavar=inputs, help="each interrupts the last")
    parser.add_argument("-o", "--output", default="heard.wav")
    parser.add_argument("--url", default="ws://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--max-tokens", type=int, default=200, help="of one answer")
    parser.add_argument("--quiet-s", type=float, default=3, help="silence that ends the call")
    return parser


def frames_of(audio: bytes) -> list[bytes]:
    return [audio[at : at + FRAME_BYTES] for at in range(0, len(audio), FRAME_BYTES)]


class Caller:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._heard = bytearray()
        self._heard_until_s = 0.0
        self._speech_s = self._speech_until_s = 0.0  # Live's audio goes on between answers

    async def microphone(self) -> AsyncIterator[bytes]:
        """Frames of 20 ms, until the last answer is over."""
        due_s = time.monotonic()
        for frame in self._script():
            yield frame.ljust(FRAME_BYTES, b"\0")
            due_s += FRAME_BYTES / BYTES_PER_S
            await asyncio.sleep(due_s - time.monotonic())

    def record(self, audio: bytes) -> None:
        self._heard += audio
        now_s = time.monotonic()
        is_gapless = now_s < self._heard_until_s + 0.1
        begins_s = self._heard_until_s if is_gapless else now_s
        self._heard_until_s = begins_s + len(audio) / BYTES_PER_S
        if any(audio):
            self._speech_s += len(audio) / BYTES_PER_S
            self._speech_until_s = self._heard_until_s

    async def hear(self, audio: bytes) -> None:
        """Returns when the audio has been played."""
        self.record(audio)
        await asyncio.sleep(self._heard_until_s - time.monotonic())

    async def await_answer(self) -> None:
        for _ in self._silence_until_answer():
            await asyncio.sleep(FRAME_BYTES / BYTES_PER_S)

    @property
    def heard_s(self) -> float:
        return len(self._heard) / BYTES_PER_S

    def save(self) -> None:
        with wave.open(self._arguments.output, "wb") as file:
            file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
            file.writeframes(self._heard)

    def _script(self) -> Iterator[bytes]:
        for clip in [_read(path) for path in self._arguments.inputs]:
            yield from frames_of(clip)
            yield from self._silence_until_answer()
        while time.monotonic() < self._speech_until_s + self._arguments.quiet_s:
            yield b""

    def _silence_until_answer(self) -> Iterator[bytes]:
        before_s, asked_s = self._speech_s, time.monotonic()
        while self._speech_s < before_s + 0.2:
            if time.monotonic() > asked_s + 60:
                raise TimeoutError("No answer came within a minute.")
            yield b""


def _read(path: str) -> bytes:
    with wave.open(path) as file:
        if file.getparams()[:3] != (1, 2, RATE_HZ):
            raise ValueError(f"{path} must be 16-bit mono at {RATE_HZ} Hz.")
        return file.readframes(file.getnframes())
