"""When each token is spoken: dynamic time warping through the decoder's attention to the audio."""

import numpy as np
from numpy.typing import NDArray


def token_starts(scores: NDArray[np.float32]) -> list[int]:
    """The first frame of each token, on the path through `scores` [tokens, frames] of highest sum.

    The path runs from corner to corner, by steps to the next token or the next frame or both.
    """
    sums = scores.cumsum(1, dtype=np.float64)
    # For each token and frame, the best total of a path that enters the token there, less the
    # token's own scores before that frame. Its running maximum then gives a whole row at once.
    entries = np.full_like(sums, -np.inf)
    is_diagonal = np.zeros(sums.shape, bool)
    entries[0, 0] = 0
    for token in range(1, len(sums)):
        above = np.maximum.accumulate(entries[token - 1]) + sums[token - 1]
        diagonal = np.concatenate([[-np.inf], above[:-1]])
        is_diagonal[token] = diagonal >= above
        entries[token] = np.maximum(above, diagonal) - sums[token] + scores[token]
    starts, last = [], sums.shape[1] - 1
    for token in reversed(range(len(sums))):
        starts.append(int(entries[token, : last + 1].argmax()))
        last = starts[-1] - int(is_diagonal[token, starts[-1]])
    return starts[::-1]
