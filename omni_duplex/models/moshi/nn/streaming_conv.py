"""Causal convolutions over one frame of each stream, as matrix products over windows.

A convolution with a stride is a plain one over steps that are folded into channels, on its input
side or, if it is transposed, on its output side.
"""

from typing import Self

import torch
from torch import Tensor

from omni_duplex.engine.weights import Weights


class Tails:
    """The last inputs of a network's convolutions, side by side in the order of their use."""

    def __init__(self, kept: Tensor, is_first: Tensor) -> None:
        self.is_first = is_first  # [B, 1]: this frame begins its stream
        self.lengths = torch.ones_like(is_first[:, 0], dtype=torch.int32)
        self.new: list[Tensor] = []
        self._rest = torch.where(is_first, 0, kept)  # [B, values]

    def take(self, steps: int, channels: int) -> Tensor:
        tail, self._rest = self._rest.tensor_split([steps * channels], 1)
        return torch.unflatten(tail, 1, (steps, channels))


class StreamingConv:
    """[B, T, C] -> [B, T', C']."""

    def __init__(
        self,
        weights: Weights,
        taps: Tensor,  # [folded outputs, taps, folded inputs], oldest first
        bias: Tensor | None,
        outputs: int,
        *,
        repeats_first: bool = False,
    ) -> None:
        self._platform = weights.platform
        self._linear = weights.platform.linear(taps.flatten(1).contiguous(), bias)
        self._reach, self._inputs = taps.shape[1] - 1, taps.shape[2]
        self._outputs = outputs
        self._repeats_first = repeats_first  # before a stream's start, in place of zeros
        self.tail_values = self._reach * self._inputs

    @classmethod
    def read(
        cls, weights: Weights, inputs: int, outputs: int, kernel: int, stride: int = 1
    ) -> Self:
        weight = weights.get("conv.conv.weight", outputs, inputs, kernel)
        taps = weight.mT.reshape(outputs, kernel // stride, -1)
        return cls(weights, taps, weights.get("conv.conv.bias", outputs), outputs)

    @classmethod
    def read_transposed(cls, weights: Weights, inputs: int, outputs: int, stride: int) -> Self:
        weight = weights.get("convtr.convtr.weight", inputs, outputs, 2 * stride)
        bias = weights.get("convtr.convtr.bias", outputs).repeat(stride)
        return cls(weights, _transposed_taps(weight), bias, outputs)

    @classmethod
    def read_downsample(cls, weights: Weights, width: int) -> Self:
        taps = weights.get("conv.conv.conv.weight", width, width, 4).mT.reshape(width, 2, -1)
        return cls(weights, taps, None, width, repeats_first=True)

    @classmethod
    def read_upsample(cls, weights: Weights, width: int) -> Self:
        """It is depthwise, so its matrices are diagonal."""
        kernels = weights.get("convtr.convtr.convtr.weight", width, 1, 4)
        diagonal = torch.eye(width).to(kernels.device).to(kernels.dtype)
        return cls(weights, _transposed_taps(kernels * diagonal[..., None]), None, width)

    def __call__(self, x: Tensor, tails: Tails) -> Tensor:
        windows = folded = x.reshape(len(x), -1, self._inputs)
        if self._reach:
            tail = tails.take(self._reach, self._inputs)
            if self._repeats_first:
                first = x[:, :1].repeat(1, 1, self._inputs // x.shape[2])
                tail = torch.where(tails.is_first[..., None], first, tail)
            new_tail = tail.new_empty(tail.shape)
            lengths = tails.lengths * folded.shape[1]
            windows = self._platform.causal_windows(folded, tail, lengths, new_tail)
            tails.new.append(new_tail.flatten(1))
        return self._linear(windows).view(len(x), -1, self._outputs)


def _transposed_taps(weight: Tensor) -> Tensor:
    """[C, C', 2 * stride] -> [stride * C', 2, C]. The kernel's second half is the older tap."""
    return torch.unflatten(weight, 2, (2, -1)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
