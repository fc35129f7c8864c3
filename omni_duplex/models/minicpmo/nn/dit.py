"""The flow's decoder: ten guided Euler steps from noise to mel, each with caches of its own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.cache.kv_cache import CacheShape
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import MEL_BINS, FlowConfig
from omni_duplex.platforms.operands import AttentionPlan, HeadNorm, LayerCache, Tails

STEPS = 10
BRANCHES = 2  # conditional, then unconditional
_EPSILON = 1e-6
_TIME_FEATURES = 256

_Norm: TypeAlias = Callable[..., tuple[Tensor, Tensor]]


def _modulations(weights: Weights, time: Tensor, groups: int, parts: int) -> Tensor:
    """[STEPS, groups, parts, C]: a norm's gain and bias, then any gate.

    The steps' times are fixed, so this is worked out once.
    """
    width, wide = time.shape[1], weights.as_type(torch.float32)
    linear = wide.linear(width, {"adaLN_modulation.1": groups * parts * width})
    shift, scale, *gate = linear(functional.silu(time)).view(STEPS, groups, parts, width).unbind(2)
    return torch.stack([1 + scale, shift, *gate], 2).to(weights.dtype)


class _Block:
    def __init__(self, weights: Weights, config: FlowConfig, time: Tensor) -> None:
        width, size = config.dit.width, config.dit_head_size
        attention, convolutions = weights / "attn", weights / "conv.block"
        inner = config.dit.heads * size
        self.modulations = _modulations(weights, time, 3, 3)
        self.qkv = attention.linear(width, dict.fromkeys(("to_q", "to_k", "to_v"), inner))
        query, key = attention.norm("q_norm", size), attention.norm("k_norm", size)
        self.head_norm = HeadNorm(query.weight, key.weight, key.epsilon, query.bias, key.bias)
        self.output = attention.linear(inner, {"proj": width})
        self.conv1 = convolutions.convolution("1", width, width, 3)
        self.conv_norm = convolutions.norm("3", width)
        self.conv2 = convolutions.convolution("6", width, width, 3)
        self.up = weights.linear(width, {"mlp.fc1": config.dit.mlp_width})
        self.down = weights.linear(config.dit.mlp_width, {"mlp.fc2": width})


class DiT:
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        width, estimator = config.dit.width, weights / "decoder.estimator"
        self._ops = weights.platform
        self._dtype = weights.dtype
        self._guidance = config.guidance
        times = 1 - torch.cos(torch.linspace(0, 1, STEPS + 1) * math.pi / 2)
        self._step_sizes: list[float] = times.diff().tolist()

        half = _TIME_FEATURES // 2
        angles = 1000 * times[:-1, None] * torch.exp(-math.log(10000) * torch.arange(half) / half)
        time = torch.cat([angles.cos(), angles.sin()], 1).to(self._ops.device)
        mlp = estimator.as_type(torch.float32) / "t_embedder.mlp"
        time = functional.silu(mlp.linear(_TIME_FEATURES, {"0": width})(time))
        time = mlp.linear(width, {"2": width})(time)

        self._enter = estimator.linear(4 * MEL_BINS, {"in_proj": width})
        blocks = range(config.dit.layers)
        self._blocks = [_Block(estimator / "blocks" / index, config, time) for index in blocks]
        self._final_modulations = _modulations(estimator / "final_layer", time, 1, 2)
        self._leave = estimator.linear(width, {"final_layer.linear": MEL_BINS})
        cache_dtype = self._ops.cache_dtype(weights.dtype)
        self.cache_shape = CacheShape(
            STEPS * len(blocks), config.dit.heads, config.dit_head_size, cache_dtype
        )
        self._tail_shape = (STEPS, len(blocks), 2, BRANCHES, 2, width)

    def no_tails(self) -> Tensor:
        """One row's convolution inputs: [step, block, convolution, branch, 2 frames, C]."""
        return torch.zeros(self._tail_shape, dtype=self._dtype, device=self._ops.device)

    def __call__(
        self,
        noise: Tensor,
        conditions: Tensor,
        lengths: Tensor,
        tails: Tensor,
        caches: Sequence[LayerCache],
        plan: AttentionPlan,
    ) -> tuple[Tensor, Tensor]:
        """Noise [B, T, bins] and `conditions` [B, T, 3 bins] -> mel in float32, and new `tails`.

        The plan has two rows for each row here, its branches side by side.
        """
        rows = len(noise)
        conditions = torch.stack([conditions, torch.zeros_like(conditions)], 1).flatten(0, 1)
        lengths = lengths.repeat_interleave(BRANCHES)
        tails = tails.movedim(0, 3).flatten(3, 4).contiguous()  # [step, block, 2, 2B, 2, C]
        new_tails, mel, depth = torch.empty_like(tails), noise, len(self._blocks)
        for step, size in enumerate(self._step_sizes):
            x = torch.cat([mel.to(self._dtype).repeat_interleave(BRANCHES, dim=0), conditions], -1)
            step_caches = caches[step * depth : (step + 1) * depth]
            both = self._velocity(step, x, lengths, tails[step], new_tails[step], step_caches, plan)
            guided, free = torch.unflatten(both.float(), 0, (rows, BRANCHES)).unbind(1)
            mel = mel.add(free.lerp(guided, 1 + self._guidance), alpha=size)
        return mel, torch.unflatten(new_tails, 3, (rows, BRANCHES)).movedim(3, 0)

    def _velocity(
        self,
        step: int,
        x: Tensor,
        lengths: Tensor,
        tails: Tensor,
        new_tails: Tensor,
        caches: Sequence[LayerCache],
        plan: AttentionPlan,
    ) -> Tensor:
        ops = self._ops
        x = self._enter(x)
        residual: Tensor | None = None
        gate: Tensor | None = None

        def next_branch(x: Tensor, modulation: Tensor, norm: _Norm = ops.add_layer_norm) -> Tensor:
            """Add the finished branch's gated output `x`, and give the next its input."""
            nonlocal residual, gate
            gain, bias, *next_gate = modulation.unbind()
            x, residual = norm(x, residual, gain, bias, _EPSILON, gate)
            gate = next(iter(next_gate), None)
            return x

        for block, cache, old, new in zip(self._blocks, caches, tails, new_tails, strict=True):
            for_attention, for_mlp, for_convolution = block.modulations[step].unbind()
            qkv = block.qkv(next_branch(x, for_attention)).flatten(0, 1)
            queries = ops.store_qkv(qkv, cache, plan, block.head_norm)
            x = block.output(ops.paged_attention(queries, cache, plan).view(*x.shape[:2], -1))

            first, second = (Tails(old[at], lengths, new[at]) for at in range(2))
            x = next_branch(x, for_convolution, partial(ops.normed_windows, tails=first))
            x, _ = ops.normed_windows(
                block.conv1(x), None, *block.conv_norm, tails=second, mish=True
            )
            x = block.conv2(x)

            x = block.down(ops.gelu_linear(next_branch(x, for_mlp), block.up))
        return self._leave(next_branch(x, self._final_modulations[step, 0]))
