"""Tiles to Thinker embeddings: SigLIP, then a resampler that attends with 64 learned queries."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.decoder_stage import copy_rows
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.encoder import SIGLIP, EncoderStack
from omni_duplex.engine.scheduler import Stage
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import Config
from omni_duplex.models.minicpmo.stages.images import Tile, tile_size

_RESAMPLER_HEAD_SIZE = 128
_GRAPH_ROWS = (8, 4, 2, 1)  # a batch is split into these: a row of padding costs as much as a graph
_USUAL_ASPECTS = (4, 3), (16, 9), (1, 1)


class _Resampler:
    def __init__(self, weights: Weights, inputs: int, width: int, queries: int) -> None:
        ops = self._ops = weights.platform
        projections = weights.get("attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = weights.get("attn.in_proj_bias", 3 * width).chunk(3)
        self._to_query, self._to_key, self._to_value = map(ops.linear, projections, biases)
        self._queries = weights.get("query", queries, width)
        self._widen = weights.linear(inputs, {"kv_proj": width}, False)
        self._query_norm, self._input_norm, self._output_norm = (
            weights.norm(name, width, 1e-6) for name in ("ln_q", "ln_kv", "ln_post")
        )
        self._merge = weights.linear(width, {"attn.out_proj": width})
        self._project = weights.get("proj", width, width)

    def __call__(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """Patches [B, rows * columns, C] -> [B, queries, width]."""
        x = self._ops.add_layer_norm(self._widen(x), None, *self._input_norm)[0]
        normed = self._ops.add_layer_norm(self._queries, None, *self._query_norm)[0]
        queries = self._to_query(normed).expand(len(x), -1, -1)
        keys = self._to_key(x + _grid_sinusoids(rows, columns, x.shape[2], x.device).to(x.dtype))
        heads = (
            torch.unflatten(each, 2, (-1, _RESAMPLER_HEAD_SIZE))
            for each in (queries, keys, self._to_value(x))
        )
        x = self._merge(self._ops.attention(*heads).flatten(2))
        return self._ops.add_layer_norm(x, None, *self._output_norm)[0] @ self._project


@lru_cache(4)
def _grid_sinusoids(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """[rows * columns, width]: sines and cosines of the column, then of the row."""
    rates = 1 / 10000 ** (torch.arange(width // 4, device=device) / (width // 4))
    patch = torch.arange(rows * columns, device=device)[:, None]
    across, down = patch % columns * rates, patch // columns * rates
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], 1)


def _table_indexes(patches: int, table_side: int) -> Tensor:
    """The position table's line for each patch of a side. float32 decides the ties, as trained."""
    step = (1 / torch.tensor(patches)).item()
    edges = torch.arange(1 / table_side, 1.0, 1 / table_side)
    return torch.bucketize(torch.arange(0, 1 - 1e-6, step)[:patches], edges, right=True)


class VisionStage(Stage[Tile, Tensor]):
    """Gives [queries, width]. Tiles of one size share a batch.

    Sizes are the client's choice, so only those of the usual cameras run in graphs.
    """

    name = "vision"
    max_rows = _GRAPH_ROWS[0]
    depth = 1
    fills_gaps = True

    def __init__(self, weights: Weights, config: Config) -> None:
        vision, vpm = config.vision, weights / "vpm"
        width, patch = vision.encoder.width, vision.patch_size
        self._config = vision
        self._ops = weights.platform
        embeddings = vpm / "embeddings"
        self._patch_weight = embeddings.get("patch_embedding.weight", width, 3, patch, patch)
        self._patch_bias = embeddings.get("patch_embedding.bias", width)
        self._positions = embeddings.get("position_embedding.weight", vision.table_side**2, width)
        self._stack = EncoderStack(vpm, vision.encoder, SIGLIP, vision.epsilon)
        self._resampler = _Resampler(
            weights / "resampler", width, config.thinker.width, vision.queries
        )
        self._graphs = Graphs(self._ops)
        sizes = (tile_size(aspect, vision) for aspect in _USUAL_ASPECTS * self._ops.uses_graphs)
        self._graphed_patches = {across * down // patch**2 for across, down in sizes}

    def fits(self, batch: Sequence[Tile], item: Tile) -> bool:
        return item.shape == batch[0].shape

    def run(self, items: Sequence[Tile]) -> Sequence[Tensor]:
        patch, side = self._config.patch_size, self._config.table_side
        rows, columns = items[0].shape[0] // patch, items[0].shape[1] // patch
        pixels = self._ops.upload(np.stack(items)).float() / 127.5 - 1
        patches = pixels.view(-1, rows, patch, columns, patch, 3).permute(0, 1, 3, 5, 2, 4)
        patches = patches.reshape(len(items), rows * columns, -1).to(self._positions.dtype)
        lines = _table_indexes(rows, side)[:, None] * side + _table_indexes(columns, side)
        x = functional.linear(patches, self._patch_weight.flatten(1), self._patch_bias)
        x = x + self._positions[self._ops.upload(lines.flatten().numpy())]
        if rows * columns in self._graphed_patches:
            parts = torch.split(x, [size for size in _GRAPH_ROWS if size & len(items)])
            x = torch.cat([self._graphs.run(self._encode, part)[0] for part in parts])
        else:
            (x,) = self._encode(x)
        return copy_rows(self._resampler(x, rows, columns))

    def warm_up(self) -> None:
        for patches, rows in product(self._graphed_patches, _GRAPH_ROWS):
            x = self._positions.new_zeros(rows, patches, self._config.encoder.width)
            self._graphs.run(self._encode, x)
        tile = np.zeros((self._config.tile_side, self._config.tile_side, 3), np.uint8)
        for count in range(1, 1 + (self.max_rows if self._graphed_patches else 1)):
            self.run([tile] * count)  # the kernels around the graphs vary with the count

    def _encode(self, x: Tensor) -> Sequence[Tensor]:
        def attend(_: int, qkv: Tensor) -> Tensor:
            heads = torch.unflatten(qkv, 2, (3, self._config.encoder.heads, -1))
            return self._ops.attention(*heads.unbind(2))

        return [self._stack(x, attend)]
