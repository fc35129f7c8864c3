"""How the matrix kernels cut up their work. The sizes are the fastest of a sweep on an H100."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from omni_duplex.platforms.fp8 import FP8

LEAST_SHARED_BYTES = 160 << 10  # for `for_projection`: an A100 has that, and an L4 does not


class Tiles(NamedTuple):
    tokens: int
    outputs: int
    input_bytes: int
    stages: int  # of loads in flight
    warps: int
    splits_inputs: bool = False  # between the warps, which otherwise split the outputs


def block(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def blocks(size: int, each: int) -> int:
    return -(-size // each)


def for_projection(x: Tensor, weight: Tensor) -> Tiles | None:
    """None where cuBLAS does better."""
    tokens, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    if inputs % 16 or not tokens or not weight.is_contiguous():
        return None
    is_small = weight.numel() <= 1 << 20
    if tokens <= (32 if is_small and x.dtype != FP8 else 16):
        if outputs <= 1024 and inputs * weight.element_size() >= 6144:
            return Tiles(16, 8, 2048, 4, 8, splits_inputs=True)
        if outputs <= 1024:
            return Tiles(16, 8, 512, 6, 4, splits_inputs=True)
        if outputs <= 4096 <= inputs:
            return Tiles(16, 32, 512, 6, 4, splits_inputs=True)
        return Tiles(16, 16, 512, 4, 2)
    if tokens <= 32 and x.dtype == FP8:
        return Tiles(32, 32, 512, 3, 4, splits_inputs=True)
    return Tiles(64, 32, 256, 5, 4) if tokens <= 128 and is_small else None


def for_convolution(steps: int, outputs: int, dtype: torch.dtype, multiprocessors: int) -> Tiles:
    """The largest that leave the card enough programs."""
    wide = min(max(block(outputs), 16), 64 if outputs % 128 == 64 else 128)
    for tiles in (
        Tiles(128, wide, 128, 3, 8 if wide > 64 else 4),
        Tiles(64, min(wide, 64), 128, 4, 4),
    ):
        programs = blocks(steps, tiles.tokens) * blocks(outputs, tiles.outputs)
        if dtype != torch.float32 and 128 * programs >= multiprocessors * tiles.tokens:
            return tiles
    return Tiles(16, min(wide, 32), 256, 4, 4)
