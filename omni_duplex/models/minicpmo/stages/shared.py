"""Everything that sessions share: the batched stages, their pools, and the voices."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from omni_duplex.core.errors import Exhausted
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority
from omni_duplex.core.settings import ReferenceClip
from omni_duplex.engine.cache.kv_cache import Ints, PageAllocator, PagePool, round_to_pages
from omni_duplex.engine.cache.kv_offload import KvOffload
from omni_duplex.engine.decoder_stage import DecoderStage
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.minicpmo.config import Config
from omni_duplex.models.minicpmo.memory.capacity import TTS_CONTEXT, TTS_TOKENS, Capacity, Costs
from omni_duplex.models.minicpmo.memory.speech_memory import SessionVoice, SpeechMemory
from omni_duplex.models.minicpmo.memory.tts_context import TtsContext
from omni_duplex.models.minicpmo.networks import Networks
from omni_duplex.models.minicpmo.session.speech_stream import SpeechStages
from omni_duplex.models.minicpmo.session.turn_pacer import TurnPacer
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioCache, AudioStage, Prefetch
from omni_duplex.models.minicpmo.stages.code2wav import Code2WavStage
from omni_duplex.models.minicpmo.stages.talker import TalkerStage
from omni_duplex.models.minicpmo.stages.thinker import TwoDraws
from omni_duplex.models.minicpmo.stages.voices import Identity, Voices
from omni_duplex.models.minicpmo.tokens import Tokens


def measure_costs(networks: Networks) -> Costs:
    page_size, audio = networks.thinker.platform.page_size, networks.audio
    audio_frames = round_to_pages(audio.max_cached, page_size)
    return Costs(
        thinker_token=networks.thinker.cache_shape.token_bytes,
        embedding=networks.vocabulary.table[0].nbytes,
        audio_cache=audio_frames * audio.cache_shape.token_bytes,
        talker_token=networks.talker.decoder.cache_shape.token_bytes,
        flow_slot=networks.code2wav.slot_bytes,
        page_size=page_size,
        thinker_positions=networks.thinker.config.max_positions,
        talker_positions=networks.talker.decoder.config.max_positions,
    )


@dataclass(frozen=True)
class SessionSlot:
    """A session's pages. It owns them from admission, so it can never run out."""

    thinker: Ints
    audio: AudioCache
    release_audio: Callable[[], None]
    prefetch_audio: Prefetch | None = None
    voice: SessionVoice = field(default_factory=SessionVoice)


class Stages:
    def __init__(
        self,
        scheduler: Scheduler,
        config: Config,
        networks: Networks,
        capacity: Capacity,
        tokens: Tokens,
        identify: Callable[[Samples], Identity],
        default_voice: ReferenceClip,
    ) -> None:
        platform, sessions = scheduler.platform, capacity.sessions
        self.scheduler = scheduler
        self.config = config
        self.tokens = tokens
        self.max_sessions = sessions
        self.max_context = capacity.context

        session_tokens = round_to_pages(capacity.context, platform.page_size)
        thinker_tokens = sessions * session_tokens + TTS_TOKENS
        self.thinker = DecoderStage(
            "thinker",
            networks.thinker,
            networks.vocabulary,
            PagePool(networks.thinker.cache_shape, thinker_tokens, platform),
            max_rows=min(sessions, 64),
            max_context=max(capacity.context, TTS_CONTEXT),
            depth=3,
            sample=TwoDraws(platform, tokens, config.vocabulary),
        )
        # Background work is throttled and may hold a lock for seconds, so it has its own context.
        self.tts_contexts = {
            each: TtsContext(self.thinker.pool.take(TTS_CONTEXT), platform.page_size)
            for each in Priority
        }
        self.audio = AudioStage(
            networks.audio, sessions, capacity.resident_audio_caches, capacity.offloads_audio
        )
        self._offload = None
        if capacity.offloads_audio:
            self._offload = KvOffload(
                scheduler, self.audio.pool, sessions, networks.audio.max_cached
            )
        self.vision = networks.vision
        self.pacer = TurnPacer()
        self.voices = Voices(scheduler, self.audio, identify, default_voice)

        talker_shape = networks.talker.decoder.cache_shape
        talker_pool = PagePool(talker_shape, capacity.talker_tokens, platform)
        self.speech = SpeechStages(
            scheduler,
            TalkerStage(networks.talker, talker_pool, sessions),
            Code2WavStage(networks.code2wav, capacity.flow_slots, sessions),
            SpeechMemory(PageAllocator(capacity.flow_slots, 1), talker_pool),
        )

    def warm_up(self) -> None:
        speech = self.speech
        for stage in (speech.code2wav, self.thinker, speech.talker, self.audio, self.vision):
            self.scheduler.call_now(stage.warm_up)
        self.scheduler.call_now(self.thinker.warm_up_moves)

    def take_slot(self) -> SessionSlot:
        if len(self.speech.memory.sessions) >= self.max_sessions:
            raise Exhausted(f"All {self.max_sessions} sessions are in use.")
        thinker_pages = self.thinker.pool.take(self.max_context)
        if offload := self._offload:
            host_cache = offload.take()
            swap_in = partial(offload.swap_in, host_cache)
            release = partial(offload.give_back, host_cache)
            prefetch = partial(offload.prefetch, host_cache)
            slot = SessionSlot(thinker_pages, swap_in, release, prefetch)
        else:
            pages = self.audio.pool.take(self.audio.encoder.max_cached)
            release = partial(self.audio.pool.give_back, pages)
            slot = SessionSlot(thinker_pages, lambda *_: nullcontext(pages), release)
        self.speech.memory.sessions.add(slot.voice)
        return slot

    def release_slot(self, slot: SessionSlot) -> None:
        self.speech.memory.sessions.remove(slot.voice)
        self.thinker.pool.give_back(slot.thinker)
        slot.release_audio()

    def close(self) -> None:
        if self._offload:
            self._offload.close()
        self.voices.close()

    def used_ratios(self) -> dict[str, float]:
        return {
            "thinker": self.thinker.pool.used_ratio,
            "audio_encoder": self.audio.pool.used_ratio,
            "talker": self.speech.talker.pool.used_ratio,
            "flow": self.speech.memory.used_ratio,
        }
