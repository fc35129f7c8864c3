"""Work that ends as soon as something else does."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive

_Result = TypeVar("_Result")


async def first_of(*work: Coroutine[Any, Any, _Result]) -> _Result:
    """The outcome of whichever ends first. The others have stopped by the time this returns."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def client_left(receive: Receive) -> None:
    """For a request whose body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
