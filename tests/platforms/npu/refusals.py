"""What torch-npu refuses in PyTorch's own operators, read from its source.

What it does only with a warning counts as refused: running on the host, and float64 as float32.
"""

import re
import threading
from functools import cache
from importlib.resources import files

import torch
import yaml
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tests.platforms.npu.card_memory import CARD, HOST, Generator, is_on_card, mark

FORMATS = (None, torch.contiguous_format, torch.preserve_format)
DTYPES = (torch.float64, torch.complex128, torch.qint8, torch.quint8, torch.qint32)
COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SHIFTS = {"__rshift__", "__irshift__", "__lshift__", "__ilshift__"}
# These copy an operand that is a host scalar to the card; the others pass it by value.
UPLOAD_SCALARS = {"where", "maximum", "minimum", "masked_fill_", "logical_or", "atan2"}
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "multinomial"}
# Outside inference mode, torch has already chosen the CPU's form of these.
CPU_FORMS = {"_scaled_dot_product_flash_attention_for_cpu"}

capture = threading.local()  # `is_on` while this thread records a graph


@cache
def kernels():
    """The operators of the wheel's own table, as "name.overload"."""
    table = (files("torch_npu") / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    entries = yaml.load(table, yaml.CSafeLoader)["supported"]
    schemas = (each if isinstance(each, str) else each["func"] for each in entries)
    return {re.match(r"[\w.]+", schema)[0] for schema in schemas}


@cache
def route(operator):
    """How the card would run it: by a "kernel", in "parts" that are operators too, or not."""
    name = operator.__name__.removesuffix(".default")
    if operator.namespace == "npu" or name in kernels() | CPU_FORMS:
        return "kernel"
    has_kernel = operator.has_kernel_for_dispatch_key
    if has_kernel(DispatchKey.CompositeImplicitAutograd):
        return "parts"
    if has_kernel(DispatchKey.CompositeExplicitAutogradNonFunctional):  # calls its `out` form
        family = name.split(".")[0].removesuffix("_")
        has_out = any(re.fullmatch(rf"{family}\.\w*out", each) for each in kernels())
        return "kernel" if has_out or torch.Tag.view_copy in operator.tags else None
    return "kernel" if has_kernel(DispatchKey.CompositeExplicitAutograd) else None


def _flat(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def _tensors(values):
    return [each for each in _flat(values) if isinstance(each, torch.Tensor)]


class Refusals(TorchDispatchMode):
    """Checks each operator that involves the card, and marks its results as the card's."""

    def __init__(self):
        super().__init__()
        self._depth = 0  # of operators on the card that are being run in parts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        values = [*args, *kwargs.values()]
        tensors, device = _tensors(values), kwargs.get("device")
        on_host = [each for each in tensors if not is_on_card(each)]
        is_scratch = self._depth and not tensors  # made by a part, with its operand's options
        if len(on_host) == len(tensors) and device != CARD and not is_scratch:
            return operator(*args, **kwargs)

        if route(operator) == "parts":
            self._depth += 1
            try:
                with self:
                    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                self._depth -= 1
        reason = _why_refused(operator, args, values, on_host)
        if getattr(capture, "is_on", False):
            reason = reason or _why_not_captured(operator, args, on_host, device)
        if reason is None:
            result = operator(*args, **kwargs)
            if device == HOST or operator._schema.is_mutable:
                return result
            for each in _tensors([result]):
                mark(each)
                reason = f"the dtype {each.dtype}" if each.dtype in DTYPES else reason
        if reason:
            raise RuntimeError(f"Ascend refuses {reason}: {operator}")
        return result


def _why_refused(operator, args, values, on_host):
    name = operator.overloadpacket.__name__
    if route(operator) is None:
        return "an operator without a kernel"
    for value in values:
        if isinstance(value, torch.memory_format) and value not in FORMATS:
            return "any memory format but the contiguous one"
        if isinstance(value, torch._C.Generator) and not Generator.on_card.get(value._cdata):
            return "a generator of the host"
    if name in INDEXING:  # indices may come from the host
        on_host = [each for each in on_host if all(each is not index for index in args[1])]
    if name not in COPIES and any(each.ndim for each in on_host):
        return "operands on both the host and the card"
    if name == "stft" and args[0].dtype != torch.float32:
        return "a 16-bit stft"
    if name == "upsample_linear1d":
        if args[1][0] < args[0].shape[-1]:
            return "linear downsampling"  # a kernel fault that vllm-omni met
        if args[3:] and args[3] is not None:
            return "a scale factor, as only a size is documented"
    return None


def _why_not_captured(operator, args, on_host, device):
    """A graph would repeat a copy from host memory that has long been reused."""
    name = operator.overloadpacket.__name__
    has_mask = name == "index" and any(each.dtype == torch.bool for each in _tensors(args[1:]))
    if name in WAITS or has_mask or device == HOST:
        return "waiting for the card in a graph"
    if name in SHIFTS and not isinstance(args[1], torch.Tensor):
        return "a shift by a number, which it copies from the host, in a graph"
    if on_host and name in COPIES | INDEXING | UPLOAD_SCALARS:
        return "a copy from the host in a graph"
    return None
