"""A reference clip as the Talker and the codec need it, worked out once for each clip."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReferenceClip
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.qwen3_tts.nn.codec_encoder import CodecEncoder
from omni_duplex.models.qwen3_tts.nn.speaker_encoder import SpeakerEncoder
from omni_duplex.models.qwen3_tts.prompt import Frame
from omni_duplex.models.qwen3_tts.slots import Slots
from omni_duplex.models.qwen3_tts.stages.codec import CodecRequest, CodecStage, CodecState

KEPT_VOICES = 32  # each as large as a slot of the codec


class ClonedVoice(NamedTuple):
    x_vector: Tensor | None = None  # [Talker width]
    # In context, the speech continues the clip: its frames, and the codec's state behind them.
    frames: Sequence[Frame] = ()
    codec_state: CodecState | None = None


class Cloning:
    def __init__(
        self,
        scheduler: Scheduler,
        speaker_encoder: SpeakerEncoder,
        codec_encoder: CodecEncoder,
        codec: CodecStage,
        slots: Slots,
    ) -> None:
        self._scheduler = scheduler
        self._speaker_encoder = speaker_encoder
        self._codec_encoder = codec_encoder
        self._codec = codec
        self._slots = slots
        self._kept: dict[tuple[str, bool], ClonedVoice] = {}  # least recently used first
        self._locks: WeakValueDictionary[tuple[str, Priority], asyncio.Lock] = WeakValueDictionary()

    async def voice(self, clip: ReferenceClip, in_context: bool, ticket: Ticket) -> ClonedVoice:
        """Requests of one priority share the work; a session never waits for a background one."""
        key = clip.digest, in_context
        async with self._locks.setdefault((clip.digest, ticket.priority), asyncio.Lock()):
            voice = self._kept.pop(key, None) or await self._clone(clip, in_context, ticket)
            self._kept[key] = voice
            if len(self._kept) > KEPT_VOICES:
                del self._kept[next(iter(self._kept))]
            return voice

    def warm_up(self) -> None:
        second = np.zeros(OUTPUT_RATE_HZ, np.float32)
        self._x_vector(second)
        self._frames(second)

    async def _clone(self, clip: ReferenceClip, in_context: bool, ticket: Ticket) -> ClonedVoice:
        call, codec = self._scheduler.call, self._codec
        x_vector = await call(partial(self._x_vector, clip.samples_24k), ticket)
        if not in_context:
            return ClonedVoice(x_vector)
        frames = await call(partial(self._frames, clip.samples_24k), ticket.not_overdue())
        async with self._slots.hold(0, ticket.priority) as slot:
            request = CodecRequest(slot.number, 0, frames)
            await codec.decode(self._scheduler, request, ticket.not_overdue())
            state = await call(partial(codec.copy_state, slot.number), ticket)
        return ClonedVoice(x_vector, frames, state)

    def _x_vector(self, samples: Samples) -> Tensor:
        return self._speaker_encoder(self._scheduler.platform.upload(samples))

    def _frames(self, samples: Samples) -> list[Frame]:
        frames: list[Frame] = self._codec_encoder(self._scheduler.platform.upload(samples)).tolist()
        return frames
