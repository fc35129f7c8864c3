"""A session's input on its way to the model: scanned for speech and cut into one-second units.

It runs ahead of the model, so a slow unit never delays a barge-in.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import InputRejected
from omni_duplex.core.pcm import INPUT_RATE_HZ, Samples, silence
from omni_duplex.core.settings import TurnDetection
from omni_duplex.models.minicpmo.session.context import SEGMENT_SHARE
from omni_duplex.models.minicpmo.session.dialogue import Unit
from omni_duplex.models.minicpmo.stages import images
from omni_duplex.models.minicpmo.stages.audio_encoder import UNIT_SAMPLES
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.vad import VadStream

MAX_FRAMES_PER_UNIT = 2
MAX_PENDING_TILES = 128  # 0.6 MB each
MAX_PENDING_ENTRIES = 65_536
MAX_PENDING_NOTES = 1024


@dataclass(frozen=True)
class Typed:
    role: str
    text: str


@dataclass(frozen=True)
class Start:
    """Everything before this is what the response answers."""

    response_id: str


Work: TypeAlias = Unit | Typed | Start


class _Partial(Enum):
    """What to do with an unfinished unit."""

    END_INPUT = auto()
    PAD = auto()
    DISCARD = auto()


@dataclass(frozen=True)
class _Append:
    heard: Heard
    arrived_s: float
    tiles: int


class FrameQueue:
    """Entries become `work` in the order given."""

    def __init__(
        self,
        stages: Stages,
        options: ModelOptions,
        vad: VadStream,
        outputs_queue: OutputQueue,
        on_work: Callable[[], None],
    ) -> None:
        self.detection: TurnDetection | None = None
        self._work: deque[Work] = deque()
        self._vision = stages.config.vision
        self._max_unit_tiles = int(stages.max_context * SEGMENT_SHARE) // (self._vision.queries + 2)
        self._options = options
        self._vad = vad
        self._outputs = outputs_queue
        self._on_work = on_work
        self._entries: deque[_Append | Work | _Partial] = deque()
        self._has_entry = asyncio.Event()
        # Counted on acceptance, so that a refusal is immediate:
        self._pending_samples = self._pending_tiles = self._pending_notes = 0
        self._accepted_samples = self._accepted_frames = self._accepted_tiles = 0  # in this unit
        # The unit being filled:
        self._unit = Unit(silence(UNIT_SAMPLES), 0)
        self._filled = 0

    def add_audio(self, heard: Heard) -> None:
        slices = heard.max_slices or (1,) * len(heard.frames)
        tiles = sum(
            images.count_tiles(size, count, self._vision, self._options.max_image_pixels)
            for size, count in zip(heard.frame_sizes, slices, strict=True)
        )
        frames_in_unit = self._accepted_frames + len(heard.frames)
        if (
            frames_in_unit > MAX_FRAMES_PER_UNIT
            or self._accepted_tiles + tiles > self._max_unit_tiles
        ):
            raise Refused(
                "too_many_frames",
                f"One second of audio takes at most {MAX_FRAMES_PER_UNIT} frames, with "
                f"{self._max_unit_tiles} overviews and slices in all. This append was not added.",
                "video_frames",
            )
        self._admit(len(heard.samples), tiles)
        self._accepted_samples += len(heard.samples)
        self._accepted_frames, self._accepted_tiles = frames_in_unit, self._accepted_tiles + tiles
        if self._accepted_samples >= UNIT_SAMPLES:
            self._begin_count(self._accepted_samples % UNIT_SAMPLES)
        self._put(_Append(heard, time.monotonic(), tiles))

    def add_clip(self, samples: Samples) -> None:
        """Audio that came whole. It is no part of the stream, so the detector does not read it."""
        padded = np.pad(samples, (0, -len(samples) % UNIT_SAMPLES))
        self._admit(len(padded), 0)
        for second in padded.reshape(-1, UNIT_SAMPLES):
            self._put(Unit(second, time.monotonic(), has_speech=True, force_listen=True))

    def check_room_for_notes(self, count: int) -> None:
        if self._pending_notes + count > MAX_PENDING_NOTES:
            raise Refused("input_queue_full", "Too many messages are waiting for the model.")

    def add_note(self, note: Typed | Start) -> None:
        self.check_room_for_notes(1)
        self._pending_notes += 1
        self._put(note)
        if isinstance(note, Start):
            self._end_partial(_Partial.PAD)

    def flush(self) -> None:
        self._end_partial(_Partial.END_INPUT)

    def clear(self) -> None:
        self._end_partial(_Partial.DISCARD)

    def take(self) -> Work | None:
        work = self._work.popleft() if self._work else None
        if isinstance(work, Unit):
            self._pending_samples -= UNIT_SAMPLES
            self._pending_tiles -= sum(map(len, work.frames))
        elif work is not None:
            self._pending_notes -= 1
        return work

    async def run(self) -> None:
        while True:
            while not self._entries:
                self._has_entry.clear()
                await self._has_entry.wait()
            match entry := self._entries.popleft():
                case _Append():
                    await self._read(entry)
                case _Partial():
                    self._finish_partial(entry)
                case _:
                    self._work.append(entry)
            if self._work:
                self._on_work()

    def _admit(self, samples: int, tiles: int) -> None:
        limit_s = self._options.max_pending_input_s
        if (
            self._pending_samples + samples > limit_s * INPUT_RATE_HZ
            or self._pending_tiles + tiles > MAX_PENDING_TILES
            or len(self._entries) >= MAX_PENDING_ENTRIES
        ):
            raise Refused(
                "input_audio_buffer_full",
                f"At most {limit_s:g} s of audio and {MAX_PENDING_TILES} images can wait for the "
                "model. This input was not added: send more slowly.",
                "audio",
            )
        self._pending_samples += samples
        self._pending_tiles += tiles

    def _put(self, entry: _Append | Work | _Partial) -> None:
        self._entries.append(entry)
        self._has_entry.set()

    def _begin_count(self, samples: int) -> None:
        self._accepted_samples, self._accepted_frames, self._accepted_tiles = samples, 0, 0

    def _end_partial(self, how: _Partial) -> None:
        self._begin_count(0)
        if not self._entries or self._entries[-1] is not how:
            self._put(how)

    def _finish_partial(self, how: _Partial) -> None:
        if how is not _Partial.PAD:
            self._vad.reset()
        if not (self._filled or self._unit.frames):
            return
        self._pending_samples += UNIT_SAMPLES - self._filled  # its padding
        self._finish_unit(time.monotonic())
        if how is _Partial.DISCARD:
            self._work.rotate()
            self.take()

    async def _read(self, append: _Append) -> None:
        heard = append.heard
        await self._look(append)
        # Cut at unit boundaries first, so that speech marks only the units that hold it.
        cuts = range(UNIT_SAMPLES - self._filled, len(heard.samples), UNIT_SAMPLES)
        for piece in np.split(heard.samples, cuts):
            unit = self._unit
            unit.force_listen |= heard.force_listen
            unit.samples[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            if self._filled == UNIT_SAMPLES:  # the model encodes it while the detector reads
                unit.is_scanned = asyncio.Event()
                self._finish_unit(append.arrived_s)
                self._on_work()
            try:
                scan = await self._vad.scan(piece, self.detection)
                unit.has_speech |= scan.has_speech if heard.is_speech is None else heard.is_speech
            finally:
                if unit.is_scanned:
                    unit.is_scanned.set()
            for output in scan.outputs:
                await self._outputs.put(output)

    async def _look(self, append: _Append) -> None:
        heard, unused = append.heard, append.tiles
        for index, frame in enumerate(heard.frames):
            slices = heard.max_slices[index] if heard.max_slices else 1
            try:
                tiles = await asyncio.to_thread(images.cut_tiles, frame, slices, self._vision)
            except Refused as refusal:
                await self._outputs.put(InputRejected(refusal.code, refusal.message, refusal.param))
                continue
            self._unit.frames = [*self._unit.frames, tiles]
            unused -= len(tiles)
        self._pending_tiles -= unused

    def _finish_unit(self, arrived_s: float) -> None:
        self._unit.arrived_s = arrived_s
        self._work.append(self._unit)
        self._unit, self._filled = Unit(silence(UNIT_SAMPLES), 0), 0
