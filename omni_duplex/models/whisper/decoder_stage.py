"""The stage that extends windows' transcripts, and proposes each one's likeliest next tokens.

Prompts and single steps of different windows share a batch. A step costs a card less than its trip
through the event loop, so a graph without prompts runs several.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchShape, Row
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.scheduler import Deferred, Stage
from omni_duplex.models.whisper.checkpoint import WhisperCheckpoint
from omni_duplex.models.whisper.config import AUDIO_POSITIONS
from omni_duplex.models.whisper.slots import Slot, Slots
from omni_duplex.platforms.operands import AttentionPlan

_PREFILL_ROW_BUCKETS = (2, 8, 32, 64)
_TOKEN_BUCKETS = (16, 64, 128, 256)
_RUN_STEPS = 8


@dataclass(frozen=True)
class DecodeRequest:
    slot: Slot
    audio_frames: int
    cached_len: int
    ids: Sequence[int]
    most: int = 1  # of the tokens that it can use; it may get more or fewer


class Proposal(NamedTuple):
    tokens: list[int]  # of text, or the end; all but the last are in the cache
    log_probabilities: list[float]
    # The first step's log probabilities among all tokens: of no speech, then of each language.
    controls: NDArray[np.float32]
    queries: Tensor  # [tokens, A, D], in the alignment heads


class DecoderStage(Stage[DecodeRequest, Proposal]):
    name = "whisper_decoder"

    def __init__(self, checkpoint: WhisperCheckpoint, slots: Slots) -> None:
        network, tokens = checkpoint
        self._network = network
        self._pool = slots.pool
        self._platform = platform = network.platform
        self._graphs = Graphs(platform)
        # Self- and cross-attention have a plan each, which not every platform's graphs can hold.
        self._is_graphed = platform.uses_graphs and platform.graphs_read_lengths
        self.max_rows = min(slots.count, _PREFILL_ROW_BUCKETS[-1])
        self.max_tokens = min(platform.max_batch_tokens, _TOKEN_BUCKETS[-1])
        self._text_pages = self._pool.pages_for(network.config.text_positions)
        banned = np.zeros(network.config.vocabulary, np.float32)
        banned[tokens.end + 1 :] = banned[tokens.suppressed] = -np.inf
        self._banned = platform.upload(banned)
        controls = [tokens.no_speech, *tokens.language_ids.values()]
        self._controls = platform.upload(np.array(controls, np.int32))

    def fits(self, batch: Sequence[DecodeRequest], item: DecodeRequest) -> bool:
        return sum(len(each.ids) for each in batch) + len(item.ids) <= self.max_tokens

    def run(self, items: Sequence[DecodeRequest]) -> Sequence[Proposal]:
        rows, tokens, steps = len(items), sum(len(item.ids) for item in items), 1
        is_prefill = tokens > rows
        if self._is_graphed and is_prefill:
            rows = self._graphs.pad(rows, _PREFILL_ROW_BUCKETS)
            tokens = self._graphs.pad(tokens, _TOKEN_BUCKETS)
        elif self._is_graphed:
            rows = tokens = self._graphs.pad(rows)
            end = max(item.cached_len for item in items) + _RUN_STEPS
            if end <= self._network.config.text_positions and any(i.most > 1 for i in items):
                steps = _RUN_STEPS
        numbers, controls, queries = self._decode(items, rows, tokens, is_prefill, steps)
        read_numbers, read_controls = map(self._platform.download, (numbers, controls))
        by_row = queries.unbind()

        def read() -> list[Proposal]:
            ids, log_probabilities = read_numbers()[:, : len(items)]  # each [rows, steps]
            lists = ids.astype(int).tolist(), log_probabilities.tolist()
            return list(map(Proposal, *lists, read_controls().copy(), by_row))

        return Deferred(read)

    def warm_up(self) -> None:
        """Capture every shape. The rows are all padding, so no window's pages are touched."""
        if not self._is_graphed:
            return
        for tokens in self._graphs.sizes_to_warm(self.max_tokens, _TOKEN_BUCKETS):
            for rows in self._graphs.sizes_to_warm(self.max_rows, _PREFILL_ROW_BUCKETS):
                self._decode([], rows, tokens, is_prefill=True, steps=1)
        for rows in self._graphs.sizes_to_warm(self.max_rows):
            for steps in _RUN_STEPS, 1:
                self._decode([], rows, rows, is_prefill=False, steps=steps)

    def _decode(
        self, items: Sequence[DecodeRequest], rows: int, tokens: int, is_prefill: bool, steps: int
    ) -> Sequence[Tensor]:
        shape = BatchShape(rows, tokens, tokens if is_prefill else 1, self._text_pages)
        texts = [
            self._pool.batch_metadata(
                [Row(item.slot.text, item.cached_len + step, len(item.ids)) for item in items],
                shape,
                causal=True,
            )
            for step in range(steps)
        ]
        text = texts[0]
        audio = replace(
            text,
            kv_lengths=np.zeros(rows, np.int32),
            page_table=np.zeros((rows, self._pool.pages_for(AUDIO_POSITIONS)), np.int32),
            causal=False,
        )
        for row, item in enumerate(items):
            audio.kv_lengths[row], audio.page_table[row] = item.audio_frames, item.slot.audio
        ids = np.zeros(tokens, np.int32)
        ids[: text.query_starts[-1]] = [id_ for item in items for id_ in item.ids]
        picks = np.maximum(text.query_starts[1:] - 1, 0)  # each row's last token
        if self._is_graphed or not self._platform.uses_graphs:
            return self._graphs.run(self._forward, ids, picks, audio, *texts)
        upload, plan = self._platform.upload, self._graphs.plan
        return self._forward(upload(ids), upload(picks), plan(audio), plan(text))

    def _forward(
        self, ids: Tensor, picks: Tensor, audio: AttentionPlan, *texts: AttentionPlan
    ) -> Sequence[Tensor]:
        """One step for each of `texts`, which is fed the tokens of the step before.

        Gives ids and log probabilities [2, B, steps], controls [B, N] and queries [B, steps, A, D].
        """
        numbers, queries = [], []
        for text in texts:
            logits, asked = self._network.decode(ids, picks, self._pool.layers, text, audio)
            if text is texts[0]:
                controls = logits.log_softmax(-1).index_select(1, self._controls)
            log_probabilities, ids = (logits + self._banned).log_softmax(-1).max(-1)
            numbers.append(torch.stack([ids.float(), log_probabilities]))
            queries.append(asked)
        return torch.stack(numbers, 2), controls, torch.stack(queries, 1)
