"""Full-size networks that take no memory, from a list of a checkpoint's tensors."""

import torch

from omni_duplex.platforms.cpu import CpuPlatform


class Meta(CpuPlatform):
    device = torch.device("meta")


class Listed:
    """Tensors by name and shape, noting which are taken."""

    def __init__(self, shapes=()):
        self.shapes, self.taken = dict(shapes), set()

    def read(self, name, shape):
        assert list(shape) == self.shapes[name], name
        self.taken.add(name)
        return torch.empty(shape, device="meta")
