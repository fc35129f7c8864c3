"""The memory that a turn holds while it speaks. When more turns want it than fit, the latest wait.

A dialogue's turn takes the flow's slots a chunk at a time, and only while there is still an order
in which every turn can reach its end (the banker's algorithm). Text to speech takes all at once.

A turn never waits for a less urgent one, which may be throttled or have a client that does not
read: it preempts that one. To make that rare, background work gets only what the sessions are not
expected to need, or one turn.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from omni_duplex.engine.cache.kv_cache import Ints, PageAllocator
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.memory.flow_cache import MAX_CHUNK_FRAMES, FlowCache, turn_slots
from omni_duplex.models.minicpmo.stages.code2wav import StreamState
from omni_duplex.models.minicpmo.stages.voices import MAX_VOICE_FRAMES, VoicePrompt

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

    @property
    def slots_to_come(self) -> int:
        return turn_slots(len(self.voice.cache.mel)) - len(self.slots)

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


class _Growth(NamedTuple):
    slots: int
    granted: asyncio.Future[bool]


class SpeechMemory:
    def __init__(self, slots: PageAllocator, talker: PageAllocator) -> None:
        self.sessions: set[SessionVoice] = set()
        self._slots = slots
        self._talker = talker
        self._voices: OrderedDict[str, ResidentVoice] = OrderedDict()  # least recently used first
        self._claims: list[_Claim] = []  # at most one per admitted session or request
        self._leases: list[Lease] = []  # oldest first
        self._growths: dict[Lease, _Growth] = {}

    @property
    def used_ratio(self) -> float:
        """Of the flow's slots. Idle voices count as free, as they give way to any turn."""
        return (self._slots.used_count - self._idle_slots(set())) / self._slots.page_count

    @property
    def turn_count(self) -> int:
        return len(self._leases)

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

    def grow_flow(self, lease: Lease, slots: int) -> asyncio.Future[bool]:
        """Done once the lease has `slots`, or all that it can need. To give up, set it to False."""
        missing = min(slots - len(lease.slots), lease.slots_to_come)
        granted = asyncio.Future[bool]()
        if missing <= 0:
            granted.set_result(True)
        else:
            self._growths[lease] = _Growth(missing, granted)
            self._grant()
        return granted

    def _grant(self) -> None:
        """Turns that are under way go first."""
        for lease, growth in list(self._growths.items()):
            if growth.granted.done() or self._grow(lease, growth):
                del self._growths[lease]
        if not self._growths:
            self._grant_claims()

    def _grow(self, lease: Lease, growth: _Growth) -> bool:
        held = len(lease.slots) + growth.slots
        others = [each for each in self._leases if each is not lease]
        left = self._available_slots(set()) - growth.slots
        if not _can_all_end(left, (lease.slots_to_come - growth.slots, held), others):
            return False
        while self._available_slots(set()) < growth.slots:
            if not self._preempt_below(lease.rank):
                return False
        lease.slots = np.concatenate([lease.slots, self._take_slots(growth.slots)])
        growth.granted.set_result(True)
        return True

    def _grant_claims(self) -> None:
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
        self._growths.pop(lease, None)
        self._slots.give_back(lease.slots)
        self._talker.give_back(lease.talker_pages)

    def _has_room_for(self, claim: _Claim) -> bool:
        own, frames, tokens = _starting_slots(claim), len(claim.voice.mel), claim.talker_tokens
        kept_voices: set[str | None] = {claim.voice.digest}
        slots = own + (0 if claim.voice.digest in self._voices else frames)
        left = self._available_slots(kept_voices) - slots
        if not _can_all_end(left, (turn_slots(frames) - own, own), self._leases):
            return False
        slots += sum(min(each.slots_to_come, MAX_CHUNK_FRAMES) for each in self._leases)
        if claim.rank is not Rank.DUPLEX:  # else the next turn that grows would preempt it
            tokens += _TALKER_HEADROOM_TOKENS + capacity.TALKER_TOKENS_PER_TURN
        background_turns = sum(lease.rank is Rank.BACKGROUND_TTS for lease in self._leases)
        if claim.rank is Rank.BACKGROUND_TTS and background_turns:
            expected = math.ceil(capacity.SPEAKING_SHARE * len(self.sessions))
            yet_to_begin = max(expected - (len(self._leases) - background_turns), 0)
            slots += yet_to_begin * capacity.TYPICAL_TURN_SLOTS
            tokens += yet_to_begin * capacity.TALKER_TOKENS_PER_TURN
            kept_voices |= self._voices_of_sessions()
        return slots <= self._available_slots(kept_voices) and self._talker.has_room(tokens)

    def _lease(self, claim: _Claim) -> Lease:
        digest, frames = claim.voice.digest, len(claim.voice.mel)
        if digest not in self._voices:
            slots = self._take_slots(frames)
            cache = FlowCache(slots[: frames // FRAMES_PER_CODE], slots, slots)
            self._voices[digest] = ResidentVoice(cache)
        self._voices.move_to_end(digest)
        self._voices[digest].users += 1
        own = self._take_slots(_starting_slots(claim))
        pages = self._talker.take(claim.talker_tokens)
        self._leases.append(Lease(self._voices[digest], own, pages, claim.rank))
        return self._leases[-1]

    def _take_slots(self, count: int) -> Ints:
        """Idle voices give way, those of admitted sessions last."""
        if not self._slots.has_room(count):
            of_sessions = self._voices_of_sessions()
            for digest in sorted(self._voices, key=lambda each: each in of_sessions):
                if not (self._slots.has_room(count) or self._voices[digest].users):
                    self._slots.give_back(self._voices.pop(digest).cache.mel)
        return self._slots.take(count)

    def _available_slots(self, kept_voices: set[str | None]) -> int:
        return self._slots.page_count - self._slots.used_count + self._idle_slots(kept_voices)

    def _voices_of_sessions(self) -> set[str | None]:
        return {session.voice_digest for session in self.sessions}

    def _idle_slots(self, kept_voices: set[str | None]) -> int:
        others = (each for digest, each in self._voices.items() if digest not in kept_voices)
        return sum(len(voice.cache.mel) for voice in others if not voice.users)


def _starting_slots(claim: _Claim) -> int:
    return MAX_CHUNK_FRAMES if claim.rank is Rank.DUPLEX else turn_slots(len(claim.voice.mel))


def _can_all_end(free: int, turn: tuple[int, int], others: Sequence[Lease]) -> bool:
    """`turn` is the slots that one more may yet need, and those that it holds."""
    if free >= turn_slots(MAX_VOICE_FRAMES):  # the usual case, and enough for any turn
        return True
    free += sum(len(each.slots) for each in others if each.rank is not Rank.DUPLEX)
    growing = ((each.slots_to_come, len(each.slots)) for each in others if each.rank is Rank.DUPLEX)
    for to_come, held in sorted([turn, *growing]):
        if to_come > free:
            return False
        free += held
    return True
