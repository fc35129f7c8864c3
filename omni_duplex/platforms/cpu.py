"""The CPU: the portable operations as they stand, with int8 weights for the layers that ask."""

import math
import platform
import warnings

import psutil
import torch
from torch import Tensor, nn

from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import LayerCache, Linear

_BLOCK = 64
_multiply_int8 = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < _BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(_BLOCK)


class Int8Linear(nn.Module):
    """Weights in int8 per output, inputs per token, so a row's result ignores its batch.

    Language models have a few huge input channels, which would leave no resolution for the rest.
    An orthogonal rotation of each 64 channels, applied to weights and inputs alike, spreads them.
    """

    _rotation = _hadamard()

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = self._rotate(weight)
        scales = weight.abs().amax(1).clamp(min=1e-12).double() / 127
        with warnings.catch_warnings(action="ignore"):  # deprecated, but its successor is slower
            zeros = torch.zeros_like(scales, dtype=torch.long)
            rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)
        self._bias = bias

    @staticmethod
    def suits(weight: Tensor) -> bool:
        fast = torch.backends.quantized.engine == "x86"
        return fast and weight.dtype == torch.float32 and weight.shape[1] % _BLOCK == 0

    def forward(self, x: Tensor) -> Tensor:
        x = self._rotate(x)
        scales = x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
        # Seven bits: processors without VNNI add pairs of products in sixteen.
        y: Tensor = _multiply_int8(x.div_(scales), 1 / 63, 64, self._packed).mul_(scales)
        return y if self._bias is None else y.add_(self._bias)

    def _rotate(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, _BLOCK) @ self._rotation).view(x.shape)


class CpuPlatform(Platform):
    name = "cpu"
    device = torch.device("cpu")
    default_dtype = torch.float32
    max_batch_tokens = 128  # a batch takes long here, and cannot be preempted
    cache_memory_fraction = 0.5  # other processes need memory too
    has_fp8 = True  # as a reference: it saves memory, and is slower

    def __init__(self, dtype: str = "auto", graphs: bool | None = None) -> None:
        super().__init__(dtype, graphs=False)
        self._quantizes = dtype == "auto"  # a dtype that was asked for is kept exactly
        self._peak_bytes = 0

    def describe(self) -> dict[str, str]:
        return {
            "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
            "threads": str(torch.get_num_threads()),
            "memory": f"{psutil.virtual_memory().total / 1e9:.1f} GB",
        }

    def free_memory_bytes(self) -> int:
        return psutil.virtual_memory().available

    def peak_memory_bytes(self) -> int:
        self._peak_bytes = max(self._peak_bytes, psutil.Process().memory_info().rss)
        return self._peak_bytes

    def linear(self, weight: Tensor, bias: Tensor | None, *, may_quantize: bool = False) -> Linear:
        if may_quantize and self._quantizes and Int8Linear.suits(weight):
            return Int8Linear(weight, bias).forward
        return super().linear(weight, bias)

    def _read_pages(self, cache: LayerCache, pages: Tensor, dtype: torch.dtype) -> LayerCache:
        """Consecutive pages are read in place."""
        numbers = pages.tolist()
        start, end = numbers[0], numbers[0] + len(numbers)
        if cache.keys.dtype != dtype or numbers != list(range(start, end)):
            return super()._read_pages(cache, pages, dtype)
        return LayerCache(cache.keys[start:end], cache.values[start:end])
