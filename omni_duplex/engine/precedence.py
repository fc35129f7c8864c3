"""Sessions go first. Other work is spare: it gets the time that they leave, and a small ration.

The scheduler and the worker threads read here which kind the calling task is doing. Whether any
session is busy is one fact for the process, since all its threads share the same cores.
"""

import math
import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from omni_duplex.core.allowance import Allowance

# Of the time, while sessions are busy. The lesser one only sees that nothing waits for ever.
SPARE_SHARE, STRAINED_SPARE_SHARE = 0.2, 0.04
_STRAINED_WAIT_S = 0.06  # sessions that wait this long for the device have little time to give
FEW_CORES = 2  # and so have those that share this few cores
POLL_S = 0.005  # how often spare work that is held back asks again
_RECENTLY_S = 2.0
# Several times what a conversation in real time needs. A session's jobs beyond this are spare.
_JOBS_PER_S, _JOBS_AT_ONCE = 2, 30

_is_spare = ContextVar("is_spare", default=False)
_Item = TypeVar("_Item")


class _Sessions:
    busy = 0
    last_busy_s = -math.inf


@cache
def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_spare() -> bool:
    return _is_spare.get()


def sessions_are_busy() -> bool:
    return _Sessions.busy > 0


def sessions_were_recently_busy() -> bool:
    return sessions_are_busy() or time.monotonic() - _Sessions.last_busy_s < _RECENTLY_S


@contextmanager
def _marked(spare: bool) -> Iterator[None]:
    token = _is_spare.set(spare)
    try:
        yield
    finally:
        _is_spare.reset(token)


def spare_work() -> AbstractContextManager[None]:
    """Tasks that are created in the block inherit it. A generator must not yield inside."""
    return _marked(spare=True)


async def in_spare_time(items: AsyncGenerator[_Item, None]) -> AsyncGenerator[_Item, None]:
    async with aclosing(items):
        while True:
            with spare_work():
                item = await anext(items, None)
            if item is None:
                return
            yield item


class Precedence:
    """One session's claim to go first. It does not stretch to input sent ahead of the clock."""

    def __init__(self) -> None:
        self._jobs = Allowance(_JOBS_PER_S, _JOBS_AT_ONCE)

    @contextmanager
    def job(self) -> Iterator[None]:
        """Around a unit, a response, or anything else that the session's user is waiting for."""
        is_first = not self._jobs.wait_s(time.monotonic())
        if is_first:
            self._jobs.spend(1, time.monotonic())
            _Sessions.busy += 1
        try:
            with _marked(spare=not is_first):
                yield
        finally:
            if is_first:
                _Sessions.busy -= 1
                _Sessions.last_busy_s = time.monotonic()


class Ration:
    """When spare work may take a step on `threads` threads, none of which can be interrupted."""

    def __init__(self, threads: float = 1) -> None:
        self._threads = threads
        self._running = 0
        self._last_began_s = self._last_took_s = 0.0

    def allows(self, session_waited_s: float | None = None) -> bool:
        """`session_waited_s` is the longest wait of a session's step for these threads, if any."""
        if session_waited_s is None and not sessions_are_busy():
            return True
        is_strained = (session_waited_s or 0) > _STRAINED_WAIT_S or usable_cores() <= FEW_CORES
        threads = self._threads * (STRAINED_SPARE_SHARE if is_strained else SPARE_SHARE)
        has_rested = time.monotonic() >= self._last_began_s + self._last_took_s / threads
        return has_rested and self._running < threads

    def begin(self) -> float:
        self._running += 1
        return time.monotonic()

    def end(self, began_s: float) -> None:
        self._running -= 1
        self._last_began_s, self._last_took_s = began_s, time.monotonic() - began_s
