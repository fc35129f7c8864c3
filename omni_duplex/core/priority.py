"""How urgent a piece of work is. Whoever admits the work makes its ticket, and passes it down."""

import time
from dataclasses import dataclass
from enum import IntEnum

from omni_duplex.core.token_bucket import TokenBucket

PATIENCE_S = 1.0  # how long a person waits for an answer; work on a frame has the frame's length
# A session may use this many seconds of lead each second, after a first burst.
_SESSION_SPEED, _SESSION_BURST_S = 2, 30


class Priority(IntEnum):
    SESSION = 0  # somebody in a call is waiting for it
    BACKGROUND = 1


@dataclass(frozen=True)
class Ticket:
    priority: Priority
    deadline_s: float  # on `time.monotonic`: a frame is late then, or a listener's audio runs dry
    lead_s: float  # the work is due from this long before its deadline

    @classmethod
    def issue(cls, priority: Priority, lead_s: float = PATIENCE_S) -> "Ticket":
        """For work that is due now."""
        return cls(priority, time.monotonic() + lead_s, lead_s)

    def renewed(self) -> "Ticket":
        return self.issue(self.priority, self.lead_s)

    def until(self, deadline_s: float) -> "Ticket":
        return Ticket(self.priority, deadline_s, self.lead_s)

    def not_overdue(self, by_s: float = 0) -> "Ticket":
        """For one slice of a long job: being late must not put all of it before others' work."""
        return self.until(max(self.deadline_s, time.monotonic() - by_s))


class SessionTickets:
    """One session's tickets. Input sent far ahead of the clock is background work."""

    def __init__(self) -> None:
        self._bucket = TokenBucket(_SESSION_SPEED, _SESSION_BURST_S)

    def issue(self, lead_s: float = PATIENCE_S) -> Ticket:
        is_in_time = self._bucket.take(lead_s, time.monotonic())
        return Ticket.issue(Priority.SESSION if is_in_time else Priority.BACKGROUND, lead_s)
