"""The bounded queue between a Conversation and its session."""

import asyncio
from collections import deque

from omni_duplex.core.outputs import Output


class OutputQueue:
    """Producers that `put` pause while the session is not reading."""

    def __init__(self, capacity: int = 64) -> None:
        self._capacity = capacity
        self._outputs: deque[Output] = deque()
        self._failure: BaseException | None = None
        self._has_output = asyncio.Event()
        self._has_room = asyncio.Event()

    async def put(self, output: Output) -> None:
        await self.wait_for_room()
        self.put_nowait(output)

    async def wait_for_room(self) -> None:
        while len(self._outputs) >= self._capacity:
            self._has_room.clear()
            await self._has_room.wait()

    def put_nowait(self, output: Output) -> None:
        """Add even when full: for outputs whose number is bounded otherwise, like an `Ended`."""
        self._outputs.append(output)
        self._has_output.set()

    def fail(self, error: BaseException) -> None:
        """A producer died. The session learns of it once it has read what came before."""
        self._failure = error
        self._has_output.set()

    async def get(self) -> Output:
        while not self._outputs:
            if self._failure:
                raise self._failure
            self._has_output.clear()
            await self._has_output.wait()
        self._has_room.set()
        return self._outputs.popleft()
