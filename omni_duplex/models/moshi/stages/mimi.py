"""One half of Mimi with a stream in each slot. Frame 0 reads no state, so a slot needs no reset."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape
from omni_duplex.engine.graphs import Graphs
from omni_duplex.models.moshi.nn.mimi import FRAME_POSITIONS, MimiHalf, Past
from omni_duplex.models.moshi.nn.rotary import rotary_angles, rotation_by
from omni_duplex.models.moshi.nn.streaming_conv import Tails
from omni_duplex.platforms.operands import SCRATCH_PAGE, AttentionPlan, LayerCache


def slot_bytes(network: MimiHalf) -> int:
    cache = network.cache_shape
    return network.sizes.context * cache.token_bytes + network.tail_values * cache.dtype.itemsize


class MimiStreams:
    def __init__(self, network: MimiHalf, slot_count: int) -> None:
        self._network = network
        self._graphs = Graphs(network.platform)
        cache = network.cache_shape
        like = torch.empty(0, dtype=cache.dtype, device=network.platform.device)
        self._tails = like.new_zeros(slot_count + 1, network.tail_values)  # the last is padding's
        # Pages of one token, so that a row's table can list its ring from the oldest key on.
        shape = 1 + slot_count * network.sizes.context, 1, cache.kv_heads, cache.head_size
        self._caches = [
            LayerCache(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(cache.layers)
        ]

    def run(
        self, inputs: Tensor | NDArray[np.float32], slots: Sequence[int], frames: Sequence[int]
    ) -> Tensor:
        """`frames` count from each stream's start. Rows of `inputs` past `slots` are padding."""
        sizes, rows, count = self._network.sizes, len(inputs), len(slots)
        facts = np.zeros((2, rows), np.int32)
        facts[0] = len(self._tails) - 1
        facts[:, :count] = slots, frames
        tokens, context = FRAME_POSITIONS * rows, sizes.context
        shape = BatchShape(rows, tokens, FRAME_POSITIONS, context)
        metadata = BatchMetadata.empty(shape, causal=True)
        metadata.query_starts[:] = FRAME_POSITIONS * np.arange(rows + 1).clip(max=count)
        # Both of a frame's keys enter the ring first, so its first query sees one key fewer.
        bases = SCRATCH_PAGE + 1 + context * facts[0, :count, None]
        positions = FRAME_POSITIONS * facts[1, :count, None] + np.arange(FRAME_POSITIONS)
        ends = positions[:, -1:] + 1
        oldest = (ends - context).clip(min=0)
        metadata.kv_lengths[:count] = (ends - oldest)[:, 0]
        metadata.page_table[:count] = bases + (oldest + np.arange(context)) % context
        metadata.slots[: positions.size] = (bases + positions % context).ravel()
        metadata.positions[: positions.size] = positions.ravel()
        head_size = self._network.cache_shape.head_size
        angles = rotary_angles(metadata.positions, head_size, sizes.max_period)
        return self._graphs.run(self._forward, inputs, facts, angles, metadata)[0]

    def _forward(
        self, inputs: Tensor, facts: Tensor, angles: Tensor, plan: AttentionPlan
    ) -> list[Tensor]:
        slots, frames = facts.long()
        tails = Tails(self._tails.index_select(0, slots), frames[:, None] == 0)
        output = self._network(inputs, Past(tails, self._caches, plan, rotation_by(angles)))
        self._tails.index_copy_(0, slots, torch.cat(tails.new, 1))
        return [output]
