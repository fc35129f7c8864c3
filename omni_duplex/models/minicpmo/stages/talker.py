"""The Talker: the Thinker's words and hidden states to speech codes, up to 26 draws to a work item.

The draws run on the device with their penalties and masks. The host reads them once, at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape, Ints, PagePool, Row
from omni_duplex.engine.decoder_stage import Embedded, Token, look_up
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.sampling import KEY_STRIDE, SamplingStep, pack_steps, unpack_steps
from omni_duplex.engine.scheduler import Deferred, Stage
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import Config
from omni_duplex.platforms.operands import AttentionPlan, Penalty, Rotation, Sampling

DRAWS = 26
TEMPERATURE = 0.8
REPETITION_PENALTY, REPETITION_WINDOW = 1.05, 16
TOP_P, TOP_K, LEAST_KEPT = 0.85, 25, 3  # of ordinary text to speech; duplex turns do not filter
MAX_INPUTS = 1024

_INPUT_BUCKETS = (8, 32, 64, 128, 256, MAX_INPUTS)
_STEPS_PER_GRAPH = 5  # a step takes the card less time than its launch takes a busy host
_SHORT_CONTEXT = 1024  # most turns stay within it, where attention needs no merging step


@dataclass(frozen=True)
class TalkerInput:
    """One input row: a text token with or without the Thinker's state behind it, or a code."""

    table_row: int
    hidden: Embedded | None = None


class Talker:
    def __init__(self, weights: Weights, config: Config) -> None:
        talker, tts, width = config.talker, weights / "tts", config.talker.decoder.width
        self.platform = weights.platform
        self.decoder = Decoder(tts / "model", talker.decoder, allows_fp8=False)
        self.end_code = talker.codes - 1
        self.audio_bos = TalkerInput(talker.audio_bos_id)
        self.text_eos = TalkerInput(talker.text_eos_id)
        self._config = talker
        text_table = tts.get("emb_text.weight", talker.text_tokens, width)
        self._table = torch.cat([text_table, tts.get("emb_code.0.weight", talker.codes, width)])
        self._project1 = tts.linear(config.thinker.width, {"projector_semantic.linear1": width})
        self._project2 = tts.linear(width, {"projector_semantic.linear2": width})
        head = (tts / "head_code.0").weight_normed(talker.codes, width)
        # Padded to a multiple of 8, without which the fast matrix kernels do not apply.
        self._head = self.platform.linear(functional.pad(head, (0, 0, 0, -len(head) % 8)), None)
        factors = torch.pow(REPETITION_PENALTY, torch.arange(REPETITION_WINDOW + 1))  # by repeats
        self._repetition_factors = torch.stack([1 / factors, factors]).to(head.device)
        self.no_hidden = head.new_zeros(1, config.thinker.width)

    def code_input(self, code: int) -> TalkerInput:
        return TalkerInput(self._config.text_tokens + code)

    def embed_inputs(self, table_rows: Tensor, has_hidden: Tensor, hidden: Tensor) -> Tensor:
        """[T], [T] and [T, Thinker width] -> [T, C]."""
        meaning = self._project2(functional.relu(self._project1(hidden)))
        if self._config.normalizes_hidden:
            meaning = functional.normalize(meaning.float(), dim=-1).to(meaning.dtype)
        return self._table.index_select(0, table_rows) + meaning * has_hidden[:, None]

    def embed_codes(self, codes: Tensor) -> Tensor:
        return self._table[self._config.text_tokens :].index_select(0, codes)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[:, : self._config.codes]

    def score(
        self,
        logits: Tensor,
        sampling: Sampling,
        recent: Tensor,
        blocks_end: Tensor,
        filters: Tensor | None,
    ) -> Tensor:
        """What is drawn from, before temperature. `recent` [B, 16] is padded with the end code."""
        repeats = (recent[:, :, None] == recent[:, None, :]).sum(-1) * (recent != self.end_code)
        factors = self._repetition_factors.index_select(1, repeats.flatten())
        penalty = Penalty(recent, *factors.view(2, *recent.shape))
        scores = self.platform.penalize(logits, sampling._replace(penalty=penalty))
        if filters is not None:
            # Unlike the platform's sampler, top-p here comes first and sees every code.
            best, codes = scores.topk(TOP_K)
            tempered = (scores - best[:, :1]) / sampling.temperature.clamp(min=1e-6)[:, None]
            shares = tempered.softmax(-1).gather(1, codes)
            kept = (shares.cumsum(-1) - shares < TOP_P).sum(-1, keepdim=True).clamp(min=LEAST_KEPT)
            scores.masked_fill_((scores < best.gather(1, kept - 1)) & filters[:, None], -torch.inf)
        scores[:, self.end_code].masked_fill_(blocks_end, -torch.inf)
        return scores


@dataclass(frozen=True)
class TalkerRequest:
    """Prefill `inputs`, then sample. `pages` must also hold every sampled code but the last."""

    pages: Ints
    cached_len: int
    inputs: Sequence[TalkerInput]
    temperature: float
    key: int
    blocked_draws: int  # how many of the first draws may not be the end code
    unfiltered_draws: int = DRAWS
    history: Sequence[int] = ()
    draws: range = range(DRAWS)  # an utterance may be drawn in parts, with the same codes


class TalkerStage(Stage[TalkerRequest, list[int]]):
    name = "talker"
    depth = 4

    def __init__(self, talker: Talker, pool: PagePool, max_rows: int) -> None:
        self.max_rows = min(max_rows, 32)
        self.talker = talker
        self.pool = pool
        self._platform = talker.platform
        self._graphs = Graphs(self._platform)
        self._contexts = sorted({_SHORT_CONTEXT, talker.decoder.config.max_positions})
        self._most_steps = _STEPS_PER_GRAPH if self._platform.graphs_read_lengths else 1

    def fits(self, batch: Sequence[TalkerRequest], item: TalkerRequest) -> bool:
        inputs = sum(len(each.inputs) for each in batch) + len(item.inputs)
        return inputs <= MAX_INPUTS and item.draws == batch[0].draws

    def run(self, items: Sequence[TalkerRequest]) -> Sequence[list[int]]:
        rows, count = self._graphs.pad(len(items)), len(items)
        ends = np.array([item.cached_len + len(item.inputs) for item in items], np.int32)
        width = self.pool.pages_for(self._graphs.pad(int(ends.max()) + DRAWS, self._contexts))
        inputs = self._graphs.pad(
            max(sum(len(item.inputs) for item in items), rows), _INPUT_BUCKETS
        )
        hidden = self._prefill(items, BatchShape(rows, inputs, inputs, width))

        # The rest is laid out while the device works.
        recent = np.full((rows, REPETITION_WINDOW), self.talker.end_code)
        for row, item in enumerate(items):
            if history := item.history[-REPETITION_WINDOW:]:
                recent[row, -len(history) :] = history
        steps = pack_steps([SamplingStep(item.temperature, key=item.key) for item in items], rows)
        limits = np.zeros((2, rows), np.int32)
        limits[:, :count] = np.array([(i.blocked_draws, i.unfiltered_draws) for i in items]).T
        filters, draws = bool(limits[1, :count].min() < DRAWS), items[0].draws
        # By draw, each with its own noise, and so many draws nearer to its limits.
        numbers = np.array(draws, np.int32)[:, None]
        steps, limits = np.tile(steps, (len(draws), 1, 1)), limits - numbers[..., None]
        steps[:, 3] += numbers * KEY_STRIDE

        first = (hidden, self._platform.upload(recent), steps[0], limits[0], filters)
        (window,) = self._graphs.run(self._draw, *first)

        last = [Row(item.pages, int(end), 1) for item, end in zip(items, ends, strict=True)]
        metadata = self.pool.batch_metadata(last, BatchShape(rows, rows, 1, width), causal=True)
        drawn, at = [window[:, -1:]], 1
        while at < len(draws):
            size = self._most_steps if at + self._most_steps <= len(draws) else 1
            plans = [self._advanced(metadata, count, by) for by in range(at - 1, at - 1 + size)]
            options = steps[at : at + size], limits[at : at + size], filters
            (window,) = self._graphs.run(self._steps, window, *options, *plans)
            drawn.append(window[:, -size:])
            at += size
        codes = self._platform.download(torch.cat(drawn, 1))
        return Deferred(lambda: codes()[:count].tolist())

    def warm_up(self) -> None:
        for context in self._graphs.sizes_to_warm(self._contexts[-1], self._contexts):
            for rows in self._graphs.sizes_to_warm(self.max_rows):
                self._warm_up(rows, self.pool.pages_for(context))

    def _warm_up(self, rows: int, width: int) -> None:
        for inputs in self._graphs.sizes_to_warm(MAX_INPUTS, _INPUT_BUCKETS):
            if inputs >= rows:
                hidden = self._prefill([], BatchShape(rows, inputs, inputs, width))
        recent = self._platform.upload(np.zeros((rows, REPETITION_WINDOW), np.int64))
        metadata = BatchMetadata.empty(BatchShape(rows, rows, 1, width), causal=True)
        steps, limits = pack_steps([], rows), np.zeros((2, rows), np.int32)
        for filters in (False, True):
            self._graphs.run(self._draw, hidden, recent, steps, limits, filters)
            for size in {1, self._most_steps}:
                options = np.stack([steps] * size), np.stack([limits] * size), filters
                self._graphs.run(self._steps, recent, *options, *[metadata] * size)

    def _advanced(self, metadata: BatchMetadata, count: int, by: int) -> BatchMetadata:
        """The same rows, that many positions on."""
        is_real, size = np.arange(len(metadata.slots)) < count, self.pool.page_size
        positions = metadata.positions + is_real * np.int32(by)
        pages = metadata.page_table[np.arange(len(positions)), positions // size]
        slots = pages * size + positions % size
        return replace(metadata, kv_lengths=positions + is_real, slots=slots, positions=positions)

    def _prefill(self, items: Sequence[TalkerRequest], shape: BatchShape) -> Tensor:
        inputs = [each for item in items for each in item.inputs]
        table = np.zeros((2, shape.tokens), np.int32)
        table[0, : len(inputs)] = [each.table_row for each in inputs]
        table[1, : len(inputs)] = [each.hidden is not None for each in inputs]
        states: list[Token] = [each.hidden or 0 for each in inputs]
        hidden = look_up(self._platform, self.talker.no_hidden, states, shape.tokens)
        rows = [Row(item.pages, item.cached_len, len(item.inputs)) for item in items]
        metadata = self.pool.batch_metadata(rows, shape, causal=True)
        return self._graphs.run(self._forward, table, hidden, metadata)[0]

    def _forward(self, table: Tensor, hidden: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        x = self.talker.embed_inputs(table[0], table[1], hidden)
        last = (plan.query_starts[1:] - 1).clamp(min=0)
        return [self.talker.decoder(x, self.pool.layers, plan).index_select(0, last)]

    def _steps(
        self, recent: Tensor, steps: Tensor, limits: Tensor, filters: bool, *plans: AttentionPlan
    ) -> Sequence[Tensor]:
        decoder = self.talker.decoder
        cos, sin = decoder.rotation(torch.stack([plan.positions for plan in plans]))  # [steps, ...]
        for at, plan in enumerate(plans):
            x = self.talker.embed_codes(recent[:, -1])
            hidden = decoder(x, self.pool.layers, plan, rotation=Rotation(cos[at], sin[at]))
            (recent,) = self._draw(hidden, recent, steps[at], limits[at], filters)
        return [recent]

    def _draw(
        self, hidden: Tensor, recent: Tensor, steps: Tensor, limits: Tensor, filters: bool
    ) -> Sequence[Tensor]:
        """`recent` with one more code at its end."""
        sampling = unpack_steps(steps, len(hidden), candidates=0)
        filtered = limits[1] <= 0 if filters else None
        logits = self.talker.logits(hidden)
        scores = self.talker.score(logits, sampling, recent, limits[0] > 0, filtered)
        # A padding row's logits are unspecified, and its draw is still looked up.
        codes = self._platform.sample(scores, sampling).clamp(0, self.talker.end_code)
        return [torch.cat([recent[:, 1:], codes[:, None]], 1)]
