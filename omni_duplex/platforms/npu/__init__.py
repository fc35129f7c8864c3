"""Ascend A2 and A3 cards, on torch-npu. Checked against the vendor's schemas, not run on a card."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, so that `installation` can be imported when torch cannot.
    if name != "NpuPlatform":
        raise AttributeError(name)
    return import_module(f"{__name__}.device").NpuPlatform
