"""A session's tasks: they end with it, and none of them fails unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Tasks:
    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self._on_failure = on_failure

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self._reap)
        return task

    def cancel(self) -> None:
        for task in self.running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)
