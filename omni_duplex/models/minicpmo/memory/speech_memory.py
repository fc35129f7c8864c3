"""The memory that a turn holds while it speaks. When more turns want it than fit, the latest wait.

A turn takes at its start all that it needs to reach its end. It never waits for a less urgent
turn, which may be throttled or have a client that does not read: it preempts that one. To make
that rare, background work gets only what the sessions are not expected to need, or one turn.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from omni_duplex.engine.cache.kv_cache import Ints, PageAllocator
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.memory.flow_cache import FlowCache, turn_slots
from omni_duplex.models.minicpmo.stages.code2wav import StreamState
from omni_duplex.models.minicpmo.stages.voices import VoicePrompt

TALKER_STARTING_TOKENS = 128
# A turn grows its Talker context only while this much stays free for others to start with.
_TALKER_HEADROOM_TOKENS = 4 * TALKER_STARTING_TOKENS


class Rank(IntEnum):
    """The most urgent first."""

    DUPLEX = 0
    SESSION_TTS = 1
    BACKGROUND_TTS = 2


@dataclass(eq=False)
class SessionVoice:
    """An admitted session."""

    voice_digest: str | None = None


@dataclass
class ResidentVoice:
    """A voice's flow caches, shared by all turns in that voice."""

    cache: FlowCache
    state: StreamState | None = None  # None until the first of those turns has filled the caches
    users: int = 0


@dataclass(eq=False)
class Lease:
    voice: ResidentVoice
    slots: Ints
    talker_pages: Ints
    rank: Rank
    preempted: bool = False  # by a more urgent turn
    user: asyncio.Task[Any] | None = None

    @contextmanager
    def until_preempted(self) -> Iterator[None]:
        """If the memory is taken, the block stops early and its waiting step is dropped."""
        task = self.user = asyncio.current_task()
        assert task is not None
        try:
            yield
        except asyncio.CancelledError:
            if not self.preempted or task.uncancel():  # someone else has cancelled it
                raise
        finally:
            self.user = None


@dataclass
class _Claim:
    voice: VoicePrompt
    talker_tokens: int
    rank: Rank
    is_new: bool
    granted: asyncio.Future[Lease | None]


class SpeechMemory:
    def __init__(self, slots: PageAllocator, talker: PageAllocator) -> None:
        self.sessions: set[SessionVoice] = set()
        self._slots = slots
        self._talker = talker
        self._voices: OrderedDict[str, ResidentVoice] = OrderedDict()  # least recently used first
        self._claims: list[_Claim] = []  # at most one per admitted session or request
        self._leases: list[Lease] = []  # oldest first

    @property
    def used_ratio(self) -> float:
        """Of the flow's slots. Idle voices count as free, as they give way to any turn."""
        return (self._slots.used_count - self._idle_slots(set())) / self._slots.page_count

    def claim(
        self,
        voice: VoicePrompt,
        rank: Rank = Rank.DUPLEX,
        talker_tokens: int = TALKER_STARTING_TOKENS,
        *,
        is_new: bool = True,
    ) -> asyncio.Future[Lease | None]:
        """Done at once if there is room. Hand it to `release` whatever has become of it.

        A turn that has lost its memory is not new, and goes before the new ones of its rank.
        """
        claim = _Claim(voice, talker_tokens, rank, is_new, asyncio.Future())
        self._claims.append(claim)
        self._grant()
        return claim.granted

    def release(self, granted: asyncio.Future[Lease | None]) -> None:
        if not granted.done():
            granted.set_result(None)
        elif not granted.cancelled() and (lease := granted.result()) and not lease.preempted:
            self._end(lease)
        self._grant()

    def grow_talker(self, lease: Lease, tokens: int) -> bool:
        """Try to make the lease's Talker pages hold `tokens`."""
        missing = tokens - len(lease.talker_pages) * self._talker.page_size
        if missing <= 0:
            return True
        while not self._talker.has_room(missing + _TALKER_HEADROOM_TOKENS):
            if not self._preempt_below(lease.rank):
                return False
        lease.talker_pages = np.concatenate([lease.talker_pages, self._talker.take(missing)])
        return True

    def _grant(self) -> None:
        waiting = (claim for claim in self._claims if not claim.granted.done())
        self._claims = sorted(waiting, key=lambda claim: (claim.rank, claim.is_new))
        while self._claims:
            if self._has_room_for(claim := self._claims[0]):
                self._claims.pop(0).granted.set_result(self._lease(claim))
            elif not self._preempt_below(claim.rank):
                break

    def _preempt_below(self, rank: Rank) -> bool:
        """End the newest of the least urgent leases, which has the least to recompute."""
        lease = max(reversed(self._leases), key=lambda each: each.rank, default=None)
        if lease is None or lease.rank <= rank:
            return False
        self._end(lease)
        lease.preempted = True
        # Cancel now, or its queued step could share a batch with that of the pages' next owner.
        # A step that is already running ends before the next one begins.
        if lease.user:
            lease.user.cancel()
        return True

    def _end(self, lease: Lease) -> None:
        lease.voice.users -= 1
        self._leases.remove(lease)
        self._slots.give_back(lease.slots)
        self._talker.give_back(lease.talker_pages)

    def _has_room_for(self, claim: _Claim) -> bool:
        slots, tokens = self._slots_for(claim.voice), claim.talker_tokens
        kept_voices: set[str | None] = {claim.voice.digest}
        if claim.rank is not Rank.DUPLEX:  # else the next turn that grows would preempt it
            tokens += _TALKER_HEADROOM_TOKENS + capacity.TALKER_TOKENS_PER_TURN
        background_turns = sum(lease.rank is Rank.BACKGROUND_TTS for lease in self._leases)
        if claim.rank is Rank.BACKGROUND_TTS and background_turns:
            expected = math.ceil(capacity.SPEAKING_SHARE * len(self.sessions))
            yet_to_begin = max(expected - (len(self._leases) - background_turns), 0)
            slots += yet_to_begin * capacity.TYPICAL_TURN_SLOTS
            tokens += yet_to_begin * capacity.TALKER_TOKENS_PER_TURN
            kept_voices |= self._voices_of_sessions()
        slots -= self._idle_slots(kept_voices)
        return self._slots.has_room(slots) and self._talker.has_room(tokens)

    def _lease(self, claim: _Claim) -> Lease:
        digest, frames = claim.voice.digest, len(claim.voice.mel)
        needed, of_sessions = self._slots_for(claim.voice), self._voices_of_sessions()
        for other in sorted(self._voices, key=lambda each: each in of_sessions):
            if not (self._slots.has_room(needed) or self._voices[other].users or other == digest):
                self._slots.give_back(self._voices.pop(other).cache.mel)
        if digest not in self._voices:
            slots = self._slots.take(frames)
            cache = FlowCache(slots[: frames // FRAMES_PER_CODE], slots, slots)
            self._voices[digest] = ResidentVoice(cache)
        self._voices.move_to_end(digest)
        self._voices[digest].users += 1
        own, pages = self._slots.take(turn_slots(frames)), self._talker.take(claim.talker_tokens)
        self._leases.append(Lease(self._voices[digest], own, pages, claim.rank))
        return self._leases[-1]

    def _slots_for(self, voice: VoicePrompt) -> int:
        frames = len(voice.mel)
        return turn_slots(frames) + (0 if voice.digest in self._voices else frames)

    def _voices_of_sessions(self) -> set[str | None]:
        return {session.voice_digest for session in self.sessions}

    def _idle_slots(self, kept_voices: set[str | None]) -> int:
        others = (each for digest, each in self._voices.items() if digest not in kept_voices)
        return sum(len(voice.cache.mel) for voice in others if not voice.users)
