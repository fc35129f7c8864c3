"""Keeps a lucky start from costing a turn a gap.

The microphone is the clock, so a turn's later units come a second apart, give or take their wait
for the device. If the first had none and a later one a long wait, the player runs dry. So under
load, the quickest first units are held until a slow later one would just be in time.
"""

import time
from collections import deque

_SLACK_S = 0.14  # a player's usual buffer of 300 ms, less the 160 that the vocoder holds back
_SLOWEST_RATIO = 1.4  # of a slow unit, such as one beside a new call's voice, to the 90th centile
_LATEST_START_S = 0.25  # no first audio is held longer after its unit began
_MEMORY_S, _MOST_REMEMBERED = 3, 1024


class TurnPacer:
    """One for all sessions."""

    def __init__(self) -> None:
        self._units: deque[tuple[float, float]] = deque(maxlen=_MOST_REMEMBERED)  # end, length

    def note_later_unit(self, took_s: float) -> None:
        self._units.append((time.monotonic(), took_s))

    def hold_s(self, took_s: float) -> float:
        """For a turn's first audio."""
        since_s = time.monotonic() - _MEMORY_S
        recent_s = sorted(each for at_s, each in self._units if at_s > since_s) or [0]
        slowest_s = _SLOWEST_RATIO * recent_s[len(recent_s) * 9 // 10]
        return max(min(slowest_s - _SLACK_S, _LATEST_START_S) - took_s, 0)
