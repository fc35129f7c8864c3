"""A clock that only the test moves, and a record of which work was spare."""

from types import SimpleNamespace

from omni_duplex.engine import priority, scheduler
from omni_duplex.engine.workers import Workers


def stop_the_clock(monkeypatch, cores=8):
    clock = SimpleNamespace(now_s=1000.0)
    monkeypatch.setattr(priority, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    monkeypatch.setattr(priority, "usable_cores", lambda: cores)
    monkeypatch.setattr(priority._Sessions, "last_busy_s", 0)
    monkeypatch.setattr(priority._Sessions, "due_s", ())
    return clock


def record_priorities(monkeypatch):
    """A set that receives, for every step on the device or a worker thread, whether it is spare."""
    seen, waiting, run = set(), scheduler._Waiting, Workers.run

    def queueing(*fields):
        seen.add(priority.is_background())
        return waiting(*fields)

    def running(workers, *arguments, **named):
        seen.add(priority.is_background())
        return run(workers, *arguments, **named)

    monkeypatch.setattr(scheduler, "_Waiting", queueing)
    monkeypatch.setattr(Workers, "run", running)
    return seen
