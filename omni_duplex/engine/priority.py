"""The one policy that reads a ticket's priority, for the device and the host's workers alike.

Sessions go first. Background work has all the time that they leave, and while they are busy a
small share, so that it is slow but never stuck. A step cannot be interrupted, so the share is kept
by resting after each one.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from omni_duplex.core.priority import Priority, Ticket

BACKGROUND_SHARE = 0.05
POLL_S = 0.005  # how often background work that is held back asks again
# A session's job is many steps. Without this, every worker would begin a long one between two.
LINGER_S = 0.03


class PriorityPolicy:
    def __init__(self) -> None:
        self.session_steps = 0  # waiting or running
        self._last_step_s = -math.inf

    @property
    def sessions_are_busy(self) -> bool:
        return bool(self.session_steps) or 0 < time.monotonic() - self._last_step_s < LINGER_S

    @contextmanager
    def tracking(self, ticket: Ticket) -> Iterator[None]:
        """Around a step, from its submission to its result."""
        is_session = ticket.priority is Priority.SESSION
        self.session_steps += is_session
        try:
            yield
        finally:
            if is_session:
                self._last_step_s = time.monotonic()
                self.session_steps -= 1


PROCESS_POLICY = PriorityPolicy()  # all models and decoders of a process share its cores


class BackgroundBudget:
    """When one executor may begin a background step."""

    def __init__(self, policy: PriorityPolicy) -> None:
        self._policy = policy
        self._running = 0
        self._rested_s = -math.inf

    def allows(self) -> bool:
        has_rested = not self._running and time.monotonic() >= self._rested_s
        return has_rested or not self._policy.sessions_are_busy

    def begin(self) -> float:
        self._running += 1
        return time.monotonic()

    def end(self, began_s: float) -> None:
        self._running -= 1
        took_s = time.monotonic() - began_s
        self._rested_s = max(self._rested_s, began_s + took_s / BACKGROUND_SHARE)
