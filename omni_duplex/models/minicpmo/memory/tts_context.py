"""Thinker pages for the passages of text to speech, first come, first served.

Passages in one voice begin alike, so the first pages of a recent one are kept for the next.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import numpy as np

from omni_duplex.engine.cache.kv_cache import Ints, PageAllocator

_PREFIX_TOKENS = 384  # holds the system message with the longest voice


class TtsContext:
    def __init__(self, pages: Ints, page_size: int) -> None:
        self.lock = asyncio.Lock()  # held by the first in line
        self._prefix_pages, self._pages = np.split(pages, [_PREFIX_TOKENS // page_size])
        self._places = PageAllocator(len(self._pages), page_size)  # in `_pages`, from 1
        self._has_room = asyncio.Event()
        self._prefix_key: str | None = None  # None while the pages hold nothing whole
        self._prefix_users = 0

    @asynccontextmanager
    async def hold(
        self, tokens: int, prefix_key: str, prefix_len: int
    ) -> AsyncIterator[tuple[Ints, int]]:
        """Pages, and how many tokens they have cached. The block must feed all the others.

        All passages with one `prefix_key` must have the same first `prefix_len` tokens.
        """
        size = self._places.page_size
        with self._prefix(prefix_key, prefix_len // size) as (shared, is_cached):
            own_tokens = tokens - len(shared) * size
            async with self.lock:
                while not self._places.has_room(own_tokens):
                    self._has_room.clear()
                    await self._has_room.wait()
                places = self._places.take(own_tokens)
            try:
                pages = np.concatenate([shared, self._pages[places - 1]])
                yield pages, len(shared) * size * is_cached
            finally:
                self._places.give_back(places)
                self._has_room.set()

    @contextmanager
    def _prefix(self, key: str, page_count: int) -> Iterator[tuple[Ints, bool]]:
        is_cached = key == self._prefix_key
        if self._prefix_users and not is_cached:
            yield self._prefix_pages[:0], False
            return
        self._prefix_users += 1
        self._prefix_key = key if is_cached else None
        try:
            yield self._prefix_pages[:page_count], is_cached
            self._prefix_key = key
        finally:
            self._prefix_users -= 1
