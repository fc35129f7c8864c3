"""Tickets for tests, a clock that only the test moves, and a record of which work went first."""

from types import SimpleNamespace

from omni_duplex.core import priority as tickets
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine import priority
from omni_duplex.engine.priority import PriorityPolicy


def urgent(deadline_s=None):
    ticket = Ticket.issue(Priority.SESSION)
    return ticket if deadline_s is None else ticket.until(deadline_s)


def background(deadline_s=None):
    ticket = Ticket.issue(Priority.BACKGROUND)
    return ticket if deadline_s is None else ticket.until(deadline_s)


def stop_the_clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000.0)
    for module in priority, tickets:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def record_priorities(monkeypatch):
    """A set that receives, for every step on the device or a worker, whether it is background."""
    seen, tracking = set(), PriorityPolicy.tracking

    def recording(policy, ticket):
        seen.add(ticket.priority is Priority.BACKGROUND)
        return tracking(policy, ticket)

    monkeypatch.setattr(PriorityPolicy, "tracking", recording)
    return seen
