"""A token bucket. The caller brings the clock."""


class Allowance:
    """Holds up to `burst`, and gains `rate_per_s`."""

    def __init__(self, rate_per_s: float, burst: float) -> None:
        self._rate_per_s = rate_per_s
        self._burst_s = burst / rate_per_s
        self._full_at_s = float("-inf")

    def spend(self, amount: float, now_s: float) -> None:
        """Even if that leaves a debt."""
        self._full_at_s = max(self._full_at_s, now_s) + amount / self._rate_per_s

    def wait_s(self, now_s: float) -> float:
        """Until the debt is paid; 0 if there is none."""
        return max(self._full_at_s - self._burst_s - now_s, 0)
