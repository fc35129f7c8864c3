"""NVIDIA cards: Triton kernels and CUDA graphs."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.platforms.cuda.operations import TritonPlatform
from omni_duplex.platforms.fp8 import Fp8Rows
from omni_duplex.platforms.operands import Graph, HostLengths


class _CudaGraph:
    def __init__(self, graph: torch.cuda.CUDAGraph, outputs: Sequence[Tensor]) -> None:
        self._graph = graph
        self._outputs = outputs

    @torch.inference_mode()
    def replay(self, lengths: HostLengths | None) -> Sequence[Tensor]:
        self._graph.replay()  # the kernels read their lengths from device memory
        return self._outputs


class CudaPlatform(TritonPlatform):
    name = "cuda"
    graphs_by_default = True
    graphs_read_lengths = True
    queues_work = True
    convolution_format = torch.channels_last

    def __init__(self, dtype: str = "auto", graphs: bool | None = None) -> None:
        super().__init__(dtype, graphs)
        self.device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(self.device)
        self.multiprocessors = card.multi_processor_count
        self.shared_memory_bytes = card.shared_memory_per_multiprocessor
        capability = torch.cuda.get_device_capability(self.device)
        self.has_fp8 = capability >= (8, 9)
        self.launches_early = capability >= (9, 0)
        # float32 must mean float32, and cuDNN attention compiles anew for every image size.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._side_stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._peak_bytes = 0

    @classmethod
    def why_unavailable(cls) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
        if not torch.cuda.is_available():
            return "torch sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        if find_spec("triton") is None:
            return "Triton is missing; pip install triton"
        return None

    def describe(self) -> dict[str, str]:
        card = torch.cuda.get_device_properties(self.device)
        return {
            "card": card.name,
            "architecture": f"sm_{card.major}{card.minor}",
            "memory": f"{card.total_memory / 1e9:.1f} GB",
            "CUDA": str(torch.version.cuda),
        }

    def free_memory_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_memory_bytes(self) -> int:
        """All that the driver has handed out. The allocator keeps what it took, so polls see it."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        self._peak_bytes = max(self._peak_bytes, total_bytes - free_bytes)
        return self._peak_bytes

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.device)
        torch.set_num_threads(1)  # host tensors are small, and waking a thread pool is slower

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def multiply_fp8(self, rows: Fp8Rows, weight: Fp8Rows) -> Tensor:
        suits_tensor_cores = not any(size % 16 for size in weight.values.shape)
        if self.tiles_for(rows.values, weight.values) or not suits_tensor_cores:
            return super().multiply_fp8(rows, weight)
        return torch._scaled_mm(
            rows.values, weight.values.T, rows.scales, weight.scales.T, out_dtype=torch.bfloat16
        )

    def stage(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(*shape, dtype=dtype, pin_memory=True)

    def copy_aside(self, targets: Sequence[Tensor], sources: Sequence[Tensor], wait: bool) -> None:
        if not wait:
            self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            super().copy_aside(targets, sources, wait=False)
        if wait:
            self._side_stream.synchronize()

    @torch.inference_mode()
    def capture(self, run: Callable[[], Sequence[Tensor]]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which empties the allocator's cache on every capture.
        with torch.cuda.stream(self._capture_stream):
            torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]  # its workspace
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                graph.capture_end()
        return _CudaGraph(graph, outputs)
