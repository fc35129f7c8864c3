"""The Talker: the Thinker's words and hidden states to speech codes, 26 draws to a work item.

The draws run on the device with their penalties and masks. The host reads them once, at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.decoder import Decoder
from omni_duplex.engine.draws import Step, pack_steps, unpack_steps
from omni_duplex.engine.feeding import Embedded, Token, look_up
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.pages import BatchShape, Ints, Layout, PagePool, Row
from omni_duplex.engine.scheduler import Stage
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import Config
from omni_duplex.platforms.operands import AttentionPlan, Penalty, Sampling

DRAWS = 26
TEMPERATURE = 0.8
REPETITION_PENALTY, REPETITION_WINDOW = 1.05, 16
TOP_P, TOP_K, LEAST_KEPT = 0.85, 25, 3  # of ordinary text to speech; duplex turns do not filter
MAX_CUES = 1024

_CUE_BUCKETS = (8, 32, 64, 128, 256, MAX_CUES)
_SHORT_CONTEXT = 1024  # most turns stay within it, where attention needs no merging step
_KEY_STRIDE = np.int32(0x61C88647)


@dataclass(frozen=True)
class Cue:
    """One input row: a text token with or without the Thinker's state behind it, or a code."""

    table_row: int
    hidden: Embedded | None = None


class Talker:
    def __init__(self, weights: Weights, config: Config) -> None:
        talker, tts, width = config.talker, weights / "tts", config.talker.decoder.width
        self.platform = weights.platform
        self.decoder = Decoder(tts / "model", talker.decoder)
        self.end_code = talker.codes - 1
        self.audio_bos, self.text_eos = Cue(talker.audio_bos_id), Cue(talker.text_eos_id)
        self._config = talker
        self._table = torch.cat(
            [
                tts.get("emb_text.weight", talker.text_tokens, width),
                tts.get("emb_code.0.weight", talker.codes, width),
            ]
        )
        self._project1 = tts.linear(config.thinker.width, {"projector_semantic.linear1": width})
        self._project2 = tts.linear(width, {"projector_semantic.linear2": width})
        head = (tts / "head_code.0").weight_normed(talker.codes, width)
        # Padded to a multiple of 8, without which the fast matrix kernels do not apply.
        self._head = self.platform.linear(functional.pad(head, (0, 0, 0, -len(head) % 8)), None)
        self._is_end = torch.arange(talker.codes, device=head.device) == self.end_code
        self.no_hidden = head.new_zeros(1, config.thinker.width)

    def cue_code(self, code: int) -> Cue:
        return Cue(self._config.text_tokens + code)

    def embed_cues(self, table_rows: Tensor, has_hidden: Tensor, hidden: Tensor) -> Tensor:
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
        factors = torch.pow(REPETITION_PENALTY, repeats)
        penalty = Penalty(recent, 1 / factors, factors)
        scores = self.platform.penalize(logits, sampling._replace(penalty=penalty))
        if filters is not None:
            # Unlike the platform's sampler, top-p here comes first and sees every code.
            best, codes = scores.topk(TOP_K)
            tempered = (scores - best[:, :1]) / sampling.temperature.clamp(min=1e-6)[:, None]
            shares = tempered.softmax(-1).gather(1, codes)
            kept = (shares.cumsum(-1) - shares < TOP_P).sum(-1, keepdim=True).clamp(min=LEAST_KEPT)
            scores.masked_fill_((scores < best.gather(1, kept - 1)) & filters[:, None], -torch.inf)
        return scores.masked_fill_(self._is_end & blocks_end[:, None], -torch.inf)


@dataclass(frozen=True)
class Utterance:
    """Feed `cues`, then draw. Every draw but the last is fed too, so `pages` must hold them."""

    pages: Ints
    start: int
    cues: Sequence[Cue]
    temperature: float
    key: int
    blocked_draws: int  # how many of the first draws may not be the end code
    unfiltered_draws: int = DRAWS
    history: Sequence[int] = ()


class TalkerStage(Stage[Utterance, list[int]]):
    name = "talker"
    depth = 4

    def __init__(self, talker: Talker, pool: PagePool, max_rows: int) -> None:
        self.max_rows = min(max_rows, 32)
        self.talker = talker
        self.pool = pool
        self._platform = talker.platform
        self._graphs = Graphs(self._platform)
        self._contexts = sorted({_SHORT_CONTEXT, talker.decoder.config.max_positions})

    def fits(self, batch: Sequence[Utterance], item: Utterance) -> bool:
        return sum(len(each.cues) for each in batch) + len(item.cues) <= MAX_CUES

    def run(self, items: Sequence[Utterance]) -> Sequence[list[int]]:
        rows, count = self._graphs.pad(len(items)), len(items)
        ends = np.array([item.start + len(item.cues) for item in items], np.int32)
        context = self._graphs.pad(int(ends.max()) + DRAWS, self._contexts)
        recent = np.full((rows, REPETITION_WINDOW), self.talker.end_code)
        for row, item in enumerate(items):
            if history := item.history[-REPETITION_WINDOW:]:
                recent[row, -len(history) :] = history
        steps = pack_steps([Step(item.temperature, key=item.key) for item in items], rows)
        limits = np.zeros((2, rows), np.int32)
        limits[:, :count] = np.array([(i.blocked_draws, i.unfiltered_draws) for i in items]).T
        filters = bool(limits[1, :count].min() < DRAWS)

        cues = self._graphs.pad(max(sum(len(item.cues) for item in items), rows), _CUE_BUCKETS)
        hidden = self._prefill(items, BatchShape(rows, cues, cues, self._width(context)))
        first = (hidden, self._platform.upload(recent), steps, limits, filters)
        drawn = [self._graphs.run(self._draw, *first)[0]]

        fed = [Row(item.pages, int(end), 1) for item, end in zip(items, ends, strict=True)]
        layout = self.pool.lay_out(
            fed, BatchShape(rows, rows, 1, self._width(context)), causal=True
        )
        for _ in range(1, DRAWS):
            steps[3] += _KEY_STRIDE
            limits -= 1
            drawn += self._graphs.run(self._step, drawn[-1], layout, steps, limits, filters)
            layout = self._advanced(layout, count)
        codes: list[list[int]] = torch.stack(drawn, 1)[:count, :, -1].tolist()
        return codes

    def warm_up(self) -> None:
        """Captures what duplex turns and reading use at the start; longer turns on first use."""
        width = self._width(self._contexts[0])
        for rows in self._graphs.sizes_to_warm(self.max_rows):
            for cues in self._graphs.sizes_to_warm(max(16 * rows, 32), _CUE_BUCKETS):
                if cues >= rows:
                    hidden = self._prefill([], BatchShape(rows, cues, cues, width))
            recent = self._platform.upload(np.zeros((rows, REPETITION_WINDOW), np.int64))
            layout = Layout.empty(BatchShape(rows, rows, 1, width), causal=True)
            for filters in (False, True):
                options = pack_steps([], rows), np.zeros((2, rows), np.int32), filters
                self._graphs.run(self._draw, hidden, recent, *options)
                self._graphs.run(self._step, recent, layout, *options)

    def _width(self, context: int) -> int:
        return self.pool.pages_for(context)

    def _advanced(self, layout: Layout, count: int) -> Layout:
        """The same rows, one position on."""
        is_real, size = np.arange(len(layout.slots)) < count, self.pool.page_size
        positions = layout.positions + is_real
        pages = layout.page_table[np.arange(len(positions)), positions // size]
        slots = pages * size + positions % size
        return replace(layout, kv_lengths=positions + is_real, slots=slots, positions=positions)

    def _prefill(self, items: Sequence[Utterance], shape: BatchShape) -> Tensor:
        cues = [cue for item in items for cue in item.cues]
        table = np.zeros((2, shape.tokens), np.int32)
        table[0, : len(cues)] = [cue.table_row for cue in cues]
        table[1, : len(cues)] = [cue.hidden is not None for cue in cues]
        states: list[Token] = [cue.hidden or 0 for cue in cues]
        hidden = look_up(self._platform, self.talker.no_hidden, states, shape.tokens)
        rows = [Row(item.pages, item.start, len(item.cues)) for item in items]
        layout = self.pool.lay_out(rows, shape, causal=True)
        return self._graphs.run(self._feed_cues, table, hidden, layout)[0]

    def _feed_cues(self, table: Tensor, hidden: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        x = self.talker.embed_cues(table[0], table[1], hidden)
        last = (plan.query_starts[1:] - 1).clamp(min=0)
        return [self.talker.decoder(x, self.pool.layers, plan).index_select(0, last)]

    def _step(
        self, recent: Tensor, plan: AttentionPlan, steps: Tensor, limits: Tensor, filters: bool
    ) -> Sequence[Tensor]:
        hidden = self.talker.decoder(self.talker.embed_codes(recent[:, -1]), self.pool.layers, plan)
        return self._draw(hidden, recent, steps, limits, filters)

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
