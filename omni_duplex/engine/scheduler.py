"""Batches work across sessions, earliest deadline first, on the one thread that owns the device.

Model code is straight-line logic for one session that awaits `submit`. Work goes in rounds. A round
takes all that is due within a second, and moves it through the stages together, upstream first:
a stage costs almost as much for one row as for sixteen, so a cohort must not split when one of its
sessions needs another token. Later arrivals gather into the next round, and ride along meanwhile
in any batch of the stage that they are waiting for.
"""

import asyncio
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from omni_duplex.platforms.base import Platform

logger = logging.getLogger(__name__)

ROUND_REACH_S = 1.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stage(ABC, Generic[Item, Result]):
    """A batched step. Items are plain data, and a stage keeps no session's state."""

    name: str
    max_rows: int
    depth = 0  # its place in a pipeline; among equals, the deadline decides

    def fits(self, batch: Sequence[Item], item: Item) -> bool:
        """Whether `item` can join a batch that has room for another row."""
        return True

    @abstractmethod
    def run(self, items: Sequence[Item]) -> Sequence[Result]: ...


class _Calls(Stage[Callable[[], Any], Any]):
    name = "call"
    max_rows = 1

    def run(self, items: Sequence[Callable[[], Any]]) -> Sequence[Any]:
        return [call() for call in items]


@dataclass
class _Waiting:
    stage: Stage[Any, Any]
    item: Any
    deadline_s: float
    result: asyncio.Future[Any]


class Scheduler:
    """Each caller awaits its item, so admission bounds the queue."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        # Each tensor call gives up the GIL, and would wait 5 ms for it behind a busy event loop.
        sys.setswitchinterval(0.0002)
        self.healthy = True
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)  # by stage, then size
        self._waiting: list[_Waiting] = []
        self._round_ends_s = 0.0  # the latest deadline in the current round
        self._calls = _Calls()
        self._pump: asyncio.Task[None] | None = None
        self._device = ThreadPoolExecutor(1, "device", initializer=platform.bind_thread)

    async def submit(self, stage: Stage[Item, Result], item: Item, deadline_s: float) -> Result:
        """Deadlines are on `time.monotonic`. Cancelling drops an item that has not begun."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Result] = loop.create_future()
        self._waiting.append(_Waiting(stage, item, deadline_s, result))
        if self._pump is None or self._pump.done():
            self._pump = loop.create_task(self._run_batches())
        return await result

    async def call(self, function: Callable[[], Result], deadline_s: float) -> Result:
        """Run unbatched work on the device's thread."""
        result: Result = await self.submit(self._calls, function, deadline_s)
        return result

    def call_now(self, function: Callable[[], Result]) -> Result:
        """As `call`, blocking: for loading and warming up."""
        return self._device.submit(self._execute, function).result()

    def close(self) -> None:
        self._device.shutdown(cancel_futures=True)

    async def _run_batches(self) -> None:
        while batch := self._take_batch():
            await self._run(batch)
            await asyncio.sleep(0)

    def _take_batch(self) -> list[_Waiting]:
        live = (each for each in self._waiting if not each.result.done())
        waiting = sorted(live, key=lambda each: each.deadline_s)
        batch: list[_Waiting] = []
        items: list[Any] = []
        self._waiting = []
        if not waiting:
            return batch
        if waiting[0].deadline_s > self._round_ends_s:
            self._round_ends_s = time.monotonic() + ROUND_REACH_S
        in_round = (each.stage for each in waiting if each.deadline_s <= self._round_ends_s)
        stage = min(in_round, key=lambda each: each.depth, default=waiting[0].stage)
        for each in waiting:
            has_room = each.stage is stage and len(batch) < stage.max_rows
            if has_room and (not batch or stage.fits(items, each.item)):
                batch.append(each)
                items.append(each.item)
            else:
                self._waiting.append(each)
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        stage, items = batch[0].stage, [each.item for each in batch]
        self.batches[stage.name][len(batch)] += 1
        try:
            results = await asyncio.get_running_loop().run_in_executor(
                self._device, self._execute, lambda: stage.run(items)
            )
        except Exception as error:
            for each in batch:
                if not each.result.done():
                    each.result.set_exception(error)
            return
        for each, result in zip(batch, results, strict=True):
            if not each.result.done():
                each.result.set_result(result)

    def _execute(self, function: Callable[[], Result]) -> Result:
        try:
            with torch.inference_mode():
                return function()
        except Exception:
            self._check_device()
            raise

    def _check_device(self) -> None:
        try:
            self.platform.synchronize()
        except Exception:
            logger.exception("The device is lost")
            self.healthy = False
