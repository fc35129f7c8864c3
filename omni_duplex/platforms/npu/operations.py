"""Platform operations as calls of the vendor's fused operators, within their documented limits."""

import logging
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.npu.graphs import length_arguments
from omni_duplex.platforms.operands import (
    SCRATCH_PAGE,
    AttentionPlan,
    LayerCache,
    Rotation,
    Sampling,
)

logger = logging.getLogger(__name__)

PAGED_ATTENTION = "paged attention"

_BLOCK = 128  # tokens: the page size that attention accepts for decode and prefill alike
_MASK_SIZE = 2048  # the causal mask is this template at every length
_CAUSAL_FROM_THE_END = 3  # `sparse_mode`; 2 would ignore a cached prefix
_PACKED_HEAD_SIZES = (64, 128, 192)
_MAX_TOP_K = 1024


class VendorOperations(Platform):
    page_size = _BLOCK

    def __init__(self, dtype: str, graphs: bool | None) -> None:
        super().__init__(dtype, graphs)
        self._vendor: Any = import_module("torch_npu")
        self.fallbacks: set[tuple[str, str]] = set()  # each operation that left its limits, and how
        hidden = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1)  # 1 hides a key
        self._causal_mask = hidden.to(self.device)

    def _falls_back(self, operation: str, limits: dict[str, bool]) -> bool:
        """Whether one of `limits` is broken. Each says what is needed, and whether that holds."""
        broken = next((need for need, holds in limits.items() if not holds), None)
        if broken and (operation, broken) not in self.fallbacks:
            self.fallbacks.add((operation, broken))
            logger.warning(
                "Using the slower portable %s: the fused one needs %s", operation, broken
            )
        return broken is not None

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        limits = {
            "one dtype": x.dtype == weight.dtype == (x if residual is None else residual).dtype,
            "rows of tokens": x.ndim > 1 and x.numel() > 0,
        }
        if self._falls_back("RMSNorm", limits):
            return super().add_rms_norm(x, residual, weight, epsilon)
        if residual is None:
            return self._vendor.npu_rms_norm(x, weight, epsilon)[0], x
        normed, _, total = self._vendor.npu_add_rms_norm(x, residual, weight, epsilon)
        return normed, total

    def swiglu(self, x: Tensor) -> Tensor:
        if self._falls_back("SwiGLU", {"at least one token": x.numel() > 0}):
            return super().swiglu(x)
        activated: Tensor = self._vendor.npu_swiglu(x.contiguous())
        return activated

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        tokens, heads, head_size = x.shape
        limits = {
            "at least one token": tokens > 0,
            "under 1000 heads of under 896 channels": heads < 1000 and head_size < 896,
        }
        if self._falls_back("rotary embedding", limits):
            return super().rotate(x, rotation)
        # In float32, because a sliding window rotates the same keys again and again.
        cos, sin = (torch.cat([half, half], -1)[None, :, None] for half in rotation)  # [1, T, 1, D]
        rotated: Tensor = self._vendor.npu_rotary_mul(x.float()[None], cos, sin, "half")
        return rotated[0].to(x.dtype)

    def write_cache(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        limits = {"a contiguous cache": all(half.is_contiguous() for half in cache)}
        if self._falls_back("cache write", limits):
            super().write_cache(keys, values, cache, slots)
        else:
            self._vendor.npu_scatter_pa_kv_cache(
                keys.contiguous(), values.contiguous(), *cache, slots.contiguous(),
                cache_mode="Norm",
            )  # fmt: skip

    def paged_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        if self._falls_back(PAGED_ATTENTION, _paged_limits(queries, cache, plan)):
            return super().paged_attention(queries, cache, plan)
        return self._attend(queries, cache, plan, with_log_sums=False)[0]

    def paired_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        if self._falls_back(PAGED_ATTENTION, _paged_limits(queries, cache, plan)):
            return super().paired_attention(queries, cache, plan)
        output, log_sums = self._attend(queries, cache, plan, with_log_sums=True)
        shares = torch.unflatten(log_sums, 0, (-1, 2)).softmax(1)  # [B, 2, H, 1]
        return (torch.unflatten(output, 0, (-1, 2)) * shares).sum(1).to(queries.dtype)

    def _attend(
        self, queries: Tensor, cache: LayerCache, plan: AttentionPlan, *, with_log_sums: bool
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, head_size = queries.shape
        _, page_size, kv_heads, _ = cache.keys.shape
        # A graph's shapes are fixed, so it has the padding row even if this batch needs none.
        table, pad_row = plan.page_table, self.uses_graphs or sum(plan.host.queries) < tokens
        if pad_row:
            table = functional.pad(table, (0, 0, 0, 1), value=SCRATCH_PAGE)
        # The operator also wants no more blocks read than the cache has, though rows share them.
        blocks_read = sum(-(-length // _BLOCK) for length in plan.host.kv) + pad_row
        if page_size < _BLOCK or blocks_read > len(cache.keys):
            if not self.uses_graphs:
                table = table[:, : max(-(-max(plan.host.kv) // page_size), 1)]
            cache, table = _gather_blocks(cache, table)
        is_masked = plan.causal and plan.max_queries > 1
        output, log_sums = self._vendor.npu_fused_infer_attention_score(
            queries.contiguous(),
            *(half.flatten(2).contiguous() for half in cache),  # [blocks, block, G * D]
            input_layout="TND",
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=head_size**-0.5,
            block_table=table.contiguous(),
            block_size=_BLOCK,
            atten_mask=self._causal_mask if is_masked else None,
            sparse_mode=_CAUSAL_FROM_THE_END if is_masked else 0,
            softmax_lse_flag=with_log_sums,
            **length_arguments(plan.host, tokens, pad_row=pad_row),
        )
        return output, log_sums

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        rows, _, heads, head_size = queries.shape
        limits = _attention_limits(queries, keys.shape[2]) | {
            "a head size that is a multiple of 8, up to 512": head_size in range(8, 513, 8),
            "at most 128 rows, unless the head size is a multiple of 16": (
                rows <= 128 or head_size % 16 == 0
            ),
        }
        if self._falls_back("attention", limits):
            return super().attention(queries, keys, values)
        output: Tensor = self._vendor.npu_fused_infer_attention_score(
            *(each.contiguous() for each in (queries, keys, values)),
            input_layout="BSND",
            num_heads=heads,
            num_key_value_heads=keys.shape[2],
            scale=head_size**-0.5,
        )[0]
        return output

    def lowest_kept(self, scores: Tensor, sampling: Sampling) -> Tensor:
        count = min(sampling.candidates, scores.shape[1])
        if self._falls_back(
            "top-k and top-p", {f"a top-k up to {_MAX_TOP_K}": count <= _MAX_TOP_K}
        ):
            return super().lowest_kept(scores, sampling)
        top_k = torch.where(sampling.top_k > 0, sampling.top_k, count).clamp(max=count)
        below_best = scores - scores.amax(-1, keepdim=True)
        tempered = below_best / sampling.temperature.clamp(min=1e-6)[:, None]
        kept = self._vendor.npu_top_k_top_p(tempered, p=sampling.top_p, k=top_k) > -torch.inf
        floor = torch.where(kept, scores, torch.inf).amin(-1)
        return torch.where((sampling.top_p < 1) | (sampling.top_k > 0), floor, -torch.inf)


def _attention_limits(queries: Tensor, kv_heads: int) -> dict[str, bool]:
    heads, head_size = queries.shape[-2:]
    return {
        "float16 or bfloat16": queries.dtype in (torch.float16, torch.bfloat16),
        "at most 256 heads, 64 to a group": heads <= min(256, 64 * kv_heads),
        "under 65535 channels": heads * head_size < 65535,
    }


def _paged_limits(queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> dict[str, bool]:
    _, page_size, kv_heads, head_size = cache.keys.shape
    return _attention_limits(queries, kv_heads) | {
        f"a head size among {_PACKED_HEAD_SIZES}": head_size in _PACKED_HEAD_SIZES,
        "under 4096 rows": len(plan.page_table) < 4096,
        f"a page size that divides {_BLOCK}": _BLOCK % page_size == 0,
    }


def _gather_blocks(cache: LayerCache, table: Tensor) -> tuple[LayerCache, Tensor]:
    """Copy each row's pages into consecutive blocks, and make the table of those."""
    _, page_size, kv_heads, head_size = cache.keys.shape
    missing = -table.shape[1] % (_BLOCK // page_size)
    pages = functional.pad(table, (0, missing), value=SCRATCH_PAGE).flatten()
    keys, values = (
        half.index_select(0, pages).view(-1, _BLOCK, kv_heads, head_size) for half in cache
    )
    blocks = torch.arange(len(keys), dtype=torch.int32, device=table.device)
    return LayerCache(keys, values), blocks.view(len(table), -1)
