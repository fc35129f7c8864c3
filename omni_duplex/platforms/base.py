"""The Platform interface, with a portable PyTorch form of every operation.

A backend subclasses `Platform`, states its facts and overrides the operations it can do better.
No operation may wait for the device. `conformance` holds every backend to the same results.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from omni_duplex.platforms.fp8 import FP8, Fp8Rows, Fp8Use, to_fp8
from omni_duplex.platforms.operands import (
    AttentionPlan,
    Convolution,
    Graph,
    HeadNorm,
    LayerCache,
    Linear,
    Rotation,
    Sampling,
    Snake,
    Tails,
)


class Platform(ABC):
    name: ClassVar[str]
    device: torch.device
    default_dtype: ClassVar[torch.dtype] = torch.bfloat16
    graphs_by_default: ClassVar[bool] = False
    # If not, a replay is told the lengths, and so a graph can hold only one attention plan.
    graphs_read_lengths: ClassVar[bool] = False
    queues_work: ClassVar[bool] = False  # its device runs behind the host, and it has a `mark`
    page_size: ClassVar[int] = 32  # tokens. Attention must also accept pages of one token
    max_batch_tokens: ClassVar[int] = 1024  # longer prompts are prefilled in chunks
    cache_memory_fraction: ClassVar[float] = 0.95  # of what is free once the weights are loaded
    convolution_format: ClassVar[torch.memory_format] = torch.contiguous_format  # of 2-D weights
    has_fp8 = False  # its cache operations take FP8 caches, and it passes `FP8_CHECKS`

    def __init__(self, dtype: str = "auto", graphs: bool | None = None) -> None:
        self.dtype: torch.dtype = self.default_dtype if dtype == "auto" else getattr(torch, dtype)
        self.uses_graphs = self.graphs_by_default if graphs is None else graphs
        self.fp8_uses: dict[Fp8Use, bool] = {}  # those asked for, and whether a model took them
        # When several threads make a process's first call of the host's vector math together,
        # one of them now and then gets errors of 1e-4. So one thread makes it here.
        torch.ones(1).sin()

    # Facts

    @classmethod
    def why_unavailable(cls) -> str | None:
        """What is missing on this machine and how to get it, or None."""
        return None

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The card and versions, for `doctor` and the log."""

    @abstractmethod
    def free_memory_bytes(self) -> int: ...

    @abstractmethod
    def peak_memory_bytes(self) -> int: ...

    def takes_fp8(self, use: Fp8Use) -> bool:
        """Asked, while it loads, by each part of a model that can do with eight bits."""
        if use in self.fp8_uses:
            self.fp8_uses[use] = True
        return use in self.fp8_uses

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return FP8 if self.takes_fp8("caches") else dtype

    # Running

    def bind_thread(self) -> None:  # noqa: B027 - most devices need nothing
        """Called once on the thread that will own the device."""

    def synchronize(self) -> None:  # noqa: B027 - the CPU has no queue
        """Wait for queued work; raise if the device is lost."""

    def mark(self) -> Callable[[], None]:
        """What waits for the work that is queued by now, and if possible for no later work."""
        return self.synchronize

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Begin a copy to the host. The result waits for it."""
        on_host, wait = tensor.to("cpu", non_blocking=self.queues_work), self.mark()

        def finish() -> NDArray[Any]:
            wait()
            return on_host.numpy()

        return finish if self.queues_work else on_host.numpy

    def stage(self, array: NDArray[Any]) -> Tensor:
        """`array` in host memory that the device can copy from without waiting for its queue."""
        return torch.from_numpy(array)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self.stage(array).to(self.device, non_blocking=True)

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Lasting host memory that the device copies to and from at full speed."""
        return torch.empty(*shape, dtype=dtype)

    def copy_aside(self, targets: Sequence[Tensor], sources: Sequence[Tensor], wait: bool) -> None:
        """Copy between pinned and device memory, in call order, beside other work if possible.

        Called from a thread of its own. With `wait`, this and all earlier copies are then done.
        Without, it comes after the work that the device has queued.
        """
        if targets:
            # One call for all: each would have to win the GIL back from the event loop.
            torch._foreach_copy_(list(targets), list(sources), non_blocking=True)
        if wait:
            self.synchronize()

    def capture(self, run: Callable[[], Sequence[Tensor]]) -> Graph:
        """Record `run` without executing it. It has run once already on the same shapes."""
        raise NotImplementedError(f"platform {self.name!r} has no graphs")

    # Layers

    def linear(self, weight: Tensor, bias: Tensor | None, *, may_quantize: bool = False) -> Linear:
        return partial(functional.linear, weight=weight, bias=bias)

    def quantize(self, module: nn.Module) -> nn.Module:
        """For plugins that call it. Models ask for cheaper layers through `linear`."""
        return module

    def fp8_linear(self, x: Tensor, weight: Fp8Rows, bias: Tensor | None = None) -> Tensor:
        """`x` [T, C] is rounded to FP8 too."""
        y = self.multiply_fp8(self.round_to_fp8(x), weight)
        return (y if bias is None else y + bias).to(x.dtype)

    def round_to_fp8(self, x: Tensor) -> Fp8Rows:
        return Fp8Rows.of(x)

    def multiply_fp8(self, rows: Fp8Rows, weight: Fp8Rows) -> Tensor:
        """[T, C] by [outputs, C], in any float type."""
        return (rows.values.float() @ weight.values.float().T) * rows.scales * weight.scales.T

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The normalised sum of `x` and `residual` [..., C], and the sum itself."""
        total = x if residual is None else x + residual
        normed = functional.rms_norm(total.float(), weight.shape, weight.float(), epsilon)
        return normed.to(x.dtype), total

    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `add_rms_norm`, with `x` first scaled by `gate` [C] if there is one."""
        gated = x if gate is None else x * gate
        total = gated if residual is None else gated + residual
        return functional.layer_norm(total, weight.shape, weight, bias, epsilon), total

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
        """`add_rms_norm` of [T, C] with its first result through `linear`, and then `swiglu`."""
        normed, total = self.add_rms_norm(x, residual, weight, epsilon)
        return self.swiglu(linear(normed)) if is_gated else linear(normed), total

    def gelu_linear(self, x: Tensor, linear: Linear) -> Tensor:
        """`linear`, then GELU in its tanh form."""
        return functional.gelu(linear(x), approximate="tanh")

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
        """`add_layer_norm`, with its first result through Mish and then `causal_windows`."""
        normed, total = self.add_layer_norm(x, residual, weight, bias, epsilon, gate)
        return self.causal_windows(functional.mish(normed) if mish else normed, *tails), total

    def swiglu(self, x: Tensor) -> Tensor:
        """[T, 2C] -> [T, C]: SiLU of the first half times the second."""
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def snake(self, x: Tensor, alpha: Tensor, lengths: Tensor) -> Tensor:
        """x + sin²(alpha x) / alpha for `x` [B, T, C], and zero from each row's length on."""
        wide, alpha = x.float(), alpha.float()
        activated = wide + torch.sin(wide * alpha).square() / (alpha + 1e-9)
        valid = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return torch.where(valid[..., None], activated, 0).to(x.dtype)

    def snake_beta(self, x: Tensor, alpha: Tensor, gain: Tensor) -> Tensor:
        """x + gain sin²(alpha x) for `x` [B, T, C]."""
        return torch.addcmul(x, (x * alpha).sin_().square_(), gain)

    def convolve(
        self,
        x: Tensor,
        layer: Convolution,
        residual: Tensor | None = None,
        snake: Snake | None = None,
    ) -> Tensor:
        """[B, T, C] -> [B, T', outputs], plus `residual`, and then through `snake`."""
        # As an image of one line, so that the channels can stay last in memory.
        image, geometry = x[:, None].permute(0, 3, 1, 2), ((0, layer.padding), (1, layer.dilation))
        y = functional.conv2d(image, layer.weight, layer.bias, 1, *geometry).permute(0, 2, 3, 1)[
            :, 0
        ]
        y = y if residual is None else residual + y
        if snake is None:
            return y
        if snake.gain is not None:
            return self.snake_beta(y, snake.alpha, snake.gain)
        assert snake.lengths is not None
        return self.snake(y, snake.alpha, snake.lengths)

    def causal_windows(self, x: Tensor, tail: Tensor, lengths: Tensor, new_tail: Tensor) -> Tensor:
        """Lay out a streaming causal convolution as a matrix product.

        `x` [B, T, C] continues `tail` [B, K - 1, C]. Returns [B, T, K * C], each frame behind its
        predecessors, and writes the K - 1 frames that end at each row's length to `new_tail`.
        """
        frames, reach = x.shape[1], tail.shape[1]
        joined = torch.cat([tail, x], dim=1)
        last = lengths[:, None].long() + torch.arange(reach, device=x.device)
        new_tail.copy_(joined.gather(1, last[..., None].expand_as(tail)))
        return torch.cat([joined[:, tap : tap + frames] for tap in range(reach + 1)], dim=-1)

    # Attention

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Rotary embedding of `x` [T, heads, D]."""
        first, second = x.float().chunk(2, dim=-1)
        cos, sin = rotation.cos[:, None], rotation.sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def read_cache(self, half: Tensor, indexes: Tensor, dtype: torch.dtype) -> Tensor:
        """Entries of a cache's first dimension. FP8 moves as bytes, which every device can do."""
        if half.dtype == FP8:
            return half.view(torch.uint8).index_select(0, indexes).view(FP8).to(dtype)
        return half.index_select(0, indexes)

    def write_cache(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Store `keys` and `values` [T, G, D]."""
        for half, new in zip(cache, (keys, values), strict=True):
            if half.dtype == FP8:
                half, new = half.view(torch.uint8), to_fp8(new).view(torch.uint8)
            half.flatten(0, 1).index_copy_(0, slots.long(), new)

    def store_qkv(
        self,
        qkv: Tensor,
        cache: LayerCache,
        plan: AttentionPlan,
        norm: HeadNorm | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """Split `qkv` [T, (H + 2G) D], normalise, rotate, cache. Returns queries [T, H, D]."""
        kv_heads, head_size = cache.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, head_size)
        queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norm is not None:
            queries = self._normalize_heads(queries, norm.query_weight, norm.query_bias, norm)
            keys = self._normalize_heads(keys, norm.key_weight, norm.key_bias, norm)
        if rotation is not None:
            queries, keys = self.rotate(queries, rotation), self.rotate(keys, rotation)
        self.write_cache(keys, values, cache, plan.slots)
        return queries

    def _normalize_heads(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, norm: HeadNorm
    ) -> Tensor:
        if bias is None:
            return self.add_rms_norm(x, None, weight, norm.epsilon)[0]
        return self.add_layer_norm(x, None, weight, bias, norm.epsilon)[0]

    def paged_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        """Attend from `queries` [T, H, D] to the cache, which already holds their own keys."""
        page_size = cache.keys.shape[1]
        output = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        end = 0
        for row, (count, length) in enumerate(zip(*plan.host, strict=True)):
            if not count:
                continue
            start, end = end, end + count
            pages = plan.page_table[row, : -(-length // page_size)]
            keys, values = (
                half.flatten(0, 1)[:length].transpose(0, 1)[None]
                for half in self._read_pages(cache, pages, queries.dtype)
            )  # [1, G, length, D]
            visible = None
            if plan.causal and count > 1:
                visible = queries.new_ones(count, length, dtype=torch.bool).tril(length - count)
            attended = functional.scaled_dot_product_attention(
                queries[start:end].transpose(0, 1)[None], keys, values, visible, enable_gqa=True
            )
            output[start:end] = attended[0].transpose(0, 1)
        return output

    def paired_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        """[2B, H, D] -> [B, H, D]. Rows 2i and 2i + 1 have a query each, and share one softmax.

        So a token can stand at one position for some of its keys, and at another for the rest.
        This form masks by the device's lengths, so any graph can hold it.
        """
        rows, heads, head_size = queries.shape
        _, page_size, kv_heads, _ = cache.keys.shape
        table = plan.page_table
        if not self.uses_graphs:
            table = table[:, : max(-(-max(plan.host.kv) // page_size), 1)]
        length = table.shape[1] * page_size
        is_held = torch.arange(length, device=table.device) < plan.kv_lengths[:, None]  # [2B, K]
        keys, values = (
            self.read_cache(half, table.flatten(), queries.dtype).view(rows, length, kv_heads, -1)
            for half in cache
        )
        scores = queries.reshape(rows, kv_heads, -1, head_size) @ keys.permute(0, 2, 3, 1)
        scores = torch.where(is_held[:, None, None], scores.float() * head_size**-0.5, -torch.inf)
        weights = torch.cat([scores[::2], scores[1::2]], -1).softmax(-1)  # [B, G, H / G, 2K]
        values = torch.where(is_held[..., None, None], values, 0)  # unwritten ones may be NaN
        values = values.view(rows // 2, 2 * length, kv_heads, -1).transpose(1, 2)
        return (weights.to(values.dtype) @ values).view(rows // 2, heads, head_size)

    def _read_pages(self, cache: LayerCache, pages: Tensor, dtype: torch.dtype) -> LayerCache:
        return LayerCache(*(self.read_cache(half, pages, dtype) for half in cache))

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Unmasked attention without a cache. Everything is [B, tokens, H, D]."""
        queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
        return functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)

    # Sampling

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """One token [B] (int64) per row of `logits` [B, V], which are left unchanged."""
        scores = self.penalize(logits, sampling)
        floor = self.lowest_kept(scores, sampling) if sampling.candidates else None
        return self.draw(scores, floor, sampling.temperature, sampling.keys)

    def penalize(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """The logits in float32 after penalties and bans."""
        if sampling.penalty is None and sampling.banned is None:
            return logits.float()
        scores = logits.to(torch.float32, copy=True)
        if (penalty := sampling.penalty) is not None:
            chosen = scores.gather(1, penalty.ids)
            factors = torch.where(chosen > 0, penalty.if_positive, penalty.if_negative)
            scores.scatter_(1, penalty.ids, chosen * factors)
        if sampling.banned is not None:
            scores.masked_fill_(sampling.banned, -torch.inf)
        return scores

    def lowest_kept(self, scores: Tensor, sampling: Sampling) -> Tensor:
        """Per row, the lowest score [B] that top-k and top-p let through."""
        count = min(sampling.candidates, scores.shape[1])
        best = scores.topk(count).values  # [B, count], descending
        top_k = torch.where(sampling.top_k > 0, sampling.top_k, count).clamp(max=count)
        kept = best >= best.gather(1, top_k.long()[:, None] - 1)
        tempered = (best - best[:, :1]) / sampling.temperature.clamp(min=1e-6)[:, None]
        shares = torch.where(kept, tempered, -torch.inf).softmax(-1)
        filters_mass = sampling.top_p < 1
        kept &= (shares.cumsum(-1) - shares <= sampling.top_p[:, None]) | ~filters_mass[:, None]
        floor = torch.where(kept, best, torch.inf).amin(-1)
        return torch.where(filters_mass | (sampling.top_k > 0), floor, -torch.inf)

    def draw(
        self, scores: Tensor, floor: Tensor | None, temperature: Tensor, keys: Tensor
    ) -> Tensor:
        """Gumbel-max over the scores at or above `floor`.

        The noise is a hash of the row's key and the token id, so a draw is the same in any batch
        and on any platform, and needs no generator state.
        """
        low_32 = np.iinfo(np.uint32).max
        token_ids = torch.arange(scores.shape[1], device=scores.device)
        # Filled on the device: Ascend copies a plain number from the host, which no graph may do.
        by_16, by_15, by_9 = (token_ids.new_full((), count) for count in (16, 15, 9))
        bits = (keys.long()[:, None] ^ (token_ids * 0x9E3779B1)) & low_32
        bits = ((bits ^ (bits >> by_16)) * 0x7FEB352D) & low_32
        bits = ((bits ^ (bits >> by_15)) * 0x31848BAB) & low_32
        uniform = (((bits ^ (bits >> by_16)) >> by_9).float() + 0.5) / 2**23
        noisy = scores - temperature[:, None] * torch.log(-torch.log(uniform))
        if floor is not None:
            noisy = torch.where(scores >= floor[:, None], noisy, -torch.inf)
        return noisy.argmax(-1)
