"""Threads that take the most urgent step first."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Workers:
    """Each caller awaits one step at a time, so admission bounds the queue."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "piper")
        self._steps: PriorityQueue[tuple[float, int, Callable[[], Any], Future[Any]]]
        self._steps = PriorityQueue()
        self._arrivals = itertools.count()

    async def run(self, step: Callable[[], _Result], rank: float) -> _Result:
        """Lower ranks go first, equal ones in turn. One cancelled in the queue never runs."""
        outcome: Future[_Result] = Future()
        self._steps.put((rank, next(self._arrivals), step, outcome))
        self._pool.submit(self._run_most_urgent)
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        self._pool.shutdown()

    def _run_most_urgent(self) -> None:
        _, _, step, outcome = self._steps.get()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(error)
