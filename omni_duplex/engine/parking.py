"""Caches that wait in pinned host memory, and come to the device only for their own step.

It suits a cache that is read once a second. The copies run on a thread and a queue of their own,
beside the batches, in the order asked for; so no page is written before it has been read out.
"""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_duplex.engine.pages import Ints, PagePool
from omni_duplex.engine.scheduler import Scheduler

_BLOCK_BYTES = 1 << 30  # torch rounds each pinned allocation up to a power of two


@dataclass
class Parked:
    tokens: Tensor  # [most tokens, 2 * layers, G * D], on the host
    saving: Future[None] | None = None


class Parking:
    def __init__(self, scheduler: Scheduler, pool: PagePool, caches: int, tokens: int) -> None:
        self._scheduler = scheduler
        self._platform = platform = scheduler.platform
        self._pool = pool
        self._by_slot = pool.memory.flatten(4).flatten(2, 3).flatten(0, 1)  # [2 layers, slots, G D]
        self._transit = self._by_slot.new_empty(tokens, len(self._by_slot), self._by_slot.shape[2])
        self._copier = ThreadPoolExecutor(1, "parking", initializer=platform.bind_thread)
        self._has_room = asyncio.Condition()
        self._returns: set[asyncio.Task[None]] = set()
        self._free: list[Tensor] = []
        while missing := caches - len(self._free):
            count = min(max(_BLOCK_BYTES // self._transit.nbytes, 1), missing)
            self._free += platform.pinned((count, *self._transit.shape), self._transit.dtype)

    def take(self) -> Parked:
        return Parked(self._free.pop())

    def give_back(self, parked: Parked) -> None:
        self._free.append(parked.tokens)

    @asynccontextmanager
    async def visit(self, parked: Parked, cached: int, added: int) -> AsyncIterator[Ints]:
        """Pages that hold the `cached` tokens. The caller's step adds more, and waits for it."""
        async with self._has_room:
            await self._has_room.wait_for(lambda: self._pool.has_room(cached + added))
            pages = self._pool.take(cached + added)
        try:
            if cached:
                await asyncio.wrap_future(self._copier.submit(self._load, parked, pages, cached))
            yield pages
        except BaseException:
            task = asyncio.create_task(self._return_when_idle(pages))
            self._returns.add(task)
            task.add_done_callback(self._returns.discard)
            raise
        parked.saving = self._copier.submit(self._save, parked, pages, cached, added)
        await self._return(pages)

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    async def _return_when_idle(self, pages: Ints) -> None:
        """An abandoned step may still be writing to them."""
        try:
            await self._scheduler.call(self._platform.synchronize, 0)
        finally:
            await self._return(pages)

    async def _return(self, pages: Ints) -> None:
        self._pool.give_back(pages)
        async with self._has_room:
            self._has_room.notify_all()

    @torch.inference_mode()
    def _load(self, parked: Parked, pages: Ints, count: int) -> None:
        if parked.saving:
            parked.saving.result()  # long done; this raises if it failed
        with self._platform.side_queue():
            transit = self._transit[:count].copy_(parked.tokens[:count], non_blocking=True)
            self._by_slot.index_copy_(1, self._slots(pages, 0, count), transit.transpose(0, 1))

    @torch.inference_mode()
    def _save(self, parked: Parked, pages: Ints, start: int, count: int) -> None:
        with self._platform.side_queue():
            added = self._by_slot.transpose(0, 1).index_select(0, self._slots(pages, start, count))
            parked.tokens[start : start + count].copy_(added, non_blocking=True)

    def _slots(self, pages: Ints, start: int, count: int) -> Tensor:
        return self._platform.upload(self._pool.slots(pages, start, count)).long()
