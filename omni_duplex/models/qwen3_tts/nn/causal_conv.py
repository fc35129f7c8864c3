"""Causal convolutions over a batch whose rows are frames, of any streams and in any number.

Each convolution keeps the ends of its recent input frames in a ring. A batch first writes its own
frames there, and then each reads the ones before it: from this batch or an earlier one alike.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from omni_duplex.engine.weights import Weights
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import Convolution, Snake


class History(NamedTuple):
    rings: Mapping["CausalConv", Tensor]  # [ring rows, *kept_shape]
    rows: Tensor  # [B] int64: where each frame is kept
    earlier_rows: Sequence[Tensor]  # at n - 1, [B * n]: each frame's n before it, oldest first


class CausalConv:
    """[B, T, C] -> [B, T * stride, C'], where T is `steps`, the length of a frame at this layer."""

    def __init__(
        self,
        platform: Platform,
        weight: Tensor,  # [stride * C', C / groups, taps]
        bias: Tensor,
        steps: int,
        *,
        dilation: int = 1,
        groups: int = 1,  # or one for each channel
        stride: int = 1,
    ) -> None:
        self._reach = (weight.shape[2] - 1) * dilation
        self.earlier_frames = -(-self._reach // steps)
        self.kept_shape = min(self._reach, steps), weight.shape[1] * groups
        weight = weight[:, :, None].contiguous(memory_format=platform.convolution_format)
        self._platform = platform
        self._layer = Convolution(weight, bias, dilation)
        self._is_depthwise = groups > 1
        self._stride = stride

    @classmethod
    def read(
        cls,
        weights: Weights,
        shape: tuple[int, int, int],  # outputs, inputs of a group, taps
        steps: int,
        *,
        dilation: int = 1,
        groups: int = 1,
    ) -> Self:
        weight, bias = weights.get("conv.weight", *shape), weights.get("conv.bias", shape[0])
        return cls(weights.platform, weight, bias, steps, dilation=dilation, groups=groups)

    @classmethod
    def read_transposed(
        cls, weights: Weights, shape: tuple[int, int, int], steps: int, stride: int
    ) -> Self:
        """As a plain one that gives the `stride` outputs of each input side by side."""
        inputs, outputs, _ = shape
        phases = weights.get("conv.weight", *shape).view(inputs, outputs, -1, stride)
        weight = phases.flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        bias = weights.get("conv.bias", outputs).repeat(stride)
        return cls(weights.platform, weight, bias, steps, stride=stride)

    def __call__(
        self,
        x: Tensor,
        history: History,
        residual: Tensor | None = None,
        snake: Snake | None = None,
    ) -> Tensor:
        frames, steps, channels = x.shape
        if self._reach:
            ring = history.rings[self]
            ring.index_copy_(0, history.rows, x[:, -self.kept_shape[0] :])
            earlier = ring.index_select(0, history.earlier_rows[self.earlier_frames - 1])
            x = torch.cat([earlier.view(frames, -1, channels)[:, -self._reach :], x], 1)
        if self._is_depthwise:
            kernels = self._layer.weight[:, 0, 0]  # [C, taps]
            return (x.unfold(1, kernels.shape[1], 1) * kernels).sum(-1) + self._layer.bias
        x = self._platform.convolve(x, self._layer, residual, snake)
        return x.reshape(frames, steps * self._stride, -1)
