"""A prompt's positions, which draw nothing, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchShape, Ints, PagePool, Row
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models.moshi.config import DELAYS
from omni_duplex.models.moshi.nn.lm import Temporal
from omni_duplex.platforms.operands import AttentionPlan

_TOKEN_BUCKETS = (96, 128, 192, 256)  # up to here, reading the weights is most of a pass


class PrefillRequest(NamedTuple):
    pages: Ints
    cached_len: int
    rows: Ints  # [T, 17] of the embedding table


class PrefillStage(Stage[PrefillRequest, None]):
    name = "prefill"
    max_rows = 1
    depth = 1  # in a round, the frames go first

    def __init__(self, temporal: Temporal, pool: PagePool, context: int) -> None:
        platform = temporal.decoder.platform
        self.max_tokens = min(_TOKEN_BUCKETS[-1], platform.max_batch_tokens)
        self._temporal = temporal
        self._pool = pool
        self._max_pages = pool.pages_for(context)
        self._graphs = Graphs(platform)

    def run(self, items: Sequence[PrefillRequest]) -> Sequence[None]:
        self._extend(items, self._graphs.pad(len(items[0].rows), _TOKEN_BUCKETS))
        return [None]

    def warm_up(self) -> None:
        for tokens in self._graphs.sizes_to_warm(self.max_tokens, _TOKEN_BUCKETS):
            self._extend([], tokens)

    def _extend(self, items: Sequence[PrefillRequest], tokens: int) -> None:
        rows = np.zeros((tokens, len(DELAYS)), np.int32)
        for item in items:
            rows[: len(item.rows)] = item.rows
        spans = [Row(item.pages, item.cached_len, len(item.rows)) for item in items]
        shape = BatchShape(1, tokens, tokens, self._max_pages)
        self._graphs.run(self._forward, rows, self._pool.batch_metadata(spans, shape, causal=True))

    def _forward(self, rows: Tensor, plan: AttentionPlan) -> list[Tensor]:
        self._temporal.decoder(self._temporal.embed(rows), self._pool.layers, plan)
        return []
