"""Keeps a lucky start from costing a turn a gap.

The microphone is the clock, so a turn's later units come a second apart, give or take their wait
for the device. If the first had none and a later one a long wait, the player runs dry. So under
load, the quickest first units are held until the slowest of late would just be in time.
"""

import time
from collections import deque

# A player's usual buffer of 300 ms, less the 160 ms that the vocoder holds back, less a margin.
_SLACK_S = 0.12
_LATEST_START_S = 0.25  # no first audio is held longer after its unit was due
_MEMORY_S, _MOST_REMEMBERED = 3, 1024


class TurnPacer:
    """One for all sessions."""

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=_MOST_REMEMBERED)  # end, length

    def note_later_unit(self, took_s: float) -> None:
        self._waits.append((time.monotonic(), took_s))

    def hold_s(self, took_s: float) -> float:
        """For a turn's first audio. One slow unit is an accident, so the second slowest counts."""
        since_s = time.monotonic() - _MEMORY_S
        slowest_s = sorted(each for at_s, each in self._waits if at_s > since_s)[-2:-1] or [0]
        return max(min(slowest_s[0] - _SLACK_S, _LATEST_START_S) - took_s, 0)
