"""What torch-npu refuses in PyTorch's own operators, read from its source."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


class Refusals(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.memory_format) and each in CHANNELS_LAST:
                raise RuntimeError(f"Ascend has only the contiguous memory format: {operator}")
        return operator(*args, **kwargs)
