"""Ascend A2 and A3 cards, on torch-npu. Checked against the vendor's schemas, not run on a card."""

from omni_duplex.platforms.npu.installation import explain_broken_torch

try:
    from omni_duplex.platforms.npu.device import NpuPlatform
except Exception as error:  # `import torch` loads torch-npu, and fails with it in many ways
    if explanation := explain_broken_torch():
        raise ImportError(explanation) from error
    raise

__all__ = ["NpuPlatform"]
