"""Triton kernels. Arithmetic is in float32 whatever the operands' type.

Sizes that change with the batch are not specialised on, so each kernel compiles once per model.
"""

from omni_duplex.platforms.cuda.kernels.attention import (
    lone_attention,
    merge_splits,
    paged_attention,
    store_qkv,
)
from omni_duplex.platforms.cuda.kernels.elementwise import (
    add_norm,
    causal_windows,
    round_to_fp8,
    snake,
    swiglu,
)
from omni_duplex.platforms.cuda.kernels.matmul import convolve, project
from omni_duplex.platforms.cuda.kernels.sampling import draw, lowest_kept, penalize

__all__ = [
    "add_norm",
    "causal_windows",
    "convolve",
    "draw",
    "lone_attention",
    "lowest_kept",
    "merge_splits",
    "paged_attention",
    "penalize",
    "project",
    "round_to_fp8",
    "snake",
    "store_qkv",
    "swiglu",
]
