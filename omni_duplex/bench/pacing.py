"""Keeps a client on its schedule, and tells when it was not."""

import asyncio
import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omni_duplex.bench.results import MS, Result, distribution

_MAX_SEND_LAG_P99_MS = 20


async def wait_until(due_at: float) -> float:
    """Returns how many seconds late it woke."""
    await asyncio.sleep(due_at - time.monotonic())
    return max(time.monotonic() - due_at, 0)


def lag_figures(lags_s: Sequence[float]) -> Result:
    lag_ms = distribution(lags_s, MS)
    kept_up = not lag_ms or lag_ms["p99"] <= _MAX_SEND_LAG_P99_MS
    return {"send_lag_ms": lag_ms, "client_kept_up": kept_up}


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A full collection would pause every connection at once."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
