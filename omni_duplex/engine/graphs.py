"""Runs tensor functions through captured graphs, one per function and set of shapes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import BatchMetadata
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import AttentionPlan, Graph

ROW_BUCKETS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_ALIGNMENT = 4  # words: kernels are compiled for operands on 16-byte boundaries
_DTYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.float32): torch.float32}


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    words: Tensor
    tensors: Sequence[Tensor]


class Graphs:
    """Calls `function(*arguments)` with the host's arguments turned into the device's.

    An int32 or float32 array becomes a tensor and a `BatchMetadata` an `AttentionPlan`, all in one
    upload. Tensors pass through, and anything else is a constant of the graph. The first call with
    new shapes runs eagerly and is then captured, so warming up is just calling.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._captured: dict[Hashable, _Captured] = {}

    def pad(self, size: int, buckets: Sequence[int] = ROW_BUCKETS) -> int:
        """The size that a batch must be padded to. Without graphs nothing is padded."""
        if not self._platform.uses_graphs:
            return size
        if size > buckets[-1]:
            raise ValueError(f"A size of {size} is past the last graph bucket, {buckets[-1]}.")
        return next(bucket for bucket in buckets if bucket >= size)

    def sizes_to_warm(self, most: int, buckets: Sequence[int] = ROW_BUCKETS) -> list[int]:
        """Largest first, so that the smaller graphs reuse its memory."""
        if not self._platform.uses_graphs:
            return [buckets[0]]
        return [bucket for bucket in reversed(buckets) if bucket <= self.pad(most, buckets)]

    def plan(self, metadata: BatchMetadata) -> AttentionPlan:
        """For work too rare and too varied in shape to capture."""
        plan: AttentionPlan = _bind([metadata], self._platform.upload(_pack(metadata.arrays)), [])[
            0
        ]
        return plan

    def run(self, function: Callable[..., Sequence[Tensor]], *arguments: Any) -> Sequence[Tensor]:
        packed = _pack(list(_host_arrays(arguments)))
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if not self._platform.uses_graphs:
            return function(*_bind(arguments, self._platform.upload(packed), tensors))

        key = (function, *map(_signature, arguments))
        if (captured := self._captured.get(key)) is None:
            tensors = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
            words = self._platform.upload(packed)
            bound = _bind(arguments, words, tensors)
            outputs = [each.clone() for each in function(*bound)]
            graph = self._platform.capture(lambda: function(*bound))
            self._captured[key] = _Captured(graph, words, tensors)
            return outputs

        captured.words.copy_(self._platform.stage(packed), non_blocking=True)
        for static, tensor in zip(captured.tensors, tensors, strict=True):
            static.copy_(tensor)
        lengths = next(
            (each.host_lengths for each in arguments if isinstance(each, BatchMetadata)), None
        )
        return [output.clone() for output in captured.graph.replay(lengths)]


def _host_arrays(arguments: Sequence[Any]) -> Iterator[NDArray[Any]]:
    for argument in arguments:
        if isinstance(argument, BatchMetadata):
            yield from argument.arrays
        elif isinstance(argument, np.ndarray):
            yield argument


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _pack(arrays: Sequence[NDArray[Any]]) -> NDArray[np.int32]:
    words = np.empty(sum(_aligned(array.size) for array in arrays) or 1, np.int32)
    start = 0
    for array in arrays:
        words[start : start + array.size] = array.reshape(-1).view(np.int32)
        start += _aligned(array.size)
    return words


def _bind(arguments: Sequence[Any], words: Tensor, tensors: Sequence[Tensor]) -> list[Any]:
    start, next_tensor = 0, iter(tensors)

    def unpack(array: NDArray[Any]) -> Tensor:
        nonlocal start
        view = words[start : start + array.size].view(_DTYPES[array.dtype]).view(array.shape)
        start += _aligned(array.size)
        return view

    def bind(argument: Any) -> Any:
        if isinstance(argument, BatchMetadata):
            starts, lengths, table, slots, positions = map(unpack, argument.arrays)
            constants = argument.causal, argument.max_queries, argument.host_lengths
            return AttentionPlan(starts, lengths, table, slots, positions, *constants)
        if isinstance(argument, np.ndarray):
            return unpack(argument)
        return next(next_tensor) if isinstance(argument, Tensor) else argument

    return [bind(argument) for argument in arguments]


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, BatchMetadata):
        return argument.page_table.shape, len(argument.slots), argument.causal, argument.max_queries
    if isinstance(argument, np.ndarray | Tensor):
        return argument.shape, argument.dtype
    constant: Hashable = argument
    return constant
