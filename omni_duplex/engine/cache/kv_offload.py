"""Caches that wait in pinned host memory, and come to the device only for their own step.

It suits a cache that is read once a frame. The copies run on a thread and a queue of their own,
beside the batches, in the order asked for; so no page is written before it has been read out.
A step that is known to be coming has its cache fetched just before it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine.cache.kv_cache import Ints, PagePool
from omni_duplex.engine.scheduler import Scheduler

_BLOCK_BYTES = 1 << 30  # torch rounds each pinned allocation up to a power of two
_BACKGROUND_SWAPS = 2  # at once: background work is throttled, so it holds its pages for long
_PREFETCH_LEAD_S, _PREFETCH_HOLD_S = 0.06, 0.25  # before a step is due, and in all
_PREFETCH_SHARE = 0.75  # of the pool: the rest is for steps that are really there


class _Loading(NamedTuple):
    pages: Ints
    copy: Future[None]


@dataclass
class HostCache:
    pages: Sequence[Tensor]  # on the host, in order
    saving: Future[None] | None = None
    prefetching: asyncio.Task[None] | None = None
    prefetched: _Loading | None = None


class KvOffload:
    def __init__(self, scheduler: Scheduler, pool: PagePool, caches: int, tokens: int) -> None:
        self._scheduler = scheduler
        self._platform = platform = scheduler.platform
        self._pool = pool
        self._copier = ThreadPoolExecutor(1, "kv-offload", initializer=platform.bind_thread)
        self._has_room = asyncio.Condition()
        self._background_swaps = asyncio.Semaphore(_BACKGROUND_SWAPS)
        self._returns: set[asyncio.Task[None]] = set()
        self._free: list[Sequence[Tensor]] = []
        page, page_count = pool.whole_pages[0], pool.pages_for(tokens)
        while missing := caches - len(self._free):
            count = min(max(_BLOCK_BYTES // (page_count * page.nbytes), 1), missing)
            block = platform.pinned((count, page_count, *page.shape), page.dtype)
            self._free += [cache.unbind() for cache in block]

    def take(self) -> HostCache:
        return HostCache(self._free.pop())

    def give_back(self, host_cache: HostCache) -> None:
        if host_cache.prefetching:
            host_cache.prefetching.cancel()
        self._free.append(host_cache.pages)

    def prefetch(
        self, host_cache: HostCache, cached_len: int, extend_len: int, due_s: float
    ) -> None:
        """Expect a `swap_in` of these lengths at `due_s`. It may come at any time, or never."""
        if cached_len:
            work = self._prefetch(host_cache, cached_len, extend_len, due_s)
            host_cache.prefetching = asyncio.create_task(work)

    @asynccontextmanager
    async def swap_in(
        self, host_cache: HostCache, cached_len: int, extend_len: int, priority: Priority
    ) -> AsyncIterator[Ints]:
        """Pages with the cached tokens, and room for the step that the caller awaits inside."""
        limit = self._background_swaps if priority is Priority.BACKGROUND else nullcontext()
        async with limit, self._swap_in(host_cache, cached_len, extend_len) as pages:
            yield pages

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    @asynccontextmanager
    async def _swap_in(
        self, host_cache: HostCache, cached_len: int, extend_len: int
    ) -> AsyncIterator[Ints]:
        pool = self._pool
        loading, host_cache.prefetched = host_cache.prefetched, None
        if host_cache.prefetching:
            host_cache.prefetching.cancel()
        if not loading:
            async with self._has_room:
                await self._has_room.wait_for(lambda: pool.has_room(cached_len + extend_len))
                loading = self._begin_loading(host_cache, cached_len, extend_len)
        pages = loading.pages
        try:
            if loading.copy.done():
                loading.copy.result()
            else:
                await asyncio.wrap_future(loading.copy)
            yield pages
        except BaseException:
            task = asyncio.create_task(self._return_when_idle(pages))
            self._returns.add(task)
            task.add_done_callback(self._returns.discard)
            raise
        changed = slice(cached_len // pool.page_size, len(pages))
        saved = host_cache.pages[changed], self._on_device(pages[changed])
        host_cache.saving = self._copier.submit(self._platform.copy_aside, *saved, wait=False)
        await self._return(pages)

    async def _prefetch(
        self, host_cache: HostCache, cached_len: int, extend_len: int, due_s: float
    ) -> None:
        await asyncio.sleep(due_s - _PREFETCH_LEAD_S - time.monotonic())
        used_count = self._pool.used_count + self._pool.pages_for(cached_len + extend_len)
        if used_count > _PREFETCH_SHARE * self._pool.page_count:
            return
        loading = host_cache.prefetched = self._begin_loading(host_cache, cached_len, extend_len)
        try:
            await asyncio.sleep(_PREFETCH_HOLD_S)
        finally:
            if host_cache.prefetched is loading:  # no step has claimed it
                host_cache.prefetched = None
                await self._return(loading.pages)

    def _begin_loading(self, host_cache: HostCache, cached_len: int, extend_len: int) -> _Loading:
        pages = self._pool.take(cached_len + extend_len)
        # Even with nothing to load: the pages' last user may not have been saved yet.
        held = self._on_device(pages[: self._pool.pages_for(cached_len)])
        return _Loading(pages, self._copier.submit(self._load, host_cache, held))

    def _on_device(self, pages: Ints) -> list[Tensor]:
        return [self._pool.whole_pages[page] for page in pages.tolist()]

    def _load(self, host_cache: HostCache, targets: Sequence[Tensor]) -> None:
        if host_cache.saving:
            host_cache.saving.result()  # long done; this raises if it failed
        self._platform.copy_aside(targets, host_cache.pages[: len(targets)], wait=True)

    async def _return_when_idle(self, pages: Ints) -> None:
        """An abandoned step may still be writing to them."""
        try:
            await self._scheduler.call(self._platform.synchronize, Ticket.issue(Priority.SESSION))
        finally:
            await self._return(pages)

    async def _return(self, pages: Ints) -> None:
        self._pool.give_back(pages)
        async with self._has_room:
            self._has_room.notify_all()
