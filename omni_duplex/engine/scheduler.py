"""Batches work across sessions, earliest deadline first, on the one thread that owns the device.

Model code is straight-line logic for one session that awaits `submit`. Work goes in rounds. A round
takes the tickets that are due when it begins, and moves their work through the stages together,
upstream first: a stage costs almost as much for one row as for sixteen, so a cohort must not split
when one of its sessions needs another token. Later arrivals gather into the next round, and ride
along meanwhile in any batch of the stage that they are waiting for.

Between two batches, the sessions that got results submit their next items. When that takes long
and the next batch is large without them, it starts first, and they do so while it runs. Otherwise
a card would idle meanwhile, so a batch with `Deferred` results has later work queued behind it.

Background work has a queue of its own, and runs only between the sessions' rounds.
"""

import asyncio
import logging
import math
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine.priority import POLL_S, BackgroundBudget, PriorityPolicy
from omni_duplex.engine.workers import call_for_future, usable_cores
from omni_duplex.platforms.base import Platform

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_MANY_RESULTS = 8  # taking up so many costs the event loop about a millisecond


class Stage(ABC, Generic[Item, Result]):
    """A batched step. Its items name the memory that they use, and it keeps no session's state."""

    name: str
    max_rows: int
    depth = 0  # its place in a pipeline; among equals, the deadline decides
    fills_gaps = False  # its batches are short, and `run` does not wait for them

    def fits(self, batch: Sequence[Item], item: Item) -> bool:
        """Whether `item` can join a batch that has room for another row."""
        return True

    @abstractmethod
    def run(self, items: Sequence[Item]) -> Sequence[Result]: ...


class Deferred(Sequence[Result]):
    """Results that the device is still working on. Their first use waits, on its thread."""

    def __init__(self, read: Callable[[], Sequence[Result]]) -> None:
        self._results: Callable[[], Sequence[Result]] | Sequence[Result] = read

    def __len__(self) -> int:
        return len(self._wait())

    def __getitem__(self, index: Any) -> Any:
        return self._wait()[index]

    def _wait(self) -> Sequence[Result]:
        if callable(self._results):
            self._results = self._results()
        return self._results


class Calls(Stage[Callable[[], Any], Any]):
    name = "call"
    max_rows = 1

    def run(self, items: Sequence[Callable[[], Any]]) -> Sequence[Any]:
        return [call() for call in items]


@dataclass
class _Waiting:
    stage: Stage[Any, Any]
    item: Any
    ticket: Ticket
    result: asyncio.Future[Any]


class _Queue:
    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []
        self._round_began_s = self._filled_s = -math.inf

    def sort(self) -> None:
        """By deadline, and without cancelled items. The other methods count on it."""
        live = (each for each in self.waiting if not each.result.done())
        self.waiting = sorted(live, key=lambda each: each.ticket.deadline_s)

    @property
    def is_between_rounds(self) -> bool:
        return next(self._stages_in_round(), None) is None

    @property
    def gap_fillers(self) -> list[Stage[Any, Any]]:
        return list(dict.fromkeys(each.stage for each in self.waiting if each.stage.fills_gaps))

    def take_fillers(self, stage: Stage[Any, Any]) -> list[_Waiting]:
        self._filled_s = time.monotonic()
        self.sort()
        return self.take_batch(stage)

    def can_go_on_without(self, done: Sequence[_Waiting]) -> bool:
        """Whether the next batch is worth running without the items that follow those `done`.

        A deeper stage never is, or a cohort would split.
        """
        if len(done) < _MANY_RESULTS:
            return False
        self.sort()
        if self.is_between_rounds:
            return False
        stage = self._next_stage()
        rows = sum(each.stage is stage for each in self.waiting)
        return stage.depth <= done[0].stage.depth and rows >= max(_MANY_RESULTS, len(done) / 3)

    def _next_stage(self) -> Stage[Any, Any]:
        if self.is_between_rounds:  # what has filled the last gap has begun the next round
            self._round_began_s = max(self._round_began_s, self._filled_s)
        if self.is_between_rounds:
            self._round_began_s = time.monotonic()
        stages = self._stages_in_round()
        return min(stages, key=lambda each: each.depth, default=self.waiting[0].stage)

    def _stages_in_round(self) -> Iterator[Stage[Any, Any]]:
        for each in self.waiting:
            if each.ticket.deadline_s <= self._round_began_s + each.ticket.lead_s:
                yield each.stage

    def take_batch(self, stage: Stage[Any, Any] | None = None) -> list[_Waiting]:
        stage = stage or self._next_stage()
        waiting, self.waiting = self.waiting, []
        batch: list[_Waiting] = []
        items: list[Any] = []
        for each in waiting:
            has_room = each.stage is stage and len(batch) < stage.max_rows
            if has_room and (not batch or stage.fits(items, each.item)):
                batch.append(each)
                items.append(each.item)
            else:
                self.waiting.append(each)
        return batch


class Scheduler:
    """Each caller awaits its item, so admission bounds the queue."""

    def __init__(self, platform: Platform, policy: PriorityPolicy | None = None) -> None:
        self.platform = platform
        self.policy = policy or PriorityPolicy()
        # Each tensor call gives up the GIL, and would wait 5 ms for it behind a busy event loop.
        # Asking for it more often takes a core of its own.
        sys.setswitchinterval(20e-6 if usable_cores() > 2 else 200e-6)
        self.healthy = True
        self.batches: dict[str, Counter[int]] = defaultdict(Counter)  # by stage, then size
        self._queues = {priority: _Queue() for priority in Priority}
        self._budget = BackgroundBudget(self.policy)
        self._calls = Calls()
        self._pump: asyncio.Task[None] | None = None
        self._waking: asyncio.TimerHandle | None = None
        self._device = ThreadPoolExecutor(1, "device", initializer=platform.bind_thread)

    async def submit(self, stage: Stage[Item, Result], item: Item, ticket: Ticket) -> Result:
        """Cancelling drops an item that has not begun."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queues[ticket.priority].waiting.append(_Waiting(stage, item, ticket, result))
        self._wake()
        with self.policy.tracking(ticket):
            return await result

    async def call(self, function: Callable[[], Result], ticket: Ticket) -> Result:
        """Run unbatched work on the device's thread."""
        result: Result = await self.submit(self._calls, function, ticket)
        return result

    def call_now(self, function: Callable[[], Result]) -> Result:
        """As `call`, blocking: for loading and warming up."""
        return self._device.submit(self._execute, function).result()

    def close(self) -> None:
        self._device.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        if self._pump is None or self._pump.done():
            # It serves everyone, so it must not log under the request id of whoever woke it.
            self._pump = asyncio.create_task(self._run_batches(), context=Context())
            self._pump.add_done_callback(self._check_pump)

    def _check_pump(self, pump: asyncio.Task[None]) -> None:
        if not pump.cancelled() and (error := pump.exception()):
            logger.error("The scheduler failed", exc_info=error)
            self.healthy = False

    async def _run_batches(self) -> None:
        sessions, background = self._queues.values()
        while True:
            sessions.sort()
            background.sort()
            if background.waiting and sessions.is_between_rounds and self._budget.allows():
                queue, began_s = background, self._budget.begin()
                try:
                    await self._run(batch := queue.take_batch(), queue)
                    if self.platform.queues_work and self.policy.sessions_are_busy:
                        await self._on_device(self._check_device)  # so all its time is charged
                finally:
                    self._budget.end(began_s)
            elif sessions.waiting:
                queue = sessions
                await self._run(batch := queue.take_batch(), queue)
            else:
                break
            if not queue.can_go_on_without(batch):
                await asyncio.sleep(0)  # the sessions that got results submit their next items
        if background.waiting:
            if self._waking:
                self._waking.cancel()
            self._waking = asyncio.get_running_loop().call_later(POLL_S, self._wake)

    async def _run(self, batch: list[_Waiting], fillers: _Queue | None = None) -> None:
        stage, items = batch[0].stage, [each.item for each in batch]
        self.batches[stage.name][len(batch)] += 1

        def start() -> Sequence[Any]:
            results = stage.run(items)
            can_fill = fillers and self.platform.queues_work and fillers.gap_fillers
            return results if can_fill and isinstance(results, Deferred) else list(results)

        try:
            outputs = await self._on_device(start)
            if fillers and isinstance(outputs, Deferred):
                for filler in fillers.gap_fillers:
                    if filling := fillers.take_fillers(filler):
                        await self._run(filling)
                outputs = await self._on_device(partial(list, outputs))
            results = list(zip(batch, outputs, strict=True))
        except Exception as error:
            for each in batch:
                if not each.result.done():
                    each.result.set_exception(error)
            return
        for each, result in results:
            if not each.result.done():
                each.result.set_result(result)

    def _on_device(self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._device, self._execute, function)

    def _execute(self, function: Callable[[], Result]) -> Result:
        try:
            with torch.inference_mode():
                return call_for_future(function)
        except Exception:
            self._check_device()
            raise

    def _check_device(self) -> None:
        """Wait for its queue."""
        try:
            self.platform.synchronize()
        except Exception:
            logger.exception("The device is lost")
            self.healthy = False
