"""Audio between a model and its clients: mono float32 in [-1, 1]. Input is at the model's rate."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Samples: TypeAlias = NDArray[np.float32]

OUTPUT_RATE_HZ = 24_000


def silence(sample_count: int) -> Samples:
    return np.zeros(sample_count, np.float32)
