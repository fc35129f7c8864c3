"""The memory that a turn holds while it speaks. When more turns want it than fit, the latest wait.

A turn takes at its start all that it needs to reach its end, so one that has begun never stalls.
Text to speech gets only what the admitted sessions are not expected to need, or one turn.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np

from omni_duplex.engine.pages import Ints, PageAllocator
from omni_duplex.models.minicpmo.capacity import (
    SPEAKING_SHARE,
    TALKER_TOKENS_PER_TURN,
    TYPICAL_TURN_SLOTS,
)
from omni_duplex.models.minicpmo.code2wav import Carried
from omni_duplex.models.minicpmo.conformer import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.flow_cache import FlowCache, turn_slots
from omni_duplex.models.minicpmo.voices import VoicePrompt

TALKER_STARTING_TOKENS = 128
# A turn grows its Talker context only while this much stays free for others to start with.
_TALKER_SPARE_TOKENS = 4 * TALKER_STARTING_TOKENS


@dataclass
class ResidentVoice:
    """A voice's flow caches, shared by all turns in that voice."""

    cache: FlowCache
    carried: Carried | None = None  # None until the first of those turns has filled the caches
    users: int = 0
    has_served_a_session: bool = False


@dataclass
class Lease:
    voice: ResidentVoice
    slots: Ints
    talker_pages: Ints
    is_reading: bool


@dataclass
class _Claim:
    voice: VoicePrompt
    talker_tokens: int
    is_reading: bool
    granted: asyncio.Future[Lease | None]


class SpeechMemory:
    def __init__(self, slots: PageAllocator, talker: PageAllocator) -> None:
        self.sessions = 0  # admitted
        self._slots = slots
        self._talker = talker
        self._voices: OrderedDict[str, ResidentVoice] = OrderedDict()  # least recently used first
        self._claims: list[_Claim] = []  # at most one per admitted session or request
        self._leases: Counter[bool] = Counter()  # by `is_reading`

    @property
    def used_ratio(self) -> float:
        """Of the flow's slots. Idle voices count as free, as they give way to any turn."""
        return (self._slots.used_count - self._idle_slots()) / self._slots.page_count

    def claim(
        self, voice: VoicePrompt, reading_tokens: int | None = None
    ) -> asyncio.Future[Lease | None]:
        """For a session's turn, or for text to speech that needs `reading_tokens` of the Talker.

        Done at once if there is room. Hand it to `release` whatever has become of it.
        """
        tokens, granted = reading_tokens or TALKER_STARTING_TOKENS, asyncio.Future[Lease | None]()
        claim = _Claim(voice, tokens, reading_tokens is not None, granted)
        self._claims.append(claim)
        self._grant()
        return claim.granted

    def release(self, granted: asyncio.Future[Lease | None]) -> None:
        if not granted.done():
            granted.set_result(None)
        elif not granted.cancelled() and (lease := granted.result()):
            lease.voice.users -= 1
            self._leases[lease.is_reading] -= 1
            self._slots.give_back(lease.slots)
            self._talker.give_back(lease.talker_pages)
        self._grant()

    def grow_talker(self, lease: Lease, tokens: int) -> bool:
        """Try to make the lease's Talker pages hold `tokens`."""
        missing = tokens - len(lease.talker_pages) * self._talker.page_size
        if missing <= 0:
            return True
        if not self._talker.has_room(missing + _TALKER_SPARE_TOKENS):
            return False
        lease.talker_pages = np.concatenate([lease.talker_pages, self._talker.take(missing)])
        return True

    def _grant(self) -> None:
        waiting = (claim for claim in self._claims if not claim.granted.done())
        self._claims = sorted(waiting, key=lambda claim: claim.is_reading)
        while self._claims and (lease := self._lease(self._claims[0])):
            self._claims.pop(0).granted.set_result(lease)

    def _lease(self, claim: _Claim) -> Lease | None:
        digest, frames = claim.voice.digest, len(claim.voice.mel)
        needed = turn_slots(frames) + (0 if digest in self._voices else frames)
        spared = 0  # turns that the sessions may yet begin
        if claim.is_reading and self._leases[True]:
            spared = max(math.ceil(SPEAKING_SHARE * self.sessions) - self._leases[False], 0)
        slots_wanted = needed + spared * TYPICAL_TURN_SLOTS - self._idle_slots(but=digest)
        tokens_wanted = claim.talker_tokens + spared * TALKER_TOKENS_PER_TURN
        if not (self._slots.has_room(slots_wanted) and self._talker.has_room(tokens_wanted)):
            return None
        by_need = sorted(self._voices.items(), key=lambda each: each[1].has_served_a_session)
        for other, voice in by_need:
            if not self._slots.has_room(needed) and not voice.users and other != digest:
                self._slots.give_back(self._voices.pop(other).cache.mel)
        if digest not in self._voices:
            slots = self._slots.take(frames)
            cache = FlowCache(slots[: frames // FRAMES_PER_CODE], slots, slots)
            self._voices[digest] = ResidentVoice(cache)
        self._voices.move_to_end(digest)
        self._voices[digest].users += 1
        self._voices[digest].has_served_a_session |= not claim.is_reading
        self._leases[claim.is_reading] += 1
        own, pages = self._slots.take(turn_slots(frames)), self._talker.take(claim.talker_tokens)
        return Lease(self._voices[digest], own, pages, claim.is_reading)

    def _idle_slots(self, but: str | None = None) -> int:
        idle = (each for digest, each in self._voices.items() if not each.users and digest != but)
        return sum(len(voice.cache.mel) for voice in idle)
