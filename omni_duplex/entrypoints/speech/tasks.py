"""Races coroutines: the first to end cancels the others."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive

_Result = TypeVar("_Result")


async def first_of(*work: Coroutine[Any, Any, _Result]) -> _Result:
    """The outcome of whichever ends first. The others have stopped by the time this returns."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _stop(tasks)


async def _stop(tasks: list[asyncio.Task[_Result]]) -> None:
    try:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    finally:
        # An error's traceback holds this list, and its task holds the error: a cycle, with audio.
        tasks.clear()


async def client_left(receive: Receive) -> None:
    """Returns when the client disconnects. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
