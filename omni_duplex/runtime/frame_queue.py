"""A duplex session's input, cut into frames as it arrives, in order with its messages."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import Message
from omni_duplex.core.model import Heard
from omni_duplex.core.pcm import Samples, silence
from omni_duplex.runtime.input_pipeline import InputPipeline

MAX_PENDING_MESSAGES = 1024
_FRESH_S = 0.25
# Without turn detection, only a whole frame's speech matters. So most of it is scanned as one
# piece, and the rest as it comes, which leaves little to wait for at the frame's end.
_SCANNED_AT_ONCE_SHARE = 0.75


@dataclass(eq=False)
class Frame:
    samples: Samples
    arrived_s: float = field(default_factory=lambda: time.monotonic())  # of its last sample
    force_listen: bool = False
    is_speech: bool = False  # so far: `has_speech` waits for the detector
    attachments: list[Any] = field(default_factory=list)  # the model's own, such as images
    _unscanned_pieces: int = 0
    _is_scanned: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_scanned(self) -> bool:
        return not self._unscanned_pieces

    async def has_speech(self) -> bool:
        """Ask late: the model can encode the frame while the detector reads it."""
        if not self.is_scanned:
            await self._is_scanned.wait()
        return self.is_speech

    def expect_scan(self, hint: bool | None) -> Callable[[bool], None]:
        self._unscanned_pieces += 1
        self._is_scanned.clear()
        return partial(self._note_scan, hint)

    def _note_scan(self, hint: bool | None, has_speech: bool) -> None:
        self.is_speech |= has_speech if hint is None else hint
        self._unscanned_pieces -= 1
        if not self._unscanned_pieces:
            self._is_scanned.set()


@dataclass(frozen=True)
class Start:
    """Everything before this is what the response answers."""

    response_id: str


Work: TypeAlias = Frame | Message | Start


def _is_older(work: Work, than: Frame, by_s: float) -> bool:
    return isinstance(work, Frame) and than.arrived_s - work.arrived_s > by_s


class FrameQueue:
    """Its bounds are read off what it holds, so there is nothing to give back."""

    def __init__(self, pipeline: InputPipeline, frame_samples: int) -> None:
        self.open_frame = Frame(silence(frame_samples))
        self._pipeline = pipeline
        self._frame_samples = frame_samples
        self._filled = self._scanned = 0  # samples of the open frame
        self._speech_hint: bool | None = None  # of those that are still to be scanned
        self._work: deque[Work] = deque()
        self._frame_count = 0

    def __iter__(self) -> Iterator[Frame]:
        yield from (each for each in self._work if isinstance(each, Frame))
        yield self.open_frame

    def check_room(self, samples: int) -> None:
        self._pipeline.check_room(samples, self._frame_count * self._frame_samples + self._filled)

    def check_room_for_messages(self, count: int) -> None:
        if len(self._work) - self._frame_count + count > MAX_PENDING_MESSAGES:
            raise Refused("input_queue_full", "Too many messages are waiting for the model.")

    def add_audio(self, heard: Heard) -> None:
        size, samples = self._frame_samples, heard.samples
        self.open_frame.force_listen |= heard.force_listen
        self.open_frame.is_speech |= bool(heard.is_speech)
        if heard.is_speech != self._speech_hint:
            self.scan()
            self._speech_hint = heard.is_speech
        while len(samples):
            # Cut at the frame's end first, so that speech marks only the frames that hold it.
            piece, samples = samples[: size - self._filled], samples[size - self._filled :]
            frame = self.open_frame
            frame.force_listen |= heard.force_listen
            frame.samples[self._filled : self._filled + len(piece)] = piece
            self._pipeline.store(piece)
            self._filled += len(piece)
            if self._filled == size:
                self.end_frame()
        if self._pipeline.settings.turn_detection or self._filled >= _SCANNED_AT_ONCE_SHARE * size:
            self.scan()

    def scan(self) -> None:
        """Give the detector all that it has not had of the open frame."""
        frame = self.open_frame
        if len(piece := frame.samples[self._scanned : self._filled]):
            self._pipeline.scan(piece, frame.expect_scan(self._speech_hint))
        self._scanned = self._filled

    def add_clip(self, samples: Samples) -> None:
        """Audio that came whole. It is no part of the stream, so the detector does not read it."""
        padded = np.pad(samples, (0, -len(samples) % self._frame_samples))
        for each in padded.reshape(-1, self._frame_samples):
            self._put(Frame(each, force_listen=True, is_speech=True))

    def add(self, work: Message | Start) -> None:
        self._put(work)

    def end_frame(self, keep: bool = True) -> None:
        """Pad the open frame with silence, or drop it."""
        self.scan()
        frame = self.open_frame
        if keep and (self._filled or frame.attachments):
            frame.arrived_s = time.monotonic()
            self._put(frame)
        self.open_frame = Frame(silence(self._frame_samples))
        self._filled = self._scanned = 0

    def take(self) -> Work | None:
        work = self._work.popleft() if self._work else None
        self._frame_count -= isinstance(work, Frame)
        return work

    def skip_stale(self, max_lag_s: float) -> int:
        """Once the oldest frame arrived so long before the newest, drop all but the fresh ones.

        Audio that came all at once is thus heard whole. Returns the number dropped.
        """
        work, skipped = self._work, 0
        if work and isinstance(newest := work[-1], Frame) and _is_older(work[0], newest, max_lag_s):
            while _is_older(work[0], newest, _FRESH_S):
                self.take()
                skipped += 1
        return skipped

    def _put(self, work: Work) -> None:
        self._work.append(work)
        self._frame_count += isinstance(work, Frame)
