"""What one session's Thinker remembers, and the window that keeps it within its pages."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from omni_duplex.core.priority import Ticket
from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.engine.decoder_stage import DecoderStage, ExtendRequest, ExtendResult, Token
from omni_duplex.engine.sampling import SamplingStep
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.minicpmo.options import SessionOptions
from omni_duplex.models.minicpmo.session.prompt import Prompt

# Shares of the context. Together they leave room for a unit's audio and words.
PROMPT_SHARE, MEMORY_SHARE, SEGMENT_SHARE = 1 / 2, 1 / 8, 1 / 4
MIN_CONTEXT = 512
_SHARE_AFTER_SLIDING = 3 / 4


class _Segment(NamedTuple):
    """A unit or a typed message: what the window evicts whole."""

    length: int
    spoken: Sequence[int]


class Context:
    """`tokens` is the truth: the prompt with its memory, whole segments, then an open one.

    The cache holds the first `_cached_len` of them, and catches up before each proposal.
    So a unit's closing tokens ride in the next unit's prefill, and a cache that was lost or
    outdated is rebuilt by feeding again, with no decision repeated.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        stage: DecoderStage,
        pages: Ints,
        limit: int,
        marker: Sequence[int],
    ) -> None:
        self.tokens: list[Token] = []
        self._scheduler = scheduler
        self._stage = stage
        self._pages = pages
        self._limit = limit
        self._marker = marker
        self._prompt = Prompt((), ())
        self._memory: list[int] = []
        self._segments: deque[_Segment] = deque()
        self._head = 0  # where the segments begin
        self._closed = 0  # where the open one begins
        self._cached_len = 0
        self._ahead: ExtendRequest | None = None  # what the last feed foresaw, and has fed too

    def set_prompt(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._replace_head(0)
        self.forget_cache()

    def forget_cache(self) -> None:
        self._cached_len = 0

    def close_segment(self, spoken: Sequence[int] = ()) -> None:
        self._segments.append(_Segment(len(self.tokens) - self._closed, spoken))
        self._closed = len(self.tokens)

    def drop_open_segment(self) -> None:
        del self.tokens[self._closed :]
        self._cached_len = min(self._cached_len, self._closed)

    async def feed(
        self,
        ticket: Ticket,
        *steps: SamplingStep,
        guess: int | None = None,
        foresee: Callable[[Sequence[int]], Sequence[int]] | None = None,
    ) -> ExtendResult | None:
        """Catch up. Returns the last chunk's result, or None if there was nothing to feed.

        A `guess` at the next token is fed too, but counts only after `confirm_guess`.
        """
        behind, guessed = self.tokens[self._cached_len :], [] if guess is None else [guess]
        tokens, ahead, self._ahead = behind + guessed, self._ahead, None
        is_foreseen = ahead and (ahead.cached_len, ahead.tokens) == (self._cached_len, tokens)
        hidden = ahead.hidden if ahead and is_foreseen else None
        request = ExtendRequest(self._pages, self._cached_len, tokens, steps, foresee, hidden)
        if not (results := await self._stage.extend(self._scheduler, request, ticket)):
            return None
        self._cached_len += len(behind)
        self._ahead = results[-1].ahead
        return results[-1]

    def confirm_guess(self) -> None:
        self._cached_len += 1

    async def make_room(self, needed: int, ticket: Ticket) -> None:
        """Whatever window was chosen, a full context slides."""
        if len(self.tokens) + needed > self._limit:
            target = int(self._limit * _SHARE_AFTER_SLIDING) - needed
            await self._evict(self._count_to_reach(target), self._memory, ticket)

    async def apply(self, window: SessionOptions, ticket: Ticket) -> None:
        mode = window.sliding_window_mode
        if mode == "basic" and len(self.tokens) > window.basic_window_high_tokens:
            count = self._count_to_reach(window.basic_window_low_tokens)
            await self._evict(count, self._memory, ticket)
        elif mode == "context":
            kept = min(window.context_previous_max_tokens, int(self._limit * MEMORY_SHARE))
            while len(self._segments) > window.context_max_units:
                memory = [*self._memory, *self._segments[0].spoken][-kept:] if kept else []
                await self._evict(1, memory, ticket)

    def _count_to_reach(self, target: int) -> int:
        count, length = 0, len(self.tokens)
        while length > target and count < len(self._segments):
            length -= self._segments[count].length
            count += 1
        return count

    def _replace_head(self, dropped: int) -> None:
        """Write the prompt and memory anew, over the old ones and `dropped` tokens after them."""
        memory = [*self._marker, *self._memory] if self._memory else []
        head = [*self._prompt.prefix, *memory, *self._prompt.suffix]
        self.tokens[: self._head + dropped] = head
        self._head, self._closed = len(head), len(self.tokens)

    async def _evict(self, count: int, memory: list[int], ticket: Ticket) -> None:
        """Drop the oldest segments and re-rotate the others' keys, recomputing nothing in them."""
        is_cached = self._cached_len > 0 and len(self.tokens) <= self._limit
        if is_cached:
            await self.feed(ticket)  # the closing tokens still see what is to go
        dropped = sum(self._segments.popleft().length for _ in range(count))
        old_start, memory_changed = self._head + dropped, memory != self._memory
        self._memory = memory
        self._replace_head(dropped)
        self.forget_cache()  # until the move has succeeded
        if not is_cached or len(self.tokens) > self._limit:
            return

        stage, pages, start = self._stage, self._pages, self._head
        kept = len(self.tokens) - start
        if kept and old_start != start:
            await stage.shift(self._scheduler, pages, old_start, start, kept, ticket)
        if memory_changed:
            prefix = len(self._prompt.prefix)
            request = ExtendRequest(pages, prefix, self.tokens[prefix:start])
            await stage.extend(self._scheduler, request, ticket)
        self._cached_len = len(self.tokens)
