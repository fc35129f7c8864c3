"""A duplex Model with no weights and known faults, for checking what the benchmarks measure."""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from omni_duplex.core.errors import Exhausted, SpeechCutShort
from omni_duplex.core.items import new_id
from omni_duplex.core.model import Capabilities, SpeechChunk, Usage
from omni_duplex.core.outputs import Audio, Ended, Ending, Started, Text, UnitEnded
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.settings import ReadAloud
from tests.support.scripted import INPUT_RATE_HZ, Double

PEAK_BYTES = 12_345_000_000


def tone(duration_s, level=0.3):
    return (level * np.sin(np.arange(round(duration_s * OUTPUT_RATE_HZ)) / 10)).astype(np.float32)


def reading_of(text):
    """Half a second of tone; silence for a text with the word `mute`."""
    return tone(0.5, 0 if "mute" in text else 0.3)


@dataclass
class UnitModel(Double):
    max_sessions: int = 200
    delay_s: float = 0  # before each unit's output
    name: str = "units"
    capabilities: Capabilities = field(
        default=Capabilities(
            decides_to_listen=True, clones_voices=True, sees_frames=True, follows_scripts=True
        )
    )
    voices: tuple = ("default",)
    healthy: bool = True
    opened: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    def usage(self):
        return Usage({}, {}, PEAK_BYTES)

    async def open(self, settings):
        if sum(not each.closed for each in self.opened) >= self.max_sessions:
            raise Exhausted("The server is full.")
        self.opened.append(UnitConversation(settings, self.delay_s))
        return self.opened[-1]

    async def speak(self, request, ticket):
        self.requests.append(request)
        yield SpeechChunk(reading_of(request.text.text))
        if "runaway" in request.text.text:
            raise SpeechCutShort


class UnitConversation:
    rate_hz, is_duplex = INPUT_RATE_HZ, True

    def __init__(self, settings, delay_s):
        self.settings = settings
        self.heard = []
        self.closed = False
        self._delay_s = delay_s
        self._samples = 0
        self._response_id = None
        self._outputs = asyncio.Queue()

    def hear(self, heard):
        if not self.heard and isinstance(self.settings.opening, ReadAloud):
            self._emit(self._read(new_id("resp"), self.settings.opening.text, is_asked=False))
        self.heard.append(heard)
        self._samples += len(heard.samples)
        if self.settings.model_options.script and self._samples % INPUT_RATE_HZ == 0:
            self._emit(self._unit(self._samples // INPUT_RATE_HZ - 1))

    def _emit(self, outputs):
        outputs = list(outputs)
        asyncio.get_running_loop().call_later(
            self._delay_s, lambda: [self._outputs.put_nowait(each) for each in outputs]
        )

    def respond(self, request):
        self._emit(self._read(request.response_id, request.items[-1].text, is_asked=True))

    def _read(self, response_id, text, is_asked):
        if not is_asked:
            yield Started(response_id)
        if "fail" in text:
            yield Ended(response_id, Ending.FAILED, "The model failed on purpose.")
            return
        yield from (Text(response_id, f"{word} ") for word in text.split())
        yield Audio(response_id, reading_of(text))
        yield Ended(response_id, output_tokens=len(text.split()))

    def _unit(self, index):
        unit = self.settings.model_options.script.unit(index)
        speaks, ends = bool(unit.tokens), unit.ends_turn
        if speaks:
            is_first = self._response_id is None
            if is_first:
                self._response_id = new_id("resp")
                yield Started(self._response_id)
            if unit.codes >= 5:  # as MiniCPM-o, which also holds 160 ms back
                yield Audio(self._response_id, tone(unit.codes / 25 - 0.16 * is_first))
        if ends:
            yield Ended(self._response_id)
            self._response_id = None
        yield UnitEnded(index, not speaks, "", ends, self._delay_s)

    async def next_output(self):
        return await self._outputs.get()

    async def close(self):
        self.closed = True

    def _ignore(self, *_):
        pass

    configure = discard = commit = add_clip = flush = clear = tell = cancel = _ignore
