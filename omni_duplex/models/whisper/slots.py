"""Memory for the windows that are being decoded, in shares that never wait for each other."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import Ints, PagePool, round_to_pages
from omni_duplex.models.whisper.config import AUDIO_POSITIONS
from omni_duplex.models.whisper.network import Network

_MOST_SESSION_SLOTS = 16
# The platform's batch of tokens, over this, is how many windows of recordings it decodes at once.
_TOKENS_PER_ROW = 32


class Slot(NamedTuple):
    """The pages of one window."""

    audio: Ints
    text: Ints


class Share:
    """Slots for one kind of work. Admission bounds the windows that wait for them."""

    def __init__(self, slots: list[Slot]) -> None:
        self.size = len(slots)
        self._free = slots
        self._loop: asyncio.AbstractEventLoop | None = None
        self._turns = asyncio.Semaphore()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Slot]:
        """A cancelled step may still write to its slot, but before any step of the next holder."""
        if self._loop is not (loop := asyncio.get_running_loop()):  # a semaphore serves one loop
            self._loop, self._turns = loop, asyncio.Semaphore(len(self._free))
        async with self._turns:
            slot = self._free.pop()
            try:
                yield slot
            finally:
                self._free.append(slot)


class Slots:
    """Background work is throttled and holds a slot for long, as does a recording."""

    def __init__(
        self,
        network: Network,
        memory_fraction: float,
        max_sessions: int | None,
        is_alone: bool = False,
    ) -> None:
        platform, lengths = network.platform, (AUDIO_POSITIONS, network.config.text_positions)
        slot_tokens = sum(round_to_pages(each, platform.page_size) for each in lengths)
        slot_bytes = slot_tokens * network.cache_shape.token_bytes
        rows = max(platform.max_batch_tokens // _TOKENS_PER_ROW, 2)
        sessions = min(max_sessions or _MOST_SESSION_SLOTS, _MOST_SESSION_SLOTS)
        wished = sessions, rows // 2, 2 * rows if is_alone else rows
        free_bytes = platform.free_memory_bytes()
        scale = min(free_bytes * memory_fraction / (sum(wished) * slot_bytes), 1)
        counts = [max(int(each * scale), 1) for each in wished]
        if sum(counts) * slot_bytes > free_bytes:
            raise SetupError(
                f"Whisper's caches need {sum(counts) * slot_bytes / 1e9:.2f} GB, but "
                f"{free_bytes / 1e9:.2f} GB are free. Choose a smaller Whisper."
            )
        self.count = sum(counts)
        self.pool = pool = PagePool(network.cache_shape, self.count * slot_tokens, platform)
        self.sessions, self.clips, self.recordings = (
            Share([Slot(*map(pool.take, lengths)) for _ in range(count)]) for count in counts
        )
