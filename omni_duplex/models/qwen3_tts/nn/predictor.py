"""The code predictor: from the Talker's state and a frame's first code to its other fifteen."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.weights import Weights
from omni_duplex.models.qwen3_tts.config import GROUPS, PredictorConfig
from omni_duplex.platforms.operands import AttentionPlan, LayerCache, Linear


class Predictor:
    """Its cache lasts one frame, so row i of a batch always has page i, of 16 positions."""

    def __init__(
        self, weights: Weights, config: PredictorConfig, tables: Sequence[Tensor], max_rows: int
    ) -> None:
        sizes, talker_width = config.decoder, tables[0].shape[1]
        self._decoder = Decoder(weights / "model", sizes, allows_fp8=False)
        self._heads = [
            weights.linear(sizes.width, {f"lm_head.{group}": config.vocab_size}, False)
            for group in range(GROUPS - 1)
        ]
        self._project: Linear = torch.nn.Identity()
        if talker_width != sizes.width:
            self._project = weights.linear(talker_width, {"small_to_mtp_projection": sizes.width})
        self._tables = [self._project(table) for table in tables[:-1]]  # the last is never fed
        shape = max_rows, GROUPS, sizes.kv_heads, sizes.head_size
        self._caches = [
            LayerCache(tables[0].new_empty(shape), tables[0].new_empty(shape))
            for _ in range(sizes.layers)
        ]
        passes = [[0, 1], *([position] for position in range(2, GROUPS))]
        self._plans = [Graphs(weights.platform).plan(_layout(each, max_rows)) for each in passes]

    def __call__(
        self, hidden: Tensor, first_codes: Tensor, draw: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """[B, Talker width] and [B] -> [B, GROUPS]. `draw` takes logits [B, V] and their group."""
        rows, codes = len(hidden), [first_codes]
        for fed, (head, plan) in enumerate(zip(self._heads, self._plans, strict=True)):
            x = self._tables[fed].index_select(0, codes[-1])
            if not fed:
                x = torch.stack([self._project(hidden), x], 1).flatten(0, 1)  # [2B, C]
            plan = replace(plan, slots=plan.slots[: len(x)], positions=plan.positions[: len(x)])
            x = self._decoder(x, self._caches, plan, partial(self._attend, rows, fed + 2))
            codes.append(draw(head(x if fed else x[1::2]), fed + 1))
        return torch.stack(codes, 1)

    def _attend(
        self, rows: int, kv_len: int, queries: Tensor, cache: LayerCache, _: AttentionPlan
    ) -> Tensor:
        """Causal, as [T, H, D]. Not paged, since an Ascend graph holds only one set of lengths."""
        kv_heads, head_size = cache.keys.shape[2:]
        # The query heads that share a key head stand in the place of tokens: [B, H / G, G, D].
        grouped = queries.view(rows, len(queries) // rows, kv_heads, -1, head_size).transpose(2, 3)
        attended = [
            self._decoder.platform.attention(each, *(half[:rows, :end] for half in cache))
            for end, each in enumerate(grouped.unbind(1), kv_len - grouped.shape[1] + 1)
        ]
        joined = torch.stack(attended, 1) if len(attended) > 1 else attended[0][:, None]
        return joined.transpose(2, 3).reshape(queries.shape)


def _layout(positions: Sequence[int], rows: int) -> BatchMetadata:
    """Where one pass writes its keys. Its attention reads no lengths and no page table."""
    count = len(positions)
    metadata = BatchMetadata.empty(BatchShape(rows, rows * count, count, 1), causal=True)
    metadata.positions[:] = np.tile(positions, rows)
    metadata.slots[:] = metadata.positions + GROUPS * np.arange(rows).repeat(count)
    return metadata
