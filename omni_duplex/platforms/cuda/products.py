"""Linear layers and convolutions as launches of the Triton kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.cuda.tiles import (
    LEAST_SHARED_BYTES,
    Tiles,
    blocks,
    for_convolution,
    for_projection,
)
from omni_duplex.platforms.fp8 import FP8, Fp8Linear, Fp8Rows
from omni_duplex.platforms.operands import Convolution, Linear, Snake

_GATES = {False: None, True: "swiglu"}  # the kernel's activation


@dataclass(frozen=True)
class _Projection:
    """A linear layer whose matrix can be seen, so that its neighbours can join its kernel."""

    platform: "TritonProducts"
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        if tiles := self.platform.tiles_for(x, self.weight):
            return self.platform.project(x, self.weight, self.bias, tiles)
        return functional.linear(x, self.weight, self.bias)


class TritonProducts(Platform):
    multiprocessors: int
    shared_memory_bytes = LEAST_SHARED_BYTES  # of each multiprocessor
    launches_early = False  # see `kernels.shared.follow`

    def launch(self, kernel: str, grid: Sequence[int], *operands: Any, **constants: Any) -> None:
        # Imported on use: discovery loads this module on machines that have no Triton.
        kernels = import_module("omni_duplex.platforms.cuda.kernels")
        early = {"EARLY": self.launches_early, "launch_pdl": self.launches_early}
        getattr(kernels, kernel)[tuple(grid)](*operands, **constants, **early)

    def linear(self, weight: Tensor, bias: Tensor | None, *, may_quantize: bool = False) -> Linear:
        return _Projection(self, weight, bias)

    def apply(self, x: Tensor, linear: Linear, is_gated: bool) -> Tensor:
        if isinstance(linear, _Projection) and (tiles := self.tiles_for(x, linear.weight)):
            return self.project(x, linear.weight, linear.bias, tiles, _GATES[is_gated])
        return self.swiglu(linear(x)) if is_gated else linear(x)

    def apply_fp8(self, rows: Fp8Rows, linear: Fp8Linear, is_gated: bool) -> Tensor:
        (matrix, matrix_scales), bias = linear.weight, linear.bias
        if tiles := self.tiles_for(rows.values, matrix):
            scales = rows.scales, matrix_scales
            return self.project(rows.values, matrix, bias, tiles, _GATES[is_gated], scales)
        y = self.multiply_fp8(rows, linear.weight)
        y = y if bias is None else y + bias
        return self.swiglu(y) if is_gated else y

    def gelu_linear(self, x: Tensor, linear: Linear) -> Tensor:
        if isinstance(linear, _Projection):
            if tiles := self.tiles_for(x, linear.weight):
                return self.project(x, linear.weight, linear.bias, tiles, "gelu")
            if x.is_cuda and linear.bias is not None:  # only cuBLAS's own GELU is the tanh form
                rows = x.reshape(-1, x.shape[-1])
                y = torch._addmm_activation(linear.bias, rows, linear.weight.T, use_gelu=True)
                return y.view(*x.shape[:-1], -1)
        return super().gelu_linear(x, linear)

    def multiply_fp8(self, rows: Fp8Rows, weight: Fp8Rows) -> Tensor:
        if tiles := self.tiles_for(rows.values, weight.values):
            scales = rows.scales, weight.scales
            return self.project(rows.values, weight.values, None, tiles, scales=scales)
        return super().multiply_fp8(rows, weight)

    def tiles_for(self, x: Tensor, weight: Tensor) -> Tiles | None:
        return for_projection(x, weight) if self.shared_memory_bytes >= LEAST_SHARED_BYTES else None

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tiles: Tiles,
        activation: str | None = None,
        scales: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        (outputs, inputs), size = weight.shape, weight.element_size()
        tokens, width = x.numel() // inputs, outputs // 2 if activation == "swiglu" else outputs
        dtype = self.dtype if x.dtype == FP8 else x.dtype
        output = x.new_empty(*x.shape[:-1], width, dtype=dtype)
        self.launch(
            "project",
            [blocks(outputs, tiles.outputs), blocks(tokens, tiles.tokens)],
            *(x.contiguous(), scales[0], weight, scales[1], bias, output, tokens, inputs, outputs),
            ACTIVATION=activation,
            BLOCK_T=tiles.tokens,
            BLOCK_N=tiles.outputs,
            BLOCK_K=tiles.input_bytes // size,
            SPLITS=tiles.warps if tiles.splits_inputs else 1,
            num_stages=tiles.stages,
            num_warps=tiles.warps,
        )
        return output

    def convolve(
        self,
        x: Tensor,
        layer: Convolution,
        residual: Tensor | None = None,
        snake: Snake | None = None,
    ) -> Tensor:
        """cuDNN chooses far slower kernels for some of these shapes."""
        (rows, steps_in, inputs), (outputs, _, _, taps) = x.shape, layer.weight.shape
        steps = steps_in + 2 * layer.padding - (taps - 1) * layer.dilation
        output = x.new_empty(rows, steps, outputs)
        tiles = for_convolution(rows * steps, outputs, x.dtype, self.multiprocessors)
        self.launch(
            "convolve",
            [blocks(rows * steps, tiles.tokens) * blocks(outputs, tiles.outputs)],
            *(x.contiguous(), layer.weight.permute(0, 2, 3, 1).contiguous(), layer.bias),
            *(None if residual is None else residual.contiguous(), *(snake or [None] * 3), output),
            *(rows, steps_in, steps, taps, layer.dilation, layer.padding, inputs, outputs),
            BLOCK_T=tiles.tokens,
            BLOCK_N=tiles.outputs,
            BLOCK_K=max(math.gcd(inputs, tiles.input_bytes // x.element_size()), 16),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        return output
