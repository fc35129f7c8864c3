"""The language model: the temporal transformer over frames, and the depth one within a frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.layers.frame_decoding import FrameDecoding
from omni_duplex.engine.weights import Weights
from omni_duplex.models.moshi.config import CODES, LmConfig
from omni_duplex.models.moshi.nn.names import AsLlama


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
    def __init__(self, weights: Weights, config: LmConfig, max_rows: int) -> None:
        self._steps = [_DepthStep(weights, config, step) for step in range(CODES)]
        inputs = {f"depformer_in.{step}": config.depth.width for step in range(CODES)}
        self._inputs = weights.linear(config.dim, inputs, False)
        self._decoding = FrameDecoding(self._steps[0].decoder, [1] * CODES, max_rows, rotates=False)

    def __call__(
        self, hidden: Tensor, text_ids: Tensor, draw: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """[B, temporal width] and [B] -> [B, 1 + CODES]. `draw` takes logits and their stream."""
        ids, inputs = [text_ids], self._inputs(hidden).chunk(CODES, 1)
        for index, (step, x) in enumerate(zip(self._steps, inputs, strict=True)):
            x = self._decoding(step.decoder, index, x + step.table.index_select(0, ids[-1]))
            ids.append(draw(step.head(x), len(ids)))
        return torch.stack(ids, 1)
