"""Rotary angles for positions that grow without bound."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.platforms.operands import Rotation


def rotary_angles(positions: Ints, head_size: int, max_period: float) -> NDArray[np.float32]:
    """[T] -> [T, D/2]. On the host, since a float32 product errs by 0.06 rad after a day."""
    frequencies = max_period ** (-np.arange(0, head_size, 2) / head_size)
    return (np.multiply.outer(positions, frequencies) % (2 * np.pi)).astype(np.float32)


def rotation_by(angles: Tensor) -> Rotation:
    return Rotation(angles.cos(), angles.sin())
