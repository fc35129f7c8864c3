"""A small decoder's passes within one frame, each of which draws one of the frame's codes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.platforms.operands import AttentionPlan, HostLengths, LayerCache, Rotation


class FrameDecoding:
    """The cache lasts one frame, so row i of a batch always has page i, and the plans are fixed."""

    def __init__(
        self, decoder: Decoder, counts: Sequence[int], max_rows: int, *, rotates: bool
    ) -> None:
        """`counts` are the tokens that each pass adds to a row."""
        self._platform, shape, size = decoder.platform, decoder.cache_shape, sum(counts)
        pages = max_rows, size, shape.kv_heads, shape.head_size
        empty = partial(torch.empty, pages, dtype=shape.dtype, device=self._platform.device)
        self._caches = [LayerCache(empty(), empty()) for _ in range(shape.layers)]
        self._passes: list[tuple[AttentionPlan, Rotation]] = []
        for count, end in zip(counts, np.cumsum(counts), strict=True):
            rows, positions = np.arange(max_rows), np.arange(end - count, end)
            batch = BatchShape(max_rows, max_rows * count, count, 1)
            metadata = BatchMetadata.empty(batch, causal=True)
            metadata.query_starts[1:] = count * (rows + 1)
            metadata.kv_lengths[:] = end
            metadata.page_table[:, 0] = rows
            metadata.slots[:] = (size * rows[:, None] + positions).ravel()
            metadata.positions[:] = np.tile(positions, max_rows) * rotates
            plan = Graphs(self._platform).plan(metadata)
            self._passes.append((plan, decoder.rotation(plan.positions)))

    def __call__(self, decoder: Decoder, index: int, x: Tensor) -> Tensor:
        """Pass number `index` over [B * count, C]. Gives [B, C], behind each row's last token."""
        plan, rotation = self._passes[index]
        count, tokens = plan.max_queries, len(x)
        rows = tokens // count
        plan = replace(
            plan,
            query_starts=plan.query_starts[: rows + 1],
            kv_lengths=plan.kv_lengths[:rows],
            page_table=plan.page_table[:rows],
            slots=plan.slots[:tokens],
            host=HostLengths(*(each[:rows] for each in plan.host)),
        )
        attend = None if self._platform.graphs_read_lengths else self._attend_densely
        x = decoder(x, self._caches, plan, attend, Rotation(*(each[:tokens] for each in rotation)))
        return x[count - 1 :: count]

    def _attend_densely(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        """Causal, as [T, H, D], for devices whose graphs hold only one set of lengths."""
        rows, count = len(plan.host.kv), plan.max_queries
        kv_heads, head_size = cache.keys.shape[2:]
        # The query heads that share a key head stand in the place of tokens: [B, H / G, G, D].
        grouped = queries.view(rows, count, kv_heads, -1, head_size).transpose(2, 3)
        attended = [
            self._platform.attention(each, *(half[:rows, :end] for half in cache))
            for end, each in enumerate(grouped.unbind(1), plan.host.kv[0] - count + 1)
        ]
        joined = torch.stack(attended, 1) if count > 1 else attended[0][:, None]
        return joined.transpose(2, 3).reshape(queries.shape)
