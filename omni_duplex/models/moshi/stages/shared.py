"""What a model's sessions share: the stages, the slots, and the turn to work on a prompt."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from omni_duplex.core.errors import Exhausted
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReferenceClip
from omni_duplex.engine.cache.kv_cache import Ints, PagePool
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.moshi import prompt
from omni_duplex.models.moshi.config import DELAYS, TEXT
from omni_duplex.models.moshi.networks import Networks
from omni_duplex.models.moshi.prompt import Prompt
from omni_duplex.models.moshi.stages.frame import FrameStage
from omni_duplex.models.moshi.stages.prefill import PrefillRequest, PrefillStage
from omni_duplex.models.moshi.tokens import Tokenizer
from omni_duplex.models.moshi.voices import clip_frames

_KEPT_CLIPS = 256  # each is a few kilobytes of ids
_CLIP_STEP_FRAMES = 8

_Result = TypeVar("_Result")


class Slot(NamedTuple):
    number: int  # of its streams in Mimi
    pages: Ints


class Stages:
    def __init__(
        self,
        scheduler: Scheduler,
        networks: Networks,
        pool: PagePool,
        context: int,
        max_sessions: int,
        tokenizer: Tokenizer,
        voices: Mapping[str, Prompt],
    ) -> None:
        self.scheduler = scheduler
        self.config = networks.temporal.config
        self.pool = pool
        self.context = context
        self.max_sessions = max_sessions
        self.tokenizer = tokenizer
        self.voices = voices
        self.frame = FrameStage(networks, pool, context, max_sessions)
        self._temporal = networks.temporal
        self._prefill = PrefillStage(networks.temporal, pool, context)
        self._free_slots = list(reversed(range(max_sessions)))
        self._clips: dict[str, Prompt] = {}  # by digest, least recently used first
        self._turns: WeakValueDictionary[Priority, asyncio.Lock] = WeakValueDictionary()

    def warm_up(self) -> None:
        self.frame.warm_up()
        if self.config.takes_prompt:
            self._prefill.warm_up()

    def take_slot(self) -> Slot:
        if not self._free_slots:
            raise Exhausted(f"All {self.max_sessions} sessions are in use. Try again shortly.")
        tokens = self.pool.page_count // self.max_sessions * self.pool.page_size
        return Slot(self._free_slots.pop(), self.pool.take(tokens))

    def release_slot(self, slot: Slot) -> None:
        self.pool.give_back(slot.pages)
        self._free_slots.append(slot.number)

    async def clone_voice(self, clip: ReferenceClip, slot: Slot, ticket: Ticket) -> Prompt:
        """It is encoded in the slot's own stream, which then begins again for the user."""
        if (voice := self._clips.pop(clip.digest, None)) is None:
            frames, codes = await asyncio.to_thread(clip_frames, clip.samples_24k), []
            for at in range(0, len(frames), _CLIP_STEP_FRAMES):
                step = partial(self.frame.encode, slot.number, at, frames[at:][:_CLIP_STEP_FRAMES])
                codes.append(await self._in_turn(partial(self.scheduler.call, step), ticket))
            voice = prompt.voice_of_codes(self.config, np.concatenate(codes))
        self._clips[clip.digest] = voice
        if len(self._clips) > _KEPT_CLIPS:
            del self._clips[next(iter(self._clips))]
        return voice

    async def prefill(self, given: Prompt, slot: Slot, ticket: Ticket) -> None:
        """All but its last position, which draws."""
        temporal, stage = self._temporal, self._prefill
        embedded = np.full((len(given.embedded), len(DELAYS)), temporal.zero_row, np.int32)
        embedded[:, TEXT] += 1 + np.array(given.embedded, np.int32)
        rows = np.concatenate([embedded, given.columns[:-1] + temporal.stream_starts])
        for at in range(0, len(rows), stage.max_tokens):
            request = PrefillRequest(slot.pages, at, rows[at:][: stage.max_tokens])
            await self._in_turn(partial(self.scheduler.submit, stage, request), ticket)

    async def _in_turn(
        self, submit: Callable[[Ticket], Awaitable[_Result]], ticket: Ticket
    ) -> _Result:
        """One step at a time: a round takes all that waits, and the calls' frames wait for it."""
        async with self._turns.setdefault(ticket.priority, asyncio.Lock()):
            return await submit(ticket.renewed())
