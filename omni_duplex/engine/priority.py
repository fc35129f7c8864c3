"""Sessions go first. Other work is spare: it gets the time that they leave, and a small ration.

The scheduler and the worker threads read here which kind the calling task is doing. Whether any
session is busy is one fact for the process, since all its threads share the same cores.
"""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    contextmanager,
    nullcontext,
)
from contextvars import ContextVar
from functools import cache
from typing import ClassVar, NamedTuple, TypeVar

from omni_duplex.core.token_bucket import TokenBucket

# Of the time, while sessions are busy. The lesser one only sees that nothing waits for ever.
SPARE_SHARE, STRAINED_SPARE_SHARE = 0.2, 0.04
_STRAINED_WAIT_S = 0.06  # sessions that wait this long for the device have little time to give
FEW_CORES = 2  # and so have those that share this few cores
POLL_S = 0.005  # how often spare work that is held back asks again
_RECENTLY_S = 2.0
_JITTER_S = 0.1  # how long after its time a unit is still expected
_REMEMBERED_STEPS = 16  # of spare work: enough to hold one of each kind
# Several times what a conversation in real time needs. A session's jobs beyond this are spare.
_JOBS_PER_S, _JOBS_AT_ONCE = 2, 30

_is_background = ContextVar("is_spare", default=False)
_Item = TypeVar("_Item")


class _Sessions:
    busy: ClassVar[set["SessionPriority"]] = set()
    last_busy_s = -math.inf
    due_s: tuple[float, ...] = ()  # replaced whole, since worker threads read it


@cache
def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_background() -> bool:
    return _is_background.get()


def sessions_are_busy() -> bool:
    return bool(_Sessions.busy)


def sessions_were_recently_busy() -> bool:
    return sessions_are_busy() or time.monotonic() - _Sessions.last_busy_s < _RECENTLY_S


def expect_session(due_s: float) -> None:
    """A session's next unit is due then, so a long spare step should not begin just before."""
    if not is_background():
        since_s = time.monotonic() - _JITTER_S
        _Sessions.due_s = (*(each for each in _Sessions.due_s if each > since_s), due_s)


@contextmanager
def _marked(spare: bool) -> Iterator[None]:
    token = _is_background.set(spare)
    try:
        yield
    finally:
        _is_background.reset(token)


def background_work() -> AbstractContextManager[None]:
    """Tasks that are created in the block inherit it. A generator must not yield inside."""
    return _marked(spare=True)


async def in_background(items: AsyncGenerator[_Item, None]) -> AsyncGenerator[_Item, None]:
    async with aclosing(items):
        while True:
            with background_work():
                item = await anext(items, None)
            if item is None:
                return
            yield item


class BackgroundLimit:
    """Lets only so many spare jobs in at once. A session's job never waits for it."""

    def __init__(self, jobs: int) -> None:
        self._places = asyncio.Semaphore(jobs)

    def place(self) -> AbstractAsyncContextManager[None]:
        return self._places if is_background() else nullcontext()


class SessionPriority:
    """One session's claim to go first. It does not stretch to input sent ahead of the clock."""

    def __init__(self) -> None:
        self._bucket = TokenBucket(_JOBS_PER_S, _JOBS_AT_ONCE)
        self._first_jobs = self._waits = 0

    @contextmanager
    def job(self) -> Iterator[None]:
        """Around a unit, a response, or anything else that the session's user is waiting for."""
        is_first = self._bucket.take(1, time.monotonic())
        self._count(first_jobs=is_first)
        try:
            with _marked(spare=not is_first):
                yield
        finally:
            self._count(first_jobs=-is_first)

    @contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        """A session whose output is not being read keeps no time from spare work."""
        self._count(waits=1)
        try:
            yield
        finally:
            self._count(waits=-1)

    def _count(self, first_jobs: int = 0, waits: int = 0) -> None:
        self._first_jobs += first_jobs
        self._waits += waits
        if self._first_jobs and not self._waits:
            _Sessions.busy.add(self)
        elif self in _Sessions.busy:
            _Sessions.busy.remove(self)
            _Sessions.last_busy_s = time.monotonic()


class _Run(NamedTuple):
    began_s: float
    took_s: float


class BackgroundBudget:
    """When spare work may take a step on `threads` threads, none of which can be interrupted."""

    def __init__(self, threads: float = 1) -> None:
        self._threads = threads
        self._running = 0
        self._steps: deque[_Run] = deque(maxlen=_REMEMBERED_STEPS)

    def allows(self, session_waited_s: float | None = None) -> bool:
        """`session_waited_s` is the longest wait of a session's step for these threads, if any."""
        now_s = time.monotonic()
        if session_waited_s is None and not (sessions_are_busy() or self._would_delay_one(now_s)):
            return True
        is_strained = (session_waited_s or 0) > _STRAINED_WAIT_S or usable_cores() <= FEW_CORES
        threads = self._threads * (STRAINED_SPARE_SHARE if is_strained else SPARE_SHARE)
        has_rested = all(now_s >= step.began_s + step.took_s / threads for step in self._steps)
        return has_rested and self._running < threads

    def begin(self) -> float:
        self._running += 1
        return time.monotonic()

    def end(self, began_s: float) -> None:
        self._running -= 1
        self._steps.append(_Run(began_s, time.monotonic() - began_s))

    def _would_delay_one(self, now_s: float) -> bool:
        """Whether a step like the longest recent one would keep an expected unit waiting long."""
        reach_s = max((step.took_s for step in self._steps), default=0) - _STRAINED_WAIT_S
        return reach_s > 0 and any(-_JITTER_S < due - now_s < reach_s for due in _Sessions.due_s)
