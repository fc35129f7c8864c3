"""The language model: the temporal transformer over frames, and the depth one within a frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape, Ints
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.weights import Weights
from omni_duplex.models.moshi.config import CODES, LmConfig
from omni_duplex.models.moshi.nn.names import AsLlama
from omni_duplex.platforms.operands import AttentionPlan, LayerCache, Rotation


class Temporal:
    """One table holds the embeddings of all 17 streams, a row of zeros, and `given` ones."""

    def __init__(self, weights: Weights, config: LmConfig, given: Sequence[Tensor]) -> None:
        self.config = config
        width = config.dim
        renamed = replace(weights, source=AsLlama(weights.source, config.num_heads))
        self.decoder = Decoder(renamed / "transformer", config.temporal)
        self.text_head = weights.linear(width, {"text_linear": config.text_card}, False)
        tables = [weights.get("text_emb.weight", config.text_card + 1, width)]
        tables += (weights.get(f"emb.{n}.weight", config.card + 1, width) for n in range(2 * CODES))
        starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)
        self.stream_starts: Ints = starts[:-1]
        self.zero_row = int(starts[-1])
        tables += (torch.zeros(1, width), *given)
        self._table = torch.cat([t.to(weights.platform.device).to(weights.dtype) for t in tables])

    def embed(self, rows: Tensor) -> Tensor:
        """[T, 17] rows of the table -> their sums [T, C]."""
        return self._table.index_select(0, rows.flatten()).view(*rows.shape, -1).sum(1)


class _DepthStep:
    def __init__(self, weights: Weights, config: LmConfig, step: int) -> None:
        width = config.depformer_dim
        source = AsLlama(weights.source, config.depformer_num_heads, step, config.stored_steps)
        layers = replace(weights, source=source) / "depformer"
        self.decoder = Decoder(layers, config.depth, allows_fp8=False)
        self.head = weights.linear(width, {f"linears.{step}": config.card}, False)
        if step:
            self.table = weights.get(f"depformer_emb.{step - 1}.weight", config.card + 1, width)
        else:
            self.table = weights.get("depformer_text_emb.weight", config.text_card + 1, width)


class Depth:
    """Its cache lasts one frame, so row i of a batch always has page i."""

    def __init__(self, weights: Weights, config: LmConfig, max_rows: int) -> None:
        sizes, self._platform = config.depth, weights.platform
        self._steps = [_DepthStep(weights, config, step) for step in range(CODES)]
        inputs = {f"depformer_in.{step}": sizes.width for step in range(CODES)}
        self._inputs = weights.linear(config.dim, inputs, False)
        like, shape = self._steps[0].table, (max_rows, CODES, sizes.heads, sizes.head_size)
        self._caches = [
            LayerCache(like.new_empty(shape), like.new_empty(shape)) for _ in range(sizes.layers)
        ]
        angles = like.new_zeros(max_rows, sizes.head_size // 2, dtype=torch.float32)
        self._no_rotation = angles.cos(), angles  # it has no positions
        self._plans = []
        for step in range(CODES):
            metadata = BatchMetadata.empty(BatchShape(max_rows, max_rows, 1, 1), causal=False)
            metadata.slots[:] = CODES * np.arange(max_rows) + step
            self._plans.append(Graphs(self._platform).plan(metadata))

    def __call__(
        self, hidden: Tensor, text_ids: Tensor, draw: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """[B, temporal width] and [B] -> [B, 1 + CODES]. `draw` takes logits and their stream."""
        rows, ids = len(hidden), [text_ids]
        rotation = Rotation(*(each[:rows] for each in self._no_rotation))
        inputs = self._inputs(hidden).chunk(CODES, 1)
        for step, x, plan in zip(self._steps, inputs, self._plans, strict=True):
            x = x + step.table.index_select(0, ids[-1])
            plan, attend = replace(plan, slots=plan.slots[:rows]), partial(self._attend, len(ids))
            x = step.decoder(x, self._caches, plan, attend, rotation)
            ids.append(draw(step.head(x), len(ids)))
        return torch.stack(ids, 1)

    def _attend(self, steps: int, queries: Tensor, cache: LayerCache, _: AttentionPlan) -> Tensor:
        """Not paged, since an Ascend graph holds only one set of lengths."""
        keys, values = (half[: len(queries), :steps] for half in cache)
        return self._platform.attention(queries[:, None], keys, values)[:, 0]
