"""Batches work across sessions, earliest deadline first, on the one thread that owns the device.

Model code is straight-line logic for one session that awaits `submit`. Work goes in rounds. A round
takes all that is due within a second, and moves it through the stages together, upstream first:
a stage costs almost as much for one row as for sixteen, so a cohort must not split when one of its
sessions needs another token. Later arrivals gather into the next round, and ride along meanwhile
in any batch of the stage that they are waiting for.

Spare work has a queue of its own, and runs only between the sessions' rounds.
"""

import asyncio
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from omni_duplex.engine import priority
from omni_duplex.engine.workers import call_for_future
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
    since_s: float = field(default_factory=time.monotonic)


class _Queue:
    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []
        self._round_ends_s = 0.0  # the latest deadline in the current round

    def sort(self) -> None:
        """The rest of this class counts on it."""
        live = (each for each in self.waiting if not each.result.done())
        self.waiting = sorted(live, key=lambda each: each.deadline_s)

    @property
    def is_between_rounds(self) -> bool:
        return not self.waiting or self.waiting[0].deadline_s > self._round_ends_s

    @property
    def waited_s(self) -> float | None:
        now_s = time.monotonic()
        return max((now_s - each.since_s for each in self.waiting), default=None)

    def next_stage_in_round(self) -> Stage[Any, Any]:
        if self.is_between_rounds:
            self._round_ends_s = time.monotonic() + ROUND_REACH_S
        in_round = (each.stage for each in self.waiting if each.deadline_s <= self._round_ends_s)
        return min(in_round, key=lambda each: each.depth, default=self.waiting[0].stage)

    def take_batch(self, stage: Stage[Any, Any], max_rows: int = sys.maxsize) -> list[_Waiting]:
        waiting, self.waiting = self.waiting, []
        batch: list[_Waiting] = []
        items: list[Any] = []
        for each in waiting:
            has_room = each.stage is stage and len(batch) < min(stage.max_rows, max_rows)
            if has_room and (not batch or stage.fits(items, each.item)):
                batch.append(each)
                items.append(each.item)
            else:
                self.waiting.append(each)
        return batch


class Scheduler:
    """Each caller awaits its item, so admission bounds the queue."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        # Each tensor call gives up the GIL, and would wait 5 ms for it behind a busy event loop.
        # Asking for it more often takes a core of its own.
        sys.setswitchinterval(20e-6 if priority.usable_cores() > priority.FEW_CORES else 200e-6)
        self.healthy = True
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)  # by stage, then size
        self._sessions, self._spare = _Queue(), _Queue()
        self._budget = priority.BackgroundBudget()
        self._calls = _Calls()
        self._pump: asyncio.Task[None] | None = None
        self._waking: asyncio.TimerHandle | None = None
        self._device = ThreadPoolExecutor(1, "device", initializer=platform.bind_thread)

    async def submit(self, stage: Stage[Item, Result], item: Item, deadline_s: float) -> Result:
        """Deadlines are on `time.monotonic`. Cancelling drops an item that has not begun."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        queue = self._spare if priority.is_background() else self._sessions
        queue.waiting.append(_Waiting(stage, item, deadline_s, result))
        self._wake()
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

    def _wake(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run_batches())
            self._pump.add_done_callback(self._check_pump)

    def _check_pump(self, pump: asyncio.Task[None]) -> None:
        if not pump.cancelled() and (error := pump.exception()):
            logger.error("The scheduler failed", exc_info=error)
            self.healthy = False

    async def _run_batches(self) -> None:
        sessions, spare, ration = self._sessions, self._spare, self._budget
        while True:
            sessions.sort()
            spare.sort()
            if spare.waiting and sessions.is_between_rounds and ration.allows(sessions.waited_s):
                await self._run_spare_batch()
            elif sessions.waiting:
                await self._run(sessions.take_batch(sessions.next_stage_in_round()))
            else:
                break
            await asyncio.sleep(0)
        if spare.waiting:
            if self._waking:
                self._waking.cancel()
            self._waking = asyncio.get_running_loop().call_later(priority.POLL_S, self._wake)

    async def _run_spare_batch(self) -> None:
        if priority.sessions_were_recently_busy():
            # Short, as nothing can overtake it; and by deadline, as a round would take too long.
            stage = self._spare.waiting[0].stage
            batch = self._spare.take_batch(stage, self.platform.max_spare_rows)
        else:
            batch = self._spare.take_batch(self._spare.next_stage_in_round())
        began_s = self._budget.begin()
        try:
            await self._run(batch)
        finally:
            self._budget.end(began_s)

    async def _run(self, batch: list[_Waiting]) -> None:
        stage, items = batch[0].stage, [each.item for each in batch]
        self.batches[stage.name][len(batch)] += 1
        try:
            results = await asyncio.get_running_loop().run_in_executor(
                self._device, self._execute, lambda: list(zip(batch, stage.run(items), strict=True))
            )
        except Exception as error:
            for each in batch:
                if not each.result.done():
                    each.result.set_exception(error)
            return
        for each, result in results:
            if not each.result.done():
                each.result.set_result(result)

    def _execute(self, function: Callable[[], Result]) -> Result:
        try:
            with torch.inference_mode():
                return call_for_future(function)
        except Exception:
            self._check_device()
            raise

    def _check_device(self) -> None:
        try:
            self.platform.synchronize()
        except Exception:
            logger.exception("The device is lost")
            self.healthy = False
