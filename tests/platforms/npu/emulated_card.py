"""What torch-npu cannot do without a card, emulated around the real package: device and graphs."""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import create_autospec

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_duplex.platforms.npu import NpuPlatform
from tests.platforms.npu import card_memory
from tests.platforms.npu.refusals import Refusals, capture
from tests.platforms.npu.vendor_kernels import KERNELS

ATTENTION = "npu_fused_infer_attention_score"
TOTAL_BYTES, FREE_BYTES = 64 << 30, 4 << 30


class NoWaiting(TorchFunctionMode):
    """Fails whatever would make the host wait for the device."""

    WAITS = frozenset(
        {
            *("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"),
            *("nonzero", "masked_select", "unique", "equal", "multinomial"),
        }
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.WAITS, f"{function.__name__} waits for the device"
        return function(*args, **(kwargs or {}))


@dataclass
class Step:
    operator: object
    args: tuple
    kwargs: dict
    outputs: list  # the tensors to fill, or None where the operator writes to its operands


class Graph(TorchDispatchMode):
    """`NPUGraph`: a tape of operators with their memory and their host arguments frozen."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.auto_dispatch_capture = False
        self.steps, self.overwritten, self.is_updated = [], [], False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        schema = operator._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(x, x.clone()) for x in _tensors(given[argument.name])]
        result = operator(*args, **kwargs)
        operands = {each.untyped_storage().data_ptr() for each in _tensors((args, kwargs))}
        if schema.is_mutable:
            self.steps.append(Step(operator, args, kwargs, None))
        elif any(each.untyped_storage().data_ptr() not in operands for each in _tensors(result)):
            self.steps.append(Step(operator, args, kwargs, _tensors(result)))
        return result

    def update(self, cpu_update_input):
        assert self.auto_dispatch_capture, "updates need auto_dispatch_capture=True"
        (changes,) = cpu_update_input
        for step in self._attention_steps():  # as the vendor does, this ignores unknown keys
            step.kwargs |= {key: changes[key] for key in changes.keys() & step.kwargs.keys()}
        self.is_updated = True

    def replay(self):
        waits = self.auto_dispatch_capture and self._attention_steps()
        assert self.is_updated or not waits, "a replay without an update would wait for ever"
        self.is_updated = False
        Graph.replays += 1
        for step in self.steps:
            result = step.operator(*step.args, **step.kwargs)
            if step.outputs is not None:
                for output, fresh in zip(step.outputs, _tensors(result), strict=True):
                    output.copy_(fresh)

    def _attention_steps(self):
        return [step for step in self.steps if step.operator.__name__ == f"{ATTENTION}.default"]


@contextmanager
def _capture(graph, pool=None, auto_dispatch_capture=False, capture_error_mode="global"):
    graph.auto_dispatch_capture = auto_dispatch_capture
    capture.is_on = True
    try:
        with NoWaiting(), graph:
            yield
    finally:
        capture.is_on = False
    while graph.overwritten:  # a capture records and does not execute
        tensor, before = graph.overwritten.pop()
        tensor.copy_(before)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Card:
    """Makes the unchanged `NpuPlatform` usable, with the CPU's memory as the card's."""

    def __init__(self, torch_npu, monkeypatch):
        self.soc_version = 253
        self.calls = Counter()
        self.attended = set()  # the layout, head size and dtype of each attention call
        self.library = torch.library.Library("npu", "IMPL")
        for name, kernel in KERNELS.items():
            self.library.impl(name, self._counted(name, kernel), "CPU")

        behaviours = {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "get_soc_version": lambda: self.soc_version,
            "get_device_name": lambda *_: "Emulated Ascend",
            "mem_get_info": lambda *_: (FREE_BYTES, TOTAL_BYTES),
            "NPUGraph": Graph,
            "graph": _capture,
        }
        idle = ("set_device", "synchronize", "empty_cache", "set_compile_mode", "graph_pool_handle")
        for name in (*behaviours, *idle, "Event"):
            # An autospec holds each call to the signature of the real function.
            spec = create_autospec(getattr(torch_npu.npu, name), side_effect=behaviours.get(name))
            monkeypatch.setattr(torch_npu.npu, name, spec)
        options = {}
        monkeypatch.setattr(torch_npu._C, "_npu_setOption", options.update)
        monkeypatch.setattr(
            torch_npu._C, "_npu_getOption", lambda name: options.get(name, "").encode() or None
        )
        monkeypatch.setattr(torch_npu._C, "_get_cann_version", lambda module: "9.1.0")
        card_memory.install(monkeypatch)
        on_the_cpu = property(lambda _: card_memory.CARD, lambda _, device: None)
        monkeypatch.setattr(NpuPlatform, "device", on_the_cpu, raising=False)
        monkeypatch.setattr(Graph, "replays", 0)

    @contextmanager
    def watching_every_thread(self, monkeypatch):
        """A torch mode holds for one thread, and models load and run on threads of their own."""
        run = threading.Thread.run

        def run_watched(thread):
            with Refusals():
                run(thread)

        monkeypatch.setattr(threading.Thread, "run", run_watched)
        with Refusals():
            yield

    def _counted(self, name, kernel):
        def run(*args, **kwargs):
            self.calls[name] += 1
            if name == ATTENTION:
                self.attended.add((kwargs.get("input_layout"), args[0].shape[-1], args[0].dtype))
            return kernel(*args, **kwargs)

        return run
