"""Norms, attention and sampling as launches of the Triton kernels: shapes, grids and blocks."""

import math

import torch
from torch import Tensor

from omni_duplex.platforms.cuda.products import TritonProducts
from omni_duplex.platforms.cuda.tiles import block, blocks
from omni_duplex.platforms.fp8 import FP8, LEAST_SCALE, Fp8Linear, Fp8Rows
from omni_duplex.platforms.operands import (
    AttentionPlan,
    HeadNorm,
    LayerCache,
    Linear,
    Rotation,
    Sampling,
    Tails,
)

_MAX_SPLITS = 16
_MOST_BISECTED = 4096  # scores of a row that one program holds
_PENALIZED_AT_ONCE = 2048
_SHORTEST_SPLIT_CONTEXT = 1024  # below this, merging the shares costs more than it saves


def _head_sizes(head_size: int) -> dict[str, int]:
    return {"D": head_size, "BLOCK_D": max(block(head_size), 16)}


class TritonPlatform(TritonProducts):
    """Touches no CUDA device, so Triton's interpreter and compiler can run it without a card."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, weight, None, epsilon)

    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, weight, bias, epsilon, gate)

    def normed_windows(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        gate: Tensor | None = None,
        *,
        tails: Tails,
        mish: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, weight, bias, epsilon, gate, tails=tails, mish=mish)

    def _add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        gate: Tensor | None = None,
        *,
        tails: Tails | None = None,
        mish: bool = False,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One kernel does both norms: without `bias` it is RMSNorm. FP8 fills `scales`."""
        x, channels = x.contiguous(), x.shape[-1]
        residual = None if residual is None else residual.contiguous()
        reach = tails.old.shape[1] if tails else 0
        shape = *x.shape[:-1], (reach + 1) * channels
        normed = x.new_empty(shape, dtype=x.dtype if scales is None else FP8)
        total = None if residual is None and gate is None else torch.empty_like(x)
        self.launch(
            "add_norm",
            [x.numel() // channels],
            *(x, residual, gate, weight, bias, normed, total, scales, epsilon, LEAST_SCALE),
            *((tails.old.contiguous(), *tails[1:], x.shape[1]) if tails else [None] * 4),
            REACH=reach,
            C=channels,
            BLOCK=block(channels),
            MISH=mish,
            num_warps=min(max(block(channels) // 256, 1), 16),
        )
        return normed, x if total is None else total

    def normed_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        epsilon: float,
        linear: Linear,
        *,
        is_gated: bool = False,
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(linear, Fp8Linear):
            normed, total = self.add_rms_norm(x, residual, weight, epsilon)
            return self.apply(normed, linear, is_gated), total
        scales = x.new_empty(len(x), 1, dtype=torch.float32)
        values, total = self._add_norm(x, residual, weight, None, epsilon, scales=scales)
        return self.apply_fp8(Fp8Rows(values, scales), linear, is_gated).to(x.dtype), total

    def round_to_fp8(self, x: Tensor) -> Fp8Rows:
        tokens, channels = x.shape
        rows = Fp8Rows(x.new_empty(x.shape, dtype=FP8), x.new_empty(tokens, 1, dtype=torch.float32))
        self.launch(
            "round_to_fp8",
            [tokens],
            *(x.contiguous(), *rows, LEAST_SCALE),
            C=channels,
            BLOCK=block(channels),
            num_warps=min(max(block(channels) // 512, 1), 16),
        )
        return rows

    def swiglu(self, x: Tensor) -> Tensor:
        tokens, channels = x.shape[0], x.shape[1] // 2
        output = x.new_empty(tokens, channels)
        grid = [tokens, blocks(channels, 1024)]
        self.launch("swiglu", grid, x.contiguous(), output, C=channels, BLOCK=1024)
        return output

    def snake(self, x: Tensor, alpha: Tensor, lengths: Tensor) -> Tensor:
        return self._snake(x, alpha, None, lengths)

    def snake_beta(self, x: Tensor, alpha: Tensor, gain: Tensor) -> Tensor:
        return self._snake(x, alpha, gain, None)

    def _snake(
        self, x: Tensor, alpha: Tensor, gain: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        x = x.contiguous()
        rows, frames, channels = x.shape
        output = torch.empty_like(x)
        block_frames = max(1024 // block(channels), 1)
        self.launch(
            "snake",
            [blocks(frames, block_frames), rows],
            *(x, alpha, gain, lengths, output, frames),
            C=channels,
            BLOCK_T=block_frames,
            BLOCK_C=block(channels),
        )
        return output

    def causal_windows(self, x: Tensor, tail: Tensor, lengths: Tensor, new_tail: Tensor) -> Tensor:
        rows, frames, channels = x.shape
        reach = tail.shape[1]
        windows = x.new_empty(rows, frames, (reach + 1) * channels)
        self.launch(
            "causal_windows",
            [frames, rows],
            *(x.contiguous(), tail.contiguous(), lengths, windows, new_tail, frames),
            C=channels,
            REACH=reach,
            BLOCK=block(channels),
            num_warps=2,
        )
        return windows

    def store_qkv(
        self,
        qkv: Tensor,
        cache: LayerCache,
        plan: AttentionPlan,
        norm: HeadNorm | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        kv_heads, head_size = cache.keys.shape[2:]
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        queries = qkv.new_empty(len(qkv), heads, head_size)
        self.launch(
            "store_qkv",
            [len(qkv), 3],
            *(qkv.contiguous(), queries, *cache, plan.slots),
            *((norm.query_weight, norm.key_weight) if norm else (None, None)),
            *((norm.query_bias, norm.key_bias) if norm else (None, None)),
            *(rotation or (None, None)),
            norm.epsilon if norm else 0.0,
            H=heads,
            G=kv_heads,
            D=head_size,
            BLOCK_H=block(heads),
            BLOCK_G=block(kv_heads),
            BLOCK_HALF=block(head_size // 2),
            num_warps=4 if heads * head_size > 1024 else 1,
        )
        return queries

    def paged_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        shares, log_sums = self._attend(queries, cache, plan, is_paired=False)
        return shares if log_sums is None else self._merge(shares, log_sums, queries.dtype)

    def paired_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        """The shares of both rows are merged as if they were one row's."""
        shares, log_sums = self._attend(queries, cache, plan, is_paired=True)
        assert log_sums is not None
        shares, log_sums = (
            torch.unflatten(each, 0, (-1, 2)).transpose(1, 2).flatten(2, 3).contiguous()
            for each in (shares, log_sums)
        )
        return self._merge(shares, log_sums, queries.dtype)

    def _attend(
        self, queries: Tensor, cache: LayerCache, plan: AttentionPlan, *, is_paired: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output, or else its shares [T, H, splits, D] and their log-sums [T, H, splits]."""
        tokens, heads, head_size = queries.shape
        _, page_size, kv_heads, _ = cache.keys.shape
        rows, table_width = plan.page_table.shape
        group = block(heads // kv_heads)
        is_wide = queries.dtype == torch.float32
        lines = max(16 if is_wide or plan.max_queries * group <= 16 else 64, group)
        tiles = blocks(plan.max_queries * group, lines)

        # Few rows would leave most of the card idle, so their keys are split across programs too.
        busy_programs = kv_heads * max(rows, blocks(tokens * group, lines))
        most_splits = _MAX_SPLITS // 2 if is_paired else _MAX_SPLITS
        splits = min(max(2 * self.multiprocessors // busy_programs, 1), most_splits)
        if table_width * page_size <= _SHORTEST_SPLIT_CONTEXT:
            splits = 1

        if splits > 1 or is_paired:
            shares = queries.new_empty(tokens, heads, splits, head_size, dtype=torch.float32)
            log_sums = shares.new_empty(tokens, heads, splits)
        else:
            shares, log_sums = queries.new_empty(tokens, heads, head_size), None
        operands = (
            *(queries.contiguous(), *cache, plan.query_starts, plan.kv_lengths, plan.page_table),
            *(shares, log_sums, table_width, splits, math.log2(math.e) / math.sqrt(head_size)),
        )
        keys_at_once, stages = 32 if is_wide else 64 if head_size > 64 else 128, 3
        if cache.keys.dtype == FP8 and head_size == 128:
            if plan.max_queries * group == 1 and page_size % 32 == 0:
                sizes = {"H": heads, "D": head_size, "PAGE": page_size, "BLOCK_N": 32, "STAGES": 5}
                self.launch(
                    "lone_attention", [heads, splits, rows], *operands, **sizes, num_warps=8
                )
                return shares, log_sums
            if lines == 16 and not is_wide:  # to keep as many bytes in flight as 16 bits do
                keys_at_once, stages = 128, 5
        self.launch(
            "paged_attention",
            [kv_heads, tiles * splits, rows],
            *operands,
            H=heads,
            G=kv_heads,
            PAGE=page_size,
            CAUSAL=plan.causal and plan.max_queries > 1,
            BLOCK_GROUP=group,
            BLOCK_M=lines,
            BLOCK_N=keys_at_once,
            num_stages=stages,
            **_head_sizes(head_size),
        )
        return shares, log_sums

    def _merge(self, shares: Tensor, log_sums: Tensor, dtype: torch.dtype) -> Tensor:
        tokens, heads, splits, head_size = shares.shape
        output = shares.new_empty(tokens, heads, head_size, dtype=dtype)
        self.launch(
            "merge_splits",
            [tokens * heads],
            *(shares, log_sums, output, splits),
            BLOCK_S=_MAX_SPLITS,
            num_warps=1,
            **_head_sizes(head_size),
        )
        return output

    def penalize(self, logits: Tensor, sampling: Sampling) -> Tensor:
        if (penalty := sampling.penalty) is None:
            return super().penalize(logits, sampling)
        (rows, vocabulary), count = logits.shape, penalty.ids.shape[1]
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        scores, banned = logits.new_empty(logits.shape, dtype=torch.float32), sampling.banned
        self.launch(
            "penalize",
            [blocks(vocabulary, _PENALIZED_AT_ONCE), rows],
            *(logits, *(each.contiguous() for each in penalty)),
            *(None if banned is None else banned.contiguous(), scores, logits.stride(0)),
            V=vocabulary,
            N=count,
            BANS_BY_ROW=banned is not None and banned.ndim == 2,
            BLOCK=_PENALIZED_AT_ONCE,
            BLOCK_N=block(count),
        )
        return scores

    def lowest_kept(self, scores: Tensor, sampling: Sampling) -> Tensor:
        if min(scores.shape[1], sampling.candidates) > _MOST_BISECTED:
            return super().lowest_kept(scores, sampling)
        if scores.shape[1] > _MOST_BISECTED:
            scores = scores.topk(sampling.candidates, sorted=False).values
        (rows, count), floor = scores.shape, scores.new_empty(len(scores))
        self.launch(
            "lowest_kept",
            [rows],
            *(scores.contiguous(), sampling.temperature, sampling.top_k, sampling.top_p, floor),
            V=count,
            BLOCK=block(count),
            num_warps=max(block(count) // 512, 1),
        )
        return floor

    def draw(
        self, scores: Tensor, floor: Tensor | None, temperature: Tensor, keys: Tensor
    ) -> Tensor:
        rows, vocabulary = scores.shape
        size = block(vocabulary) if vocabulary <= 8192 else 2048
        count = blocks(vocabulary, size)
        best_scores = scores.new_empty(rows, count)
        best_ids = scores.new_empty(rows, count, dtype=torch.int64)
        self.launch(
            "draw",
            [count, rows],
            *(scores.contiguous(), floor, temperature, keys, best_scores, best_ids),
            V=vocabulary,
            BLOCK=size,
            num_warps=max(size // 512, 1),
        )
        if count > 1:
            best_ids = best_ids.gather(1, best_scores.argmax(1, keepdim=True))
        return best_ids[:, 0]
