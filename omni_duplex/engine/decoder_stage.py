"""The stage that extends sequences by tokens and embeddings, and proposes each one's next token.

Prefill chunks and single decode steps of different sessions share a batch.

A request may foresee what its proposals will become. That token's forward pass then starts at once,
and its session decides while the device works. The batch after it has only to sample, and starts
the next pass in turn, which the requests that came without one join.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.priority import Ticket
from omni_duplex.engine import sampling
from omni_duplex.engine.cache.kv_cache import BatchShape, Ints, PagePool, Row
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.decoder import Decoder, Vocabulary
from omni_duplex.engine.sampling import SamplingStep
from omni_duplex.engine.scheduler import Calls, Scheduler, Stage
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import AttentionPlan, Sampling

_TOKEN_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 2048, 4096)
_PREFILL_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64)
_MOVE_BUCKETS = (512, 1536)  # tokens; a full context of 2048 keeps the latter when it slides
_MOST_STEPS = 2


class Embedded(NamedTuple):
    """Stands in a token list for one row of a tensor [N, C] of embeddings."""

    rows: Tensor
    row: int


Token = int | Embedded


def embedded(rows: Tensor) -> list[Token]:
    return [Embedded(rows, row) for row in range(len(rows))]


def copy_rows(batch: Tensor) -> Sequence[Tensor]:
    """Each row on its own: a session keeps its rows for minutes, and a view keeps the batch."""
    return cast(Callable[[Tensor], Sequence[Tensor]], torch.unbind_copy)(batch)


def look_up(platform: Platform, table: Tensor, tokens: Sequence[Token], padded: int) -> Tensor:
    """[padded, C]: rows of `table` for ids, and the given rows for the rest."""
    ids = np.zeros(padded, np.int64)
    places: list[int] = []
    runs: list[tuple[Tensor, int, int]] = []  # consecutive rows of one tensor
    for place, token in enumerate(tokens):
        if isinstance(token, int):
            ids[place] = token
            continue
        places.append(place)
        if runs and runs[-1][0] is token.rows and runs[-1][2] == token.row:
            runs[-1] = (token.rows, runs[-1][1], token.row + 1)
        else:
            runs.append((token.rows, token.row, token.row + 1))
    indexes = platform.upload(np.concatenate([ids, np.array(places, np.int64)]))
    embeddings = table.index_select(0, indexes[:padded])
    if runs:
        # Even a slice gives up the GIL, and most runs are a whole tensor.
        given = torch.cat(
            [rows if end - at == len(rows) else rows[at:end] for rows, at, end in runs]
        )
        embeddings.index_copy_(0, indexes[padded:], given)
    return embeddings


@dataclass(frozen=True)
class ExtendRequest:
    pages: Ints
    cached_len: int
    tokens: Sequence[Token]
    # How to sample after each of the last tokens: none, one, or two if the last is a guess.
    steps: Sequence[SamplingStep] = ()
    # From the proposals to the tokens that they will likely become: any guess that holds, then the
    # next to be fed. Empty if there will be none. It is called on the device's thread.
    foresee: Callable[[Sequence[int]], Sequence[int]] | None = None
    hidden: Tensor | None = None  # [tokens, C], if their forward pass has been started


class ExtendResult(NamedTuple):
    hidden: Tensor  # [tokens, C], after the final norm
    proposals: Sequence[int]  # one for each step; none if the request has to come again
    ahead: ExtendRequest | None = None  # the foreseen token, with its `hidden`


class _MoveStage(Calls):
    name = "move"
    max_rows = 4
    fills_gaps = True


class DecoderStage(Stage[ExtendRequest, ExtendResult]):
    def __init__(
        self,
        name: str,
        decoder: Decoder,
        vocabulary: Vocabulary,
        pool: PagePool,
        *,
        max_rows: int,
        max_context: int,
        depth: int = 0,
        sample: Callable[[Tensor, Sampling], Tensor] | None = None,
    ) -> None:
        self.name = name
        self.depth = depth
        self.max_rows = min(max_rows, _PREFILL_ROW_BUCKETS[-1])
        self.decoder = decoder
        self.vocabulary = vocabulary
        self.pool = pool
        self._platform = decoder.platform
        self._max_pages = pool.pages_for(max_context)
        self._sample = sample or self._platform.sample
        self._graphs = Graphs(self._platform)
        self._moves = _MoveStage()

    async def extend(
        self, scheduler: Scheduler, request: ExtendRequest, ticket: Ticket
    ) -> list[ExtendResult]:
        """Submit `request` in chunks, so that a long prompt lets more urgent work in between."""
        results, count, start = [], len(request.tokens), 0
        # Cut from the end, so that the last chunk holds every token that has a step.
        for end in reversed(range(count, 0, -self._platform.max_batch_tokens)):
            chunk = request
            if end - start < count:
                tokens, cached_len = request.tokens[start:end], request.cached_len + start
                chunk = ExtendRequest(request.pages, cached_len, tokens)
                if end == count:
                    chunk = replace(chunk, steps=request.steps, foresee=request.foresee)
            result = await scheduler.submit(self, chunk, ticket)
            if len(result.proposals) < len(chunk.steps):
                result = await scheduler.submit(self, replace(chunk, hidden=result.hidden), ticket)
            results.append(result)
            start = end
        return results

    async def shift(
        self, scheduler: Scheduler, pages: Ints, source: int, target: int, count: int, due: Ticket
    ) -> None:
        move: Callable[[], None] = partial(self.move, pages, source, target, count)
        await scheduler.submit(self._moves, move, due)

    def move(self, pages: Ints, source: int, target: int, count: int) -> None:
        """Shift `count` cached tokens of one sequence. For the device's thread."""
        starts = range(0, count, _MOVE_BUCKETS[-1])
        # Each piece is read whole before it is written, and none lands on one that is still to go.
        for at in starts if target < source else reversed(starts):
            size = min(count - at, _MOVE_BUCKETS[-1])
            sources, targets = np.zeros((2, self._graphs.pad(size, _MOVE_BUCKETS)), np.int32)
            sources[:size] = self.pool.slots(pages, source + at, size)
            targets[:size] = self.pool.slots(pages, target + at, size)
            self._graphs.run(self._move, sources, targets, np.array([target - source], np.int32))

    def warm_up_moves(self) -> None:
        for size in self._graphs.sizes_to_warm(_MOVE_BUCKETS[-1], _MOVE_BUCKETS):
            padding = np.zeros(size, np.int32)
            self._graphs.run(self._move, padding, padding, padding[:1])

    def fits(self, batch: Sequence[ExtendRequest], item: ExtendRequest) -> bool:
        tokens = sum(len(each.tokens) for each in batch) + len(item.tokens)
        return tokens <= self._platform.max_batch_tokens

    def run(self, items: Sequence[ExtendRequest]) -> Sequence[ExtendResult]:
        states = {at: item.hidden for at, item in enumerate(items) if item.hidden is not None}
        states = states or dict(enumerate(self._feed(items)))
        proposals = self._propose_for({at: (items[at], hidden) for at, hidden in states.items()})
        # The device idles from here until the next pass is launched.
        unfed = {at: item for at, item in enumerate(items) if at not in states}
        foreseen = {at: each for at in proposals if (each := _foresee(items[at], proposals[at]))}
        following = unfed | foreseen
        started = dict(zip(following, self._feed(list(following.values())), strict=True))
        ahead = {at: replace(each, hidden=started[at]) for at, each in foreseen.items()}
        states = started | states
        return [
            ExtendResult(states[at], proposals.get(at, ()), ahead.get(at))
            for at in range(len(items))
        ]

    def _feed(self, items: Sequence[ExtendRequest]) -> Sequence[Tensor]:
        """Start a forward pass. Gives each request's hidden states."""
        if not (counts := [len(item.tokens) for item in items]):
            return []
        if max(counts) == 1 and all(isinstance(item.tokens[0], int) for item in items):
            rows = self._graphs.pad(len(items))
            shape = BatchShape(rows, rows, 1, self._max_pages)
        else:
            rows = self._graphs.pad(len(items), _PREFILL_ROW_BUCKETS)
            tokens = self._graphs.pad(max(sum(counts), rows), _TOKEN_BUCKETS)
            shape = BatchShape(rows, tokens, tokens, self._max_pages)
        hidden = self._decode(items, shape)
        return torch.split(hidden, [*counts, shape.tokens - sum(counts)])[:-1]

    def _propose_for(self, fed: dict[int, tuple[ExtendRequest, Tensor]]) -> dict[int, list[int]]:
        asking = {at: each for at, each in fed.items() if each[0].steps}
        if not (steps := [step for item, _ in asking.values() for step in item.steps]):
            return {}
        picked = [
            hidden if len(item.tokens) == len(item.steps) else hidden[-len(item.steps) :]
            for item, hidden in asking.values()
        ]
        padding = self.vocabulary.table[: self._graphs.pad(len(steps)) - len(steps)]
        drawn = iter(self._propose(torch.cat([*picked, padding]), steps).tolist())
        return {at: [next(drawn) for _ in item.steps] for at, (item, _) in asking.items()}

    def warm_up(self) -> None:
        """Capture every shape. The rows are all padding, so no session's pages are touched."""
        most_tokens = self._platform.max_batch_tokens
        for tokens in self._graphs.sizes_to_warm(most_tokens, _TOKEN_BUCKETS):
            for rows in self._graphs.sizes_to_warm(self.max_rows, _PREFILL_ROW_BUCKETS):
                if rows <= tokens:
                    self._decode([], BatchShape(rows, tokens, tokens, self._max_pages))
        for rows in self._graphs.sizes_to_warm(self.max_rows):
            self._decode([], BatchShape(rows, rows, 1, self._max_pages))
        for rows in self._graphs.sizes_to_warm(_MOST_STEPS * self.max_rows):
            hidden = self.vocabulary.table.new_zeros(rows, self.decoder.config.width)
            for step in (SamplingStep(), SamplingStep(temperature=1, top_k=1)):
                self._propose(hidden, [step])

    def _decode(self, items: Sequence[ExtendRequest], shape: BatchShape) -> Tensor:
        rows = [Row(item.pages, item.cached_len, len(item.tokens)) for item in items]
        metadata = self.pool.batch_metadata(rows, shape, causal=True)
        tokens = [token for item in items for token in item.tokens]
        if shape.max_queries == 1 and all(isinstance(token, int) for token in tokens):
            # The device idles until this launch, so the graph itself looks the tokens up.
            ids = np.array([*tokens, *[0] * (shape.tokens - len(tokens))], np.int32)
            return self._graphs.run(self._step, ids, metadata)[0]
        embeddings = look_up(self._platform, self.vocabulary.table, tokens, shape.tokens)
        return self._graphs.run(self._forward, embeddings, metadata)[0]

    def _step(self, ids: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        return self._forward(self.vocabulary.table.index_select(0, ids), plan)

    def _forward(self, embeddings: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        return [self.decoder(embeddings, self.pool.layers, plan)]

    def _move(self, sources: Tensor, targets: Tensor, shift: Tensor) -> Sequence[Tensor]:
        self.decoder.move(self.pool.layers, sources, targets, shift)
        return []

    def _propose(self, hidden: Tensor, steps: Sequence[SamplingStep]) -> Tensor:
        rows = len(hidden)
        tables = sampling.pack_steps(steps, rows), sampling.pack_factors(steps, rows)
        candidates = sampling.count_candidates(steps, self.vocabulary.size)
        return self._graphs.run(self._choose, hidden, *tables, candidates)[0]

    def _choose(
        self, hidden: Tensor, steps: Tensor, factors: Tensor, candidates: int
    ) -> Sequence[Tensor]:
        operands = sampling.unpack_steps(steps, len(hidden), candidates)
        operands = operands._replace(penalty=sampling.unpack_factors(factors))
        return [self._sample(self.vocabulary.head(hidden), operands)]


def _foresee(item: ExtendRequest, proposals: Sequence[int]) -> ExtendRequest | None:
    if not (item.foresee and (tokens := item.foresee(proposals))):
        return None
    cached_len = item.cached_len + len(item.tokens) - len(item.steps) + len(tokens)
    return ExtendRequest(item.pages, cached_len, tokens[-1:])
