"""Who may speak now. A passage takes all the memory that it can need before it begins."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from omni_duplex.core.priority import Priority
from omni_duplex.engine.cache.kv_cache import Ints, PageAllocator


class Slot(NamedTuple):
    number: int  # of its state in the stages
    pages: Ints  # of the Talker's cache


@dataclass
class _Share:
    free_slots: list[int]
    free_pages: int
    waiting: deque[asyncio.Event] = field(default_factory=deque)  # bounded by admission

    def wake_first(self) -> None:
        if self.waiting:
            self.waiting[0].set()


class Slots:
    """With two shares, sessions have one of their own and never wait behind background work."""

    def __init__(self, pool: PageAllocator, count: int, share_count: int) -> None:
        self._pool = pool
        self._count = count
        self._shares = [
            _Share(list(range(first, count, share_count)), pool.page_count // share_count)
            for first in range(share_count)
        ]

    def used_ratios(self) -> dict[str, float]:
        free_count = sum(len(share.free_slots) for share in self._shares)
        return {"tts_talker": self._pool.used_ratio, "tts_slots": 1 - free_count / self._count}

    @asynccontextmanager
    async def hold(self, tokens: int, priority: Priority) -> AsyncIterator[Slot]:
        """First come, first served."""
        share, turn = self._shares[priority % len(self._shares)], asyncio.Event()
        page_count = self._pool.pages_for(tokens)
        share.waiting.append(turn)
        try:
            while not (
                share.waiting[0] is turn and share.free_slots and share.free_pages >= page_count
            ):
                turn.clear()
                await turn.wait()
        finally:
            share.waiting.remove(turn)
            share.wake_first()
        slot = Slot(share.free_slots.pop(), self._pool.take(tokens))
        share.free_pages -= page_count
        try:
            yield slot
        finally:
            self._pool.give_back(slot.pages)
            share.free_pages += page_count
            share.free_slots.append(slot.number)
            share.wake_first()
