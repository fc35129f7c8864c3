"""Audio as it crosses the Model interface: mono float32 in [-1, 1] at two fixed rates."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Samples: TypeAlias = NDArray[np.float32]

INPUT_RATE_HZ = 16_000
OUTPUT_RATE_HZ = 24_000


def silence(sample_count: int) -> Samples:
    return np.zeros(sample_count, np.float32)
