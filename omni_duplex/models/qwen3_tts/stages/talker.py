"""One frame for each stream: the Talker's step, and then all 16 draws in one graph.

Prompts and single steps share a batch. The host reads the codes once, at the end.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.priority import Ticket
from omni_duplex.engine import sampling
from omni_duplex.engine.cache.kv_cache import BatchShape, PagePool, Row
from omni_duplex.engine.graphs import ROW_BUCKETS, Graphs
from omni_duplex.engine.scheduler import Scheduler, Stage
from omni_duplex.models.qwen3_tts.config import GROUPS
from omni_duplex.models.qwen3_tts.nn.predictor import Predictor
from omni_duplex.models.qwen3_tts.nn.talker import Talker
from omni_duplex.models.qwen3_tts.prompt import Frame, TalkerInput
from omni_duplex.models.qwen3_tts.sampling import FrameSampling
from omni_duplex.models.qwen3_tts.slots import Slot
from omni_duplex.platforms.operands import AttentionPlan

MAX_ROWS = 256
MAX_CONTEXT = 4096

_ROW_BUCKETS = (*ROW_BUCKETS, 192, MAX_ROWS)
_PREFILL_ROW_BUCKETS = (4, 16, 64, MAX_ROWS)  # coarse, since only tokens cost time
_TOKEN_BUCKETS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_MAX_PROMPT_TOKENS = _TOKEN_BUCKETS[-1] - MAX_ROWS  # of a batch


class TalkerRequest(NamedTuple):
    slot: Slot
    cached_len: int
    inputs: Sequence[TalkerInput]
    frame_index: int
    sampling: FrameSampling


class TalkerStage(Stage[TalkerRequest, Frame]):
    name = "tts_talker"

    def __init__(
        self, talker: Talker, predictor: Predictor, pool: PagePool, slot_count: int
    ) -> None:
        self.max_rows = min(slot_count, MAX_ROWS)
        self.talker = talker
        self._predictor = predictor
        self._pool = pool
        self._platform = talker.decoder.platform
        self._graphs = Graphs(self._platform)
        self._max_tokens = min(self._platform.max_batch_tokens, _MAX_PROMPT_TOKENS)
        config = talker.config
        self._ids = torch.arange(config.vocab_size, device=self._platform.device)
        self._is_end = self._ids == config.codec_eos_token_id
        self._is_control = (self._ids >= config.code_predictor_config.vocab_size) & ~self._is_end
        # By slot, the first codes that have been drawn. The last row is for padding.
        self._drawn = self._is_end.new_zeros(slot_count + 1, config.vocab_size)

    async def draw_frame(
        self, scheduler: Scheduler, request: TalkerRequest, ticket: Ticket
    ) -> Frame:
        """A long prompt goes in parts, and only the last one's draw counts."""
        for start in range(0, len(request.inputs), self._max_tokens):
            inputs = request.inputs[start : start + self._max_tokens]
            part = request._replace(cached_len=request.cached_len + start, inputs=inputs)
            frame = await scheduler.submit(self, part, ticket)
        return frame

    def fits(self, batch: Sequence[TalkerRequest], item: TalkerRequest) -> bool:
        """Only prompts are counted: the buckets leave room for a step in every row."""
        if len(item.inputs) == 1:
            return True
        prompts = (len(each.inputs) for each in batch if len(each.inputs) > 1)
        return sum(prompts) + len(item.inputs) <= self._max_tokens

    def run(self, items: Sequence[TalkerRequest]) -> Sequence[Frame]:
        rows = self._graphs.pad(len(items), _ROW_BUCKETS)
        if (tokens := sum(len(item.inputs) for item in items)) == len(items):
            hidden = self._extend(items, rows, rows, 1)
        else:
            tokens = self._graphs.pad(tokens, _TOKEN_BUCKETS)
            prefill_rows = self._graphs.pad(len(items), _PREFILL_ROW_BUCKETS)
            hidden = self._extend(items, prefill_rows, tokens, tokens)[:rows]
        frames: list[Frame] = self._draw(items, hidden)[: len(items)].tolist()
        return frames

    def warm_up(self) -> None:
        """Capture every shape. The rows are all padding, so no stream's state is touched."""
        for tokens in self._graphs.sizes_to_warm(self._max_tokens + self.max_rows, _TOKEN_BUCKETS):
            for rows in self._graphs.sizes_to_warm(self.max_rows, _PREFILL_ROW_BUCKETS):
                self._extend([], rows, tokens, tokens)
        for rows in self._graphs.sizes_to_warm(self.max_rows, _ROW_BUCKETS):
            self._draw([], torch.zeros_like(self._extend([], rows, rows, 1)))

    def _extend(
        self, items: Sequence[TalkerRequest], rows: int, tokens: int, max_queries: int
    ) -> Tensor:
        """The hidden state [rows, C] behind each item's inputs."""
        talker = self.talker
        inputs = [each for item in items for each in item.inputs]
        text_ids = np.zeros(tokens, np.int32)
        text_ids[: len(inputs)] = [each.text_id for each in inputs]
        codes = np.full((tokens, GROUPS), -1, np.int32)
        spare_rows = count(talker.zero_row + 1)
        for place, each in enumerate(inputs):
            codes[place, : len(each.codes)] = each.codes
            if each.x_vector is not None:
                codes[place, 0] = row = next(spare_rows)
                talker.code_table[row].copy_(each.x_vector)
        code_rows = np.where(codes < 0, np.int32(talker.zero_row), codes + talker.group_starts)
        spans = [Row(item.slot.pages, item.cached_len, len(item.inputs)) for item in items]
        shape = BatchShape(rows, tokens, max_queries, self._pool.pages_for(MAX_CONTEXT))
        metadata = self._pool.batch_metadata(spans, shape, causal=True)
        return self._graphs.run(self._forward, text_ids, code_rows, metadata)[0]

    def _forward(self, text_ids: Tensor, code_rows: Tensor, plan: AttentionPlan) -> list[Tensor]:
        x = self.talker.decoder(self.talker.embed(text_ids, code_rows), self._pool.layers, plan)
        # A padding row repeats the last real one, so nothing is drawn from garbage.
        return [x.index_select(0, (plan.query_starts[1:] - 1).clamp(min=0))]

    def _draw(self, items: Sequence[TalkerRequest], hidden: Tensor) -> Tensor:
        """[rows, GROUPS]."""
        rows, settings = len(hidden), [item.sampling for item in items]
        first, rest = [each.first for each in settings], [each.rest for each in settings]
        steps = np.stack([sampling.pack_steps(each, rows) for each in (first, rest)])
        facts = np.zeros((4, steps.shape[2]), np.int32)
        slots, frame_indexes, min_frames, keys = facts
        slots[:] = len(self._drawn) - 1
        slots[: len(items)] = [item.slot.number for item in items]
        frame_indexes[: len(items)] = [item.frame_index for item in items]
        min_frames[: len(items)] = [each.min_frames for each in settings]
        keys[: len(items)] = [each.key for each in settings]
        draw_numbers = frame_indexes * GROUPS + np.arange(GROUPS, dtype=np.int32)[:, None]
        penalties = np.ones((rows, 1), np.float32)
        penalties[: len(items), 0] = [each.repetition_penalty for each in settings]
        # Greedy batches use the usual graph too. One that sorts all codes is captured on first use.
        candidates = sampling.count_candidates(first + rest, len(self._ids))
        operands = steps, facts[:3], keys + draw_numbers * sampling.KEY_STRIDE, penalties
        return self._graphs.run(
            self._draw_frame, hidden, *operands, candidates or sampling.FEW_CANDIDATES
        )[0]

    def _draw_frame(
        self,
        hidden: Tensor,  # [B, C]
        steps: Tensor,  # for the first code and for the rest
        facts: Tensor,
        keys: Tensor,  # [GROUPS, B or more]
        penalties: Tensor,  # [B, 1]
        candidates: int,
    ) -> list[Tensor]:
        rows = len(hidden)
        first, rest = (sampling.unpack_steps(each, rows, candidates) for each in steps)
        slots, frame_indexes, min_frames = facts[:, :rows]

        def draw(logits: Tensor, group: int) -> Tensor:
            operands = (rest if group else first)._replace(keys=keys[group, :rows])
            return self._platform.sample(logits, operands)

        drawn = self._drawn.index_select(0, slots) & (frame_indexes > 0)[:, None]  # [B, V]
        logits = self.talker.head(hidden).float()
        penalized = torch.where(logits > 0, logits / penalties, logits * penalties)
        banned = self._is_control | (self._is_end & (frame_indexes < min_frames)[:, None])
        codes = draw(torch.where(drawn, penalized, logits).masked_fill(banned, -torch.inf), 0)
        self._drawn.index_copy_(0, slots.long(), drawn | (self._ids == codes[:, None]))
        return [self._predictor(hidden, codes, draw)]
