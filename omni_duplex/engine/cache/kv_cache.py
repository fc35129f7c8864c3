"""Paged key/value caches, and the layout of a batch within one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import SCRATCH_PAGE, HostLengths, LayerCache

Ints: TypeAlias = NDArray[np.int32]


def round_to_pages(tokens: int, page_size: int) -> int:
    """The room, in tokens, that `tokens` take in whole pages."""
    return tokens + -tokens % page_size


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype.itemsize


class PageAllocator:
    """Hands out page numbers. Used on the event loop only; work items carry the numbers."""

    def __init__(self, page_count: int, page_size: int, spacing: int = 1) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._free = list(range(page_count * spacing, SCRATCH_PAGE, -spacing))

    @property
    def used_count(self) -> int:
        return self.page_count - len(self._free)

    @property
    def used_ratio(self) -> float:
        return self.used_count / self.page_count

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def has_room(self, tokens: int) -> bool:
        return self.pages_for(tokens) <= len(self._free)

    def take(self, tokens: int) -> Ints:
        """Pages for `tokens` tokens. The caller has checked `has_room`."""
        return np.array([self._free.pop() for _ in range(self.pages_for(tokens))], np.int32)

    def give_back(self, pages: Ints) -> None:
        self._free.extend(pages[::-1].tolist())


class PagePool(PageAllocator):
    def __init__(
        self, shape: CacheShape, tokens: int, platform: Platform, *, movable: bool = False
    ) -> None:
        """With `movable`, each page is one block for all layers, listed in `whole_pages`."""
        parts, count = 2 * shape.layers, -(-tokens // platform.page_size)
        super().__init__(count, platform.page_size, spacing=parts if movable else 1)
        page = (self.page_size, shape.kv_heads, shape.head_size)
        # Left untouched, so that a CPU commits only the pages that are used.
        memory = torch.empty(parts * (count + 1), *page, dtype=shape.dtype, device=platform.device)
        self.whole_pages: dict[int, Tensor] = {}
        if movable:
            # Layers overlap, each shifted to its own part of the first block. The page numbers
            # are spaced to step over the other parts.
            views = [memory[part : part + count * parts + 1] for part in range(parts)]
            self.whole_pages = {at: memory[at : at + parts] for at in range(0, len(memory), parts)}
        else:
            views = list(memory.chunk(parts))
        for view in views:
            view[SCRATCH_PAGE].zero_()
        self.layers = list(map(LayerCache, views[::2], views[1::2]))

    def slots(self, pages: Ints, start: int, count: int) -> Ints:
        positions = np.arange(start, start + count, dtype=np.int32)
        return pages[positions // self.page_size] * self.page_size + positions % self.page_size

    def batch_metadata(
        self, rows: Sequence["Row"], shape: "BatchShape", *, causal: bool
    ) -> "BatchMetadata":
        metadata = BatchMetadata.empty(shape, causal=causal)
        # The device waits while this runs, so only the pages are written row by row.
        starts, counts = np.zeros((2, shape.rows), np.int32)
        starts[: len(rows)] = [row.cached_len for row in rows]
        counts[: len(rows)] = [row.extend_len for row in rows]
        for index, row in enumerate(rows):
            metadata.page_table[index, : len(row.pages)] = row.pages[: shape.pages]
        metadata.query_starts[1:] = counts.cumsum()
        metadata.kv_lengths[:] = starts + counts
        owners = np.arange(shape.rows).repeat(counts)  # each token's row
        positions = np.arange(len(owners)) + (starts - metadata.query_starts[:-1])[owners]
        pages = metadata.page_table[owners, positions // self.page_size]
        metadata.positions[: len(owners)] = positions
        metadata.slots[: len(owners)] = pages * self.page_size + positions % self.page_size
        return metadata


class Row(NamedTuple):
    """`extend_len` new tokens behind the `cached_len` that a sequence has in `pages`."""

    pages: Ints
    cached_len: int
    extend_len: int


class BatchShape(NamedTuple):
    """A batch's sizes, padding included."""

    rows: int
    tokens: int
    max_queries: int
    pages: int


@dataclass(frozen=True)
class BatchMetadata:
    """An `AttentionPlan` while it is still on the host."""

    query_starts: Ints
    kv_lengths: Ints
    page_table: Ints
    slots: Ints
    positions: Ints
    causal: bool
    max_queries: int

    @classmethod
    def empty(cls, shape: BatchShape, *, causal: bool) -> "BatchMetadata":
        """All padding."""
        sizes = (shape.rows + 1, shape.rows, (shape.rows, shape.pages), shape.tokens, shape.tokens)
        starts, lengths, table, slots, positions = (np.zeros(size, np.int32) for size in sizes)
        return cls(starts, lengths, table, slots, positions, causal, shape.max_queries)

    @property
    def arrays(self) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        return self.query_starts, self.kv_lengths, self.page_table, self.slots, self.positions

    @property
    def host_lengths(self) -> HostLengths:
        return HostLengths(np.diff(self.query_starts).tolist(), self.kv_lengths.tolist())
