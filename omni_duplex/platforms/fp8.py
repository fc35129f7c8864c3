"""Eight-bit floats (E4M3): three bits of mantissa, so a rounding errs by about 2.7%."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Fp8Use: TypeAlias = Literal["weights", "caches"]

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_SCALE = 1e-12  # for a row of zeros


class Fp8Rows(NamedTuple):
    """Each row has a scale of its own, so a token's result ignores the rest of its batch."""

    values: Tensor  # [rows, C] in FP8
    scales: Tensor  # [rows, 1] float32

    @classmethod
    def of(cls, x: Tensor) -> "Fp8Rows":
        scales = (x.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=LEAST_SCALE)
        return cls(to_fp8(x / scales), scales)


@dataclass(frozen=True)
class Fp8Linear:
    """A linear layer whose matrix can be seen, so that its neighbours can join its kernels."""

    operation: Callable[[Tensor, Fp8Rows, Tensor | None], Tensor]  # a platform's `fp8_linear`
    weight: Fp8Rows
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.operation(x, self.weight, self.bias)


def to_fp8(x: Tensor) -> Tensor:
    """Saturating: a plain cast turns what is too large into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)
