"""Divides the free memory between sessions and the turns that they speak."""

from dataclasses import dataclass

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import round_to_pages
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.memory.flow_cache import turn_slots
from omni_duplex.models.minicpmo.options import MiniCpmLoadOptions
from omni_duplex.models.minicpmo.session.context import MIN_CONTEXT
from omni_duplex.models.minicpmo.stages.voices import CODES_PER_S, MAX_VOICE_FRAMES, TYPICAL_VOICE_S
from omni_duplex.models.options import ModelOptions

DEFAULT_CONTEXT = 4096
LONGEST_DERIVED_CONTEXT = 8192
MOST_SESSIONS = 256
SPEAKING_SHARE = 0.58  # of the sessions can speak at once: half, and a margin for chance
_LEAST_SPEAKING_SHARE = 0.45  # when the operator fixes both the sessions and the context
_RESIDENT_AUDIO_CACHES = 20  # enough for one scheduler round
TTS_CONTEXT = 2048  # of the Thinker, for a passage to read
TTS_TOKENS = 2 * TTS_CONTEXT  # the sessions have one such context, and background work one
TALKER_TOKENS_PER_TURN = 256  # on average: a turn 8 s in
_TYPICAL_VOICE_FRAMES = TYPICAL_VOICE_S * CODES_PER_S * FRAMES_PER_CODE
TYPICAL_TURN_SLOTS = turn_slots(_TYPICAL_VOICE_FRAMES)


@dataclass(frozen=True)
class Costs:
    """Bytes, and the limits that bear on them."""

    thinker_token: int
    embedding: int  # a session keeps those of its context, to rebuild its cache from
    audio_cache: int
    talker_token: int
    flow_slot: int
    page_size: int
    thinker_positions: int
    talker_positions: int


@dataclass(frozen=True)
class Capacity:
    sessions: int
    context: int
    flow_slots: int
    talker_tokens: int
    offloads_audio: bool

    @property
    def resident_audio_caches(self) -> int:
        return min(self.sessions, _RESIDENT_AUDIO_CACHES) if self.offloads_audio else self.sessions

    @property
    def turns(self) -> int:
        """How many can speak at once in one typical voice."""
        return (self.flow_slots - _TYPICAL_VOICE_FRAMES) // TYPICAL_TURN_SLOTS


def plan_capacity(budget: float, costs: Costs, options: ModelOptions) -> Capacity:
    """Whichever of the sessions and the context is not given follows from the other."""
    sessions, context = options.max_sessions, options.max_context
    host_cache = MiniCpmLoadOptions.of(options).host_cache
    turn_bytes = TYPICAL_TURN_SLOTS * costs.flow_slot + TALKER_TOKENS_PER_TURN * costs.talker_token
    token_bytes = costs.thinker_token + costs.embedding
    # Whatever the load, one turn in the longest voice must fit, and one passage to read.
    least_slots = MAX_VOICE_FRAMES + turn_slots(MAX_VOICE_FRAMES)
    least_talker_tokens = 2 * costs.talker_positions
    budget -= least_slots * costs.flow_slot + least_talker_tokens * costs.talker_token
    budget -= TTS_TOKENS * costs.thinker_token + costs.audio_cache
    audio_bytes = costs.audio_cache
    if host_cache:
        audio_bytes = 0
        budget -= (min(_RESIDENT_AUDIO_CACHES, sessions or MOST_SESSIONS) + 1) * costs.audio_cache
    share = _LEAST_SPEAKING_SHARE if sessions and context else SPEAKING_SHARE
    beside_context = audio_bytes + share * turn_bytes

    if sessions and not context:
        fitting = int((budget / sessions - beside_context) / token_bytes)
        context = max(fitting - fitting % costs.page_size, MIN_CONTEXT)
        context = min(context, LONGEST_DERIVED_CONTEXT)
    context = min(context or DEFAULT_CONTEXT, costs.thinker_positions)
    if context < MIN_CONTEXT:
        raise SetupError(f"--max-context must be at least {MIN_CONTEXT} for MiniCPM-o.")
    context_bytes = round_to_pages(context, costs.page_size) * token_bytes
    most = max(int(budget / (context_bytes + beside_context)), 0)
    if most < (sessions or 1):
        raise SetupError(
            f"With a context of {context} tokens, the free memory holds {most} sessions, not "
            f"{sessions or 1}. Lower --max-sessions or --max-context, or see --host-cache and "
            "--memory-fraction."
        )
    sessions = sessions or min(most, MOST_SESSIONS)

    # What is left lets more speak at once, up to everyone, each in a voice of their own.
    turns = min((budget - sessions * (context_bytes + audio_bytes)) / turn_bytes, 3 * sessions)
    return Capacity(
        sessions,
        context,
        flow_slots=least_slots + int(turns * TYPICAL_TURN_SLOTS),
        talker_tokens=least_talker_tokens + int(turns * TALKER_TOKENS_PER_TURN),
        offloads_audio=host_cache,
    )
