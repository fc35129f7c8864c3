"""Tells the emulated card's tensors from the host's, though both are in the CPU's memory.

The card is the device "cpu:0". torch forgets that index, so the storage carries a mark.
"""

import torch
from torch.utils._device import _device_constructors

CARD = torch.device("cpu", 0)
HOST = torch.device("cpu", 1)  # only ever asked for: a plain "cpu" may have been either
_CPU = torch.device("cpu")


def is_on_card(tensor):
    return "is_on_card" in vars(tensor.untyped_storage())


def mark(tensor):
    tensor.untyped_storage().is_on_card = True


class Generator(torch.Generator):
    on_card = {}  # noqa: RUF012 - by the native object, which an operator's argument shares

    def __init__(self, device="cpu"):
        self.on_card[self._cdata] = device == CARD


def install(monkeypatch):
    """Mends the calls in which torch would lose the index."""
    base = torch._C.TensorBase

    def device(tensor):
        return CARD if is_on_card(tensor) else base.device.__get__(tensor)

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        target, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format}
        if target in (None, tensor.device):
            return base.to(tensor, copy=copy, **options)
        return torch.ops.aten._to_copy(tensor, device=HOST if target == _CPU else target, **options)

    def for_the_host(name, method):
        def call(tensor, *args, **kwargs):
            if is_on_card(tensor):
                raise RuntimeError(f"Ascend refuses {name} of a tensor that is not on the host")
            return method(tensor, *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, name, call)

    def through_the_host(make):
        def call(*args, **kwargs):
            if kwargs.get("device") != CARD:
                return make(*args, **kwargs)
            return to(make(*args, **kwargs | {"device": _CPU}), CARD)

        return call

    monkeypatch.setattr(torch.Tensor, "device", property(device))
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: to(tensor, _CPU))
    for_the_host("numpy", base.numpy)
    for_the_host("pin_memory", lambda tensor: tensor)
    _device_constructors()  # `with torch.device(...)` keeps this set, which must hold the originals
    for name in ("tensor", "as_tensor"):
        monkeypatch.setattr(torch, name, through_the_host(getattr(torch, name)))
    monkeypatch.setattr(torch, "Generator", Generator)
