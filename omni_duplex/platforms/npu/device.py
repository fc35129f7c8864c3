"""The card itself: detection, memory, streams and graph capture."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.core.errors import SetupError
from omni_duplex.platforms.npu.graphs import NpuGraph
from omni_duplex.platforms.npu.installation import find_fault
from omni_duplex.platforms.npu.operations import PAGED_ATTENTION, VendorOperations
from omni_duplex.platforms.operands import AttentionPlan, Graph, HostLengths, LayerCache

_GENERATIONS = {"A2": range(220, 226), "A3": range(250, 257)}  # by SoC version
_SETTINGS_AGAINST_GRAPHS = {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}


def _generation(soc_version: int) -> str | None:
    return next((name for name, span in _GENERATIONS.items() if soc_version in span), None)


class _Rerun:
    """In place of a graph: calls the function again, with the current lengths."""

    def __init__(self, platform: "NpuPlatform", run: Callable[[], Sequence[Tensor]]) -> None:
        self._platform = platform
        self._run = run

    @torch.inference_mode()
    def replay(self, lengths: HostLengths | None) -> Sequence[Tensor]:
        self._platform.rerun_lengths = lengths
        try:
            return self._run()
        finally:
            self._platform.rerun_lengths = None


class NpuPlatform(VendorOperations):
    name = "npu"

    def __init__(self, dtype: str = "auto", graphs: bool | None = None) -> None:
        self._npu: Any = import_module("torch_npu").npu
        self.device = torch.device("npu", self._npu.current_device())
        # Private weight layouts and compiled convolutions cannot be captured.
        self._npu.config.allow_internal_format = False
        self._npu.set_compile_mode(jit_compile=False)
        self._npu.conv.allow_hf32 = False  # or float32 convolutions get a shorter mantissa
        super().__init__(dtype, graphs)
        for variable, value in _SETTINGS_AGAINST_GRAPHS.items():
            if self.uses_graphs and os.environ.get(variable) == value:
                raise SetupError(f"NPU graphs cannot be captured with {variable}={value}.")
        self.rerun_lengths: HostLengths | None = None
        self._graph_memory = self._npu.graph_pool_handle() if self.uses_graphs else None
        self._captured_plans: list[tuple[HostLengths, int]] | None = None
        self._peak_bytes = 0

    @classmethod
    def why_unavailable(cls) -> str | None:
        if fault := find_fault():
            return fault
        npu = import_module("torch_npu").npu
        if not npu.is_available():
            return "torch-npu sees no card; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES"
        if _generation(npu.get_soc_version()) is None:
            return f"{npu.get_device_name()} is neither an A2 nor an A3, whose operators are needed"
        return None

    def describe(self) -> dict[str, str]:
        return {
            "card": f"{self._npu.get_device_name()} ({_generation(self._npu.get_soc_version())})",
            "memory": f"{self._npu.mem_get_info()[1] / 1e9:.1f} GB",
            "CANN": self._npu.utils.get_cann_version() or "unknown",
            "torch-npu": self._vendor.__version__,
        }

    def free_memory_bytes(self) -> int:
        self._npu.empty_cache()
        return int(self._npu.mem_get_info(self.device)[0])

    def peak_memory_bytes(self) -> int:
        free_bytes, total_bytes = self._npu.mem_get_info(self.device)
        self._peak_bytes = max(self._peak_bytes, total_bytes - free_bytes)
        return self._peak_bytes

    def bind_thread(self) -> None:
        self._npu.set_device(self.device)

    def synchronize(self) -> None:
        self._npu.synchronize(self.device)

    def stage(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return super().pinned(shape, dtype).pin_memory()

    def paged_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        return super().paged_attention(queries, cache, self._current(plan, len(queries)))

    def paired_attention(self, queries: Tensor, cache: LayerCache, plan: AttentionPlan) -> Tensor:
        return super().paired_attention(queries, cache, self._current(plan, len(queries)))

    def _current(self, plan: AttentionPlan, tokens: int) -> AttentionPlan:
        """With the lengths of a rerun. A capture takes note of it."""
        if self.rerun_lengths is not None:
            plan = replace(plan, host=self.rerun_lengths)
        if self._captured_plans is not None:
            self._captured_plans.append((plan.host, tokens))
        return plan

    @torch.inference_mode()  # as the replay, since both write to the graph's own tensors
    def capture(self, run: Callable[[], Sequence[Tensor]]) -> Graph:
        # Portable attention slices by the host's lengths, which no update of a graph can reach.
        if any(operation == PAGED_ATTENTION for operation, _ in self.fallbacks):
            return _Rerun(self, run)
        graph, plans = self._npu.NPUGraph(), list[tuple[HostLengths, int]]()
        self._captured_plans = plans
        try:
            with self._npu.graph(
                graph,
                pool=self._graph_memory,
                auto_dispatch_capture=True,
                capture_error_mode="thread_local",
            ):
                outputs = run()
        finally:
            self._captured_plans = None
        if any(plan != plans[0] for plan in plans):
            raise ValueError("A replay is given one set of lengths, so a graph can hold one plan.")
        return NpuGraph(self._npu, graph, outputs, tokens=plans[0][1] if plans else 0)
