"""Named tensors from a checkpoint, or made up on the device. Layers take what they need."""

import math
import pickle
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import read_json, require
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.fp8 import Fp8Linear, Fp8Rows
from omni_duplex.platforms.operands import Linear


class Source(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class Checkpoint:
    def __init__(self, label: str, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._label = label
        self._readers = readers

    @property
    def names(self) -> Collection[str]:
        return self._readers.keys()

    def tensor(self, name: str) -> Tensor:
        if name not in self._readers:
            raise SetupError(f"{self._label} lacks the tensor {name}.")
        return self._readers[name]()

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensor(name)
        if tensor.shape != shape:
            raise SetupError(
                f"The tensor {name} in {self._label} has shape {list(tensor.shape)}, "
                f"but the configuration asks for {list(shape)}."
            )
        return tensor


def open_safetensors(folder: Path, name: str = "model.safetensors") -> Checkpoint:
    index, files = folder / f"{name}.index.json", {name}
    if index.exists():
        if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
            raise SetupError(f"{index} lacks its weight_map.")
        files = set(map(str, weight_map.values()))
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in sorted(files):
        try:
            shard = safe_open(require(folder / file), "pt")
        except SafetensorError as error:
            raise SetupError(f"{folder / file} is damaged: {error}") from error
        names = shard.keys()  # type: ignore[no-untyped-call]
        readers |= {each: partial(shard.get_tensor, each) for each in names}
    return Checkpoint(str(folder), readers)


def open_state_dict(path: Path, rename: Callable[[str], str] = str) -> Checkpoint:
    try:
        state = torch.load(require(path), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError) as error:
        raise SetupError(f"{path} is damaged, or holds more than tensors: {error}") from error
    return Checkpoint(str(path), {rename(name): tensor.detach for name, tensor in state.items()})


class RandomWeights:
    """Seeded by name and exact in bfloat16, so that every dtype gets the same model."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device, dtype=torch.bfloat16)
        fan_in = math.prod(shape[1:])
        if name.endswith("bias"):
            return noise.mul_(0.02)
        if fan_in > 1:
            return noise.mul_(fan_in**-0.5)
        # A gain: of a norm, or of a weight-normed layer, where 1 would let a vocoder overflow.
        return noise.mul_(0.02).add_(1 if len(shape) == 1 else 0.5)


class Norm(NamedTuple):
    """A LayerNorm's parameters, in the order that `Platform.add_layer_norm` takes them."""

    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class Weights:
    """A source seen from one prefix: `weights / "layers" / 3` is the scope "layers.3."."""

    source: Source
    platform: Platform
    dtype: torch.dtype
    prefix: str = ""
    may_quantize: bool = False
    is_fp8: bool = False  # its linear layers, which then take only [T, C]

    def __truediv__(self, scope: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def as_type(self, dtype: torch.dtype) -> "Weights":
        return replace(self, dtype=dtype)

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self.source.read(self.prefix + name, shape)
        return tensor.to(self.platform.device).to(self.dtype)

    def weight_normed(self, *shape: int) -> Tensor:
        """The plain weight of a weight-normed layer."""
        wide = self.as_type(torch.float32) / "parametrizations.weight"
        gain = wide.get("original0", shape[0], *[1] * (len(shape) - 1))
        direction = wide.get("original1", *shape)
        length: Tensor = direction.flatten(1).norm(dim=1).view_as(gain)
        return (direction * (gain / length)).to(self.dtype)

    def linear(
        self, inputs: int, outputs: Mapping[str, int], biased: bool | Collection[str] = True
    ) -> Linear:
        """The named layers as one, their outputs side by side. `biased` may name only some."""
        if isinstance(biased, bool):
            biased = outputs if biased else ()
        parts = [self.get(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [
            self.get(f"{name}.bias", size) if name in biased else parts[0].new_zeros(size)
            for name, size in outputs.items()
        ]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat(biases) if biased else None
        if self.is_fp8:
            return Fp8Linear(self.platform.fp8_linear, Fp8Rows.of(weight), bias)
        return self.platform.linear(weight, bias, may_quantize=self.may_quantize)

    def convolution(self, name: str, inputs: int, outputs: int, size: int) -> Linear:
        """A 1-D convolution as a layer over windows [..., size * inputs], oldest frame first."""
        weight = self.get(f"{name}.weight", outputs, inputs, size).mT.flatten(1)
        return self.platform.linear(weight, self.get(f"{name}.bias", outputs))

    def codebook(self, sums_name: str, size: int, width: int) -> Tensor:
        """[size, width] in float32. The file holds each entry's sum and count from training."""
        wide = self.as_type(torch.float32)
        usage = wide.get("cluster_usage", size).clamp(min=1e-5)
        return wide.get(sums_name, size, width) / usage[:, None]

    def norm(self, name: str, size: int, epsilon: float = 1e-5) -> Norm:
        return Norm(self.get(f"{name}.weight", size), self.get(f"{name}.bias", size), epsilon)
