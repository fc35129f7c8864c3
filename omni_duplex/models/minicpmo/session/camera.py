"""A session's images. Each is decoded as it arrives, and attached to the frame that it came in."""

import asyncio
from typing import NamedTuple

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import InputRejected
from omni_duplex.models.minicpmo.session.context import SEGMENT_SHARE
from omni_duplex.models.minicpmo.stages.images import Tile, count_tiles, cut_tiles
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.runtime.frame_queue import Frame, FrameQueue
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.tasks import Tasks

MAX_IMAGES_PER_UNIT = 2
MAX_PENDING_TILES = 128  # 0.6 MB each


class _Image(NamedTuple):
    tile_count: int
    tiles: asyncio.Task[list[Tile]]  # none if the file is damaged


class Camera:
    def __init__(self, stages: Stages, max_pixels: int, outputs: OutputQueue, tasks: Tasks) -> None:
        self._vision = stages.config.vision
        self._max_unit_tiles = int(stages.max_context * SEGMENT_SHARE) // (self._vision.queries + 2)
        self._max_pixels = max_pixels
        self._outputs = outputs
        self._tasks = tasks
        self._decoding = asyncio.Lock()
        self._undecoded_tiles = 0  # also of frames that were cleared

    def attach(self, heard: Heard, frames: FrameQueue) -> None:
        slices = heard.max_slices or (1,) * len(heard.frames)
        counts = [
            count_tiles(size, most, self._vision, self._max_pixels)
            for size, most in zip(heard.frame_sizes, slices, strict=True)
        ]
        in_unit = [image.tile_count for image in frames.open_frame.attachments] + counts
        if len(in_unit) > MAX_IMAGES_PER_UNIT or sum(in_unit) > self._max_unit_tiles:
            raise Refused(
                "too_many_frames",
                f"One second of audio takes at most {MAX_IMAGES_PER_UNIT} frames, with "
                f"{self._max_unit_tiles} overviews and slices in all. This append was not added.",
                "video_frames",
            )
        queued = sum(image.tile_count for frame in frames for image in frame.attachments)
        if max(queued, self._undecoded_tiles) + sum(counts) > MAX_PENDING_TILES:
            message = (
                f"At most {MAX_PENDING_TILES} images can wait for the model. "
                "This input was not added: send more slowly."
            )
            raise Refused("input_audio_buffer_full", message, "audio")
        for file, most, count in zip(heard.frames, slices, counts, strict=True):
            self._undecoded_tiles += count
            tiles = self._tasks.spawn(self._decode(file, most, count))
            frames.open_frame.attachments.append(_Image(count, tiles))

    @staticmethod
    async def images_of(frame: Frame) -> list[list[Tile]]:
        """Each image as its overview, then its slices."""
        return [tiles for image in frame.attachments if (tiles := await image.tiles)]

    async def _decode(self, file: bytes, max_slices: int, tile_count: int) -> list[Tile]:
        try:
            async with self._decoding:
                return await asyncio.to_thread(cut_tiles, file, max_slices, self._vision)
        except Refused as refusal:
            await self._outputs.put(InputRejected(refusal.code, refusal.message, refusal.param))
            return []
        finally:
            self._undecoded_tiles -= tile_count
