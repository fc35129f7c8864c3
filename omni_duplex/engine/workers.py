"""Threads for a model's work on the host, which take the most urgent step first."""

import asyncio
import bisect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from omni_duplex.engine import priority

_Result = TypeVar("_Result")


def call_for_future(call: Callable[[], _Result]) -> _Result:
    """An asyncio future cannot hold StopIteration: whoever awaits it would wait for ever."""
    try:
        return call()
    except StopIteration as error:
        raise RuntimeError("A step raised StopIteration.") from error


class _Job(NamedTuple):
    is_background: bool
    rank: float
    call: Callable[[], Any]
    outcome: Future[Any]


class Workers:
    """Each caller awaits one step at a time, so admission bounds the queue."""

    def __init__(self, count: int, name: str) -> None:
        self._steps: list[_Job] = []  # most urgent first
        self._budget = priority.BackgroundBudget(count / 2)  # the device's thread needs cores too
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    async def run(self, call: Callable[[], _Result], rank: float = 0) -> _Result:
        """Lower ranks go first, equal ones in turn. One cancelled in the queue never runs."""
        outcome: Future[_Result] = Future()
        with self._changed:
            if self._is_closed:
                raise RuntimeError("The workers are closed.")
            # Behind a steady flow of lower ranks, a cancelled step would never leave the list.
            self._steps = [step for step in self._steps if not step.outcome.cancelled()]
            new = _Job(priority.is_background(), rank, call, outcome)
            bisect.insort(self._steps, new, key=lambda step: (step.is_background, step.rank))
            self._changed.notify()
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
                self._changed.wait(priority.POLL_S if self._steps else None)
            if self._is_closed:
                return False
            step = self._steps.pop(0)
            if not step.outcome.set_running_or_notify_cancel():
                return True
            began_s = self._budget.begin() if step.is_background else None
        try:
            step.outcome.set_result(call_for_future(step.call))
        except Exception as error:
            step.outcome.set_exception(error)
        if began_s is not None:
            with self._changed:
                self._budget.end(began_s)
        return True

    def _can_begin(self) -> bool:
        return bool(self._steps) and (not self._steps[0].is_background or self._budget.allows())
