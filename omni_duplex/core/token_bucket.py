"""A token bucket. The caller brings the clock."""


class TokenBucket:
    """Holds up to `burst`, and gains `rate_per_s`."""

    def __init__(self, rate_per_s: float, burst: float) -> None:
        self._rate_per_s = rate_per_s
        self._burst_s = burst / rate_per_s
        self._full_at_s = float("-inf")

    def spend(self, amount: float, now_s: float) -> None:
        """Even if that leaves a debt."""
        self._full_at_s = max(self._full_at_s, now_s) + amount / self._rate_per_s

    def take(self, amount: float, now_s: float) -> bool:
        """Spend, unless there is a debt already."""
        if is_allowed := not self.wait_s(now_s):
            self.spend(amount, now_s)
        return is_allowed

    def wait_s(self, now_s: float) -> float:
        """Until the debt is paid; 0 if there is none."""
        return max(self._full_at_s - self._burst_s - now_s, 0)
