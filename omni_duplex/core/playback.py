"""When a listener runs out of audio, if it plays each chunk as soon as it can."""

import time


class PlaybackClock:
    def __init__(self, starts_s: float | None = None) -> None:
        self.dry_s = time.monotonic() if starts_s is None else starts_s

    def add(self, duration_s: float) -> None:
        self.dry_s = max(self.dry_s, time.monotonic()) + duration_s

    @property
    def left_s(self) -> float:
        """Negative once it has run dry."""
        return self.dry_s - time.monotonic()
