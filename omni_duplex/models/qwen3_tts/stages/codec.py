"""Frames to samples, exactly as if each stream were decoded in one pass.

A batch's rows are frames, so chunks of any sizes share it without padding. A slot has a ring of
recent frames for each layer. Frames before a stream's first are never read from it, so a slot needs
no reset.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape, Ints
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.scheduler import Scheduler, Stage
from omni_duplex.models.qwen3_tts.config import GROUPS
from omni_duplex.models.qwen3_tts.nn.causal_conv import History
from omni_duplex.models.qwen3_tts.nn.codec_decoder import CodecDecoder
from omni_duplex.models.qwen3_tts.pacing import MAX_CHUNK_FRAMES
from omni_duplex.models.qwen3_tts.prompt import Frame
from omni_duplex.platforms.operands import SCRATCH_PAGE, AttentionPlan, LayerCache

CodecState: TypeAlias = Sequence[Tensor]  # a copy of one slot's rings

_BATCH_FRAMES = 128  # more would hold up a first chunk for too long
_ZEROS_ROW, _FIRST_ROW = SCRATCH_PAGE + 1, SCRATCH_PAGE + 2


class CodecRequest(NamedTuple):
    slot: int
    position: int  # of the first frame
    frames: Sequence[Frame]
    state: CodecState | None = None  # to go on from, instead of the slot's own


class _Rings(NamedTuple):
    """The layout of the rings of layers that look `reach` frames back."""

    reach: int

    @property
    def size(self) -> int:
        return self.reach + MAX_CHUNK_FRAMES

    def allocate(self, slot_count: int, shape: Sequence[int], like: Tensor) -> Tensor:
        ring = like.new_empty(_FIRST_ROW + slot_count * self.size, *shape)
        ring[:_FIRST_ROW].zero_()
        return ring

    def rows(self, slots: Ints, positions: Ints, padded: int) -> Ints:
        """[padded, 1 + reach]: the row of each frame, and of those before it from the nearest."""
        rows = np.full((padded, 1 + self.reach), _ZEROS_ROW, np.int32)
        rows[:, 0] = SCRATCH_PAGE
        wanted = positions[:, None] - np.arange(1 + self.reach)
        kept = _FIRST_ROW + slots[:, None] * self.size + wanted % self.size
        rows[: len(slots)] = np.where(wanted < 0, _ZEROS_ROW, kept)
        return rows

    def of_slot(self, ring: Tensor, slot: int) -> Tensor:
        return ring.narrow(0, _FIRST_ROW + slot * self.size, self.size)


def _layouts(network: CodecDecoder) -> tuple[_Rings, _Rings]:
    """Of attention, and of the convolutions."""
    conv_reach = max(conv.earlier_frames for conv in network.convolutions)
    return _Rings(network.config.sliding_window - 1), _Rings(conv_reach)


def slot_bytes(network: CodecDecoder) -> int:
    (attention, convs), cache = _layouts(network), network.transformer.cache_shape
    conv_values = sum(math.prod(conv.kept_shape) for conv in network.convolutions)
    return attention.size * cache.token_bytes + convs.size * conv_values * cache.dtype.itemsize


class CodecStage(Stage[CodecRequest, Samples]):
    name = "tts_codec"

    def __init__(self, network: CodecDecoder, slot_count: int) -> None:
        platform, cache = network.transformer.platform, network.transformer.cache_shape
        self.max_rows = _BATCH_FRAMES if platform.uses_graphs else MAX_CHUNK_FRAMES
        self._network = network
        self._graphs = Graphs(platform)
        self._attention, self._convs = _layouts(network)
        like = torch.empty(0, dtype=cache.dtype, device=platform.device)
        page = 1, cache.kv_heads, cache.head_size  # of one token, so that a window can slide
        self._caches = [
            LayerCache(*(self._attention.allocate(slot_count, page, like) for _ in range(2)))
            for _ in range(cache.layers)
        ]
        self._rings = {
            conv: self._convs.allocate(slot_count, conv.kept_shape, like)
            for conv in network.convolutions
        }

    async def decode(self, scheduler: Scheduler, request: CodecRequest, ticket: Ticket) -> Samples:
        """Any number of frames, in parts that the rings have room for."""
        pieces, state = [silence(0)], request.state
        for start in range(0, len(request.frames), MAX_CHUNK_FRAMES):
            frames = request.frames[start : start + MAX_CHUNK_FRAMES]
            part = CodecRequest(request.slot, request.position + start, frames, state)
            pieces.append(await scheduler.submit(self, part, ticket))
            state = None
        return np.concatenate(pieces)

    def copy_state(self, slot: int) -> CodecState:
        """For the device's thread."""
        return [each.clone() for each in self._state(slot)]

    def fits(self, batch: Sequence[CodecRequest], item: CodecRequest) -> bool:
        return sum(len(each.frames) for each in batch) + len(item.frames) <= self.max_rows

    def run(self, items: Sequence[CodecRequest]) -> Sequence[Samples]:
        for item in items:
            if item.state is not None:
                torch._foreach_copy_(self._state(item.slot), list(item.state))
        ends = np.cumsum([len(item.frames) for item in items])
        samples = self._decode(items, self._graphs.pad(int(ends[-1])))[: ends[-1]].cpu().numpy()
        return [each.reshape(-1) for each in np.split(samples, ends[:-1])]

    def warm_up(self) -> None:
        for frames in self._graphs.sizes_to_warm(self.max_rows):
            self._decode([], frames)

    def _state(self, slot: int) -> list[Tensor]:
        state = [self._attention.of_slot(half, slot) for cache in self._caches for half in cache]
        return state + [self._convs.of_slot(ring, slot) for ring in self._rings.values()]

    def _decode(self, items: Sequence[CodecRequest], padded: int) -> Tensor:
        """[padded, samples of a frame]."""
        places = [(i.slot, i.position + at) for i in items for at in range(len(i.frames))]
        slots, positions = np.array(places, np.int32).reshape(-1, 2).T
        count, window = len(places), self._attention.reach + 1
        codes = np.zeros((padded, GROUPS), np.int32)
        codes[:count] = np.reshape([frame for item in items for frame in item.frames], (-1, GROUPS))
        # To attention each frame is a sequence of its own, whose pages are its window.
        metadata = BatchMetadata.empty(BatchShape(padded, padded, 1, window), causal=False)
        metadata.query_starts[:] = np.arange(padded + 1).clip(max=count)
        metadata.kv_lengths[:count] = (positions + 1).clip(max=window)
        metadata.page_table[:] = self._attention.rows(slots, positions, padded)
        metadata.slots[:] = metadata.page_table[:, 0]
        metadata.positions[:count] = positions
        conv_rows = np.ascontiguousarray(self._convs.rows(slots, positions, padded)[:, ::-1])
        return self._graphs.run(self._forward, codes, conv_rows, metadata)[0]

    def _forward(self, codes: Tensor, conv_rows: Tensor, plan: AttentionPlan) -> list[Tensor]:
        """`conv_rows` [B, 1 + reach] ends with each frame's own."""
        earlier = [conv_rows[:, -1 - n : -1].flatten() for n in range(1, conv_rows.shape[1])]
        history = History(self._rings, conv_rows[:, -1].long(), earlier)
        return [self._network(codes, history, self._caches, plan)]
