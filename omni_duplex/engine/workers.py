"""Threads for a model's work on the host, which take the most urgent step first."""

import asyncio
import bisect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine.priority import POLL_S, BackgroundBudget, PriorityPolicy

_Result = TypeVar("_Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def call_for_future(call: Callable[[], _Result]) -> _Result:
    """An asyncio future cannot hold StopIteration: whoever awaits it would wait for ever."""
    try:
        return call()
    except StopIteration as error:
        raise RuntimeError("A step raised StopIteration.") from error


class _Job(NamedTuple):
    ticket: Ticket
    call: Callable[[], Any]
    outcome: Future[Any]


class Workers:
    """Each caller awaits one step at a time, so admission bounds the queue."""

    def __init__(self, count: int, name: str, policy: PriorityPolicy) -> None:
        self._policy = policy
        self._steps: list[_Job] = []  # most urgent first
        self._budget = BackgroundBudget(policy)
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, call: Callable[[], _Result], ticket: Ticket) -> _Result:
        """By priority, then by deadline. A step cancelled in the queue never runs."""
        outcome: Future[_Result] = Future()
        with self._changed:
            if self._is_closed:
                raise RuntimeError("The workers are closed.")
            # Behind a steady flow of more urgent ones, a cancelled step would never leave the list.
            self._steps = [step for step in self._steps if not step.outcome.cancelled()]
            bisect.insort(self._steps, _Job(ticket, call, outcome), key=_urgency)
            self._changed.notify()
        with self._policy.tracking(ticket):
            return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for step in self._steps:
                step.outcome.cancel()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            while not (self._is_closed or self._can_begin()):
                self._changed.wait(POLL_S if self._steps else None)
            if self._is_closed:
                return False
            step = self._steps.pop(0)
            if not step.outcome.set_running_or_notify_cancel():
                return True
            began_s = self._budget.begin() if step.ticket.priority is Priority.BACKGROUND else None
        try:
            step.outcome.set_result(call_for_future(step.call))
        except Exception as error:
            step.outcome.set_exception(error)
        if began_s is not None:
            with self._changed:
                self._budget.end(began_s)
        return True

    def _can_begin(self) -> bool:
        if not self._steps:
            return False
        return self._steps[0].ticket.priority is Priority.SESSION or self._budget.allows()


def _urgency(job: _Job) -> tuple[Priority, float]:
    return job.ticket.priority, job.ticket.deadline_s
