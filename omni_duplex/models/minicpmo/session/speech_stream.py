"""One spoken turn: inputs to codes on the Talker, and codes to audio on Code2Wav."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.engine.sampling import noise_key
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.memory.flow_cache import CHUNK_CODES, EARLY_CODES, FlowCache
from omni_duplex.models.minicpmo.memory.speech_memory import Lease, Rank, SpeechMemory
from omni_duplex.models.minicpmo.nn.conformer import LOOK_AHEAD
from omni_duplex.models.minicpmo.stages import talker
from omni_duplex.models.minicpmo.stages.code2wav import (
    SILENCE_CODE,
    Chunk,
    Code2WavStage,
    StreamState,
)
from omni_duplex.models.minicpmo.stages.talker import (
    DRAWS,
    MAX_INPUTS,
    TalkerInput,
    TalkerRequest,
    TalkerStage,
)
from omni_duplex.models.minicpmo.stages.voices import VoicePrompt

_EAGER_CHUNK_CODES = 5  # enough for a turn's first audio
_TTS_BLOCKED_DRAWS = 50

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SpeechStages:
    scheduler: Scheduler
    talker: TalkerStage
    code2wav: Code2WavStage
    memory: SpeechMemory


@dataclass(frozen=True)
class SpeechOptions:
    voice: VoicePrompt
    speed: float = 1
    temperature: float | None = None
    seed: int = 0


class SpeechStream:
    """`begin`; codes from `speak_unit` or `read_on` to `sound`; `sound_rest`; always `close`.

    A turn that reads may lose its memory at any moment. It then waits for more and goes on, with
    the Talker's cache fed again and the flow's back at the voice alone.
    """

    def __init__(
        self, stages: SpeechStages, options: SpeechOptions, claim: tuple[Rank, int] | tuple[()] = ()
    ) -> None:
        """`claim` is the rank and the Talker tokens of text to speech, and empty in a dialogue."""
        self._stages = stages
        self._talker = stages.talker.talker
        self._options = options
        self._tempo = Tempo(options.speed, OUTPUT_RATE_HZ)
        self._ask = partial(stages.memory.claim, options.voice, *claim)
        self._claim = self._ask()
        self._lease: Lease
        self._cache: FlowCache
        self._state: StreamState
        self._cached_len = 0  # in the Talker's cache
        self._previous: list[TalkerInput] = []  # the last unit's inputs and codes
        self._read: list[int] = []
        self._queued = [SILENCE_CODE] * LOOK_AHEAD
        self._utterances = 0
        self._chunks = 0
        self._growth: asyncio.Future[bool] | None = None
        self._early: list[int] = []  # an utterance's first codes, while the others are to come
        self.sounded_codes = 0

    async def begin(self, ticket: Ticket) -> bool:
        """Wait for memory. False if `stop_waiting` came first."""
        while lease := await self._claim:
            voice = lease.voice
            if voice.state is None and not lease.preempted:
                with lease.until_preempted():
                    prepare = partial(self._prepare_voice, lease, self._options.voice)
                    await self._stages.scheduler.call(prepare, ticket)
            if lease.preempted:
                self._claim = self._ask(is_new=False)
                continue
            assert voice.state is not None
            self._lease, self._cache, self._cached_len = lease, voice.cache, 0
            if not self._chunks:
                self._state = voice.state
            return True
        return False

    @property
    def is_waiting(self) -> bool:
        return not self._claim.done()

    def stop_waiting(self) -> None:
        if self.is_waiting:
            self._stages.memory.release(self._claim)
        elif self._growth and not self._growth.done():
            self._growth.set_result(False)

    def close(self) -> None:
        """Call once, and never while one of this turn's items is waiting in the scheduler."""
        self._stages.memory.release(self._claim)

    async def speak_unit(
        self,
        words: Sequence[TalkerInput],
        ticket: Ticket,
        *,
        may_end: bool,
        scripted_codes: int | None = None,
        is_early: bool = False,
    ) -> list[int]:
        """A duplex unit's codes. The last draw is dropped and never fed.

        With `scripted_codes`, the end code counts as drawn after that many, and no sooner.
        If it `is_early` and gives `EARLY_CODES`, then `speak_on` gives the others.
        """
        inputs = own_inputs = [*words, self._talker.audio_bos]
        end = self._cached_len + len(inputs) + DRAWS
        limit = self._talker.decoder.config.max_positions
        if end > limit or not self._stages.memory.grow_talker(self._lease, end):
            # Start over from the last unit, which always fits, so that the voice carries on.
            self._cached_len, inputs = 0, [*self._previous, *inputs]
        min_codes = 0 if may_end and scripted_codes is None else DRAWS
        draws = range(EARLY_CODES if is_early else DRAWS)
        drawn = await self._generate(inputs, ticket, min_codes=min_codes, draws=draws)
        self._cached_len += len(inputs)
        self._previous = own_inputs
        codes = self._keep(drawn[:scripted_codes][: DRAWS - 1])
        self._early = codes if is_early and len(codes) == EARLY_CODES else []
        self._utterances += not self._early
        return codes

    @property
    def has_more_codes(self) -> bool:
        return bool(self._early)

    async def speak_on(self, ticket: Ticket, scripted_codes: int | None = None) -> list[int]:
        early, self._early = self._early, []
        self._cached_len -= 1  # the last draw has not been fed
        drawn = await self._generate(
            [self._talker.code_input(early[-1])],
            ticket,
            min_codes=0 if scripted_codes is None else DRAWS,
            history=early,
            draws=range(EARLY_CODES, DRAWS),
        )
        self._cached_len += 1
        self._utterances += 1
        return self._keep([*early, *drawn][:scripted_codes][EARLY_CODES : DRAWS - 1])

    async def read_on(self, words: Sequence[TalkerInput], ticket: Ticket) -> list[int]:
        """The next codes of ordinary text to speech; fewer than `DRAWS` at its end."""
        prompt, count = [*words, self._talker.text_eos, self._talker.audio_bos], len(self._read)
        blocked = _TTS_BLOCKED_DRAWS - count

        async def draw() -> list[int]:
            unfed_codes = self._read[max(self._cached_len - len(prompt), 0) :]
            inputs = [*prompt[self._cached_len :], *map(self._talker.code_input, unfed_codes)]
            for piece in (inputs[at : at + MAX_INPUTS] for at in range(0, len(inputs), MAX_INPUTS)):
                codes = await self._generate(
                    piece,
                    ticket,
                    min_codes=blocked,
                    unfiltered=0 if count else 1,
                    history=self._read,
                )
                self._cached_len += len(piece)
            self._cached_len += DRAWS - 1
            return codes

        codes = await self._with_memory(draw, ticket)
        self._utterances += 1
        self._read = self._read + codes
        return codes

    async def sound(self, codes: Sequence[int], ticket: Ticket) -> Samples:
        """Queue `codes` and return the audio that is ready, with no padding."""
        is_eager = self._utterances <= 1
        enough = LOOK_AHEAD + (_EAGER_CHUNK_CODES if is_eager else CHUNK_CODES)
        self._queued += codes
        pieces = [silence(0)]
        while len(self._queued) >= enough:
            count = min(CHUNK_CODES, len(self._queued) - LOOK_AHEAD)
            decode = partial(self._decode, count, ticket, is_last=False)
            pieces.append(await self._with_memory(decode, ticket))
        return self._tempo.process(np.concatenate(pieces))

    async def sound_rest(self, ticket: Ticket) -> Samples:
        """The turn's last audio: the codes still queued, and what the vocoder held back."""
        decode = partial(self._decode, len(self._queued), ticket, is_last=True)
        return self._tempo.process(await self._with_memory(decode, ticket), last=True)

    def _keep(self, codes: list[int]) -> list[int]:
        self._cached_len += len(codes)
        self._previous = [*self._previous, *map(self._talker.code_input, codes)]
        return codes

    async def _with_memory(self, step: Callable[[], Awaitable[_Result]], ticket: Ticket) -> _Result:
        while True:
            if self._lease.preempted:
                await self.begin(ticket)
            with self._lease.until_preempted():
                return await step()

    def _prepare_voice(self, lease: Lease, prompt: VoicePrompt) -> None:
        # Checked again on the device's thread, where turns that began together take turns.
        if lease.voice.state is None:
            codes, speaker = prompt.identity
            prepare = self._stages.code2wav.prepare_voice
            lease.voice.state = prepare(codes, prompt.mel, speaker, lease.voice.cache)

    async def _generate(
        self,
        inputs: list[TalkerInput],
        ticket: Ticket,
        *,
        min_codes: int,
        unfiltered: int = DRAWS,
        history: Sequence[int] = (),
        draws: range = range(DRAWS),
    ) -> list[int]:
        """The codes drawn before any end code."""
        temperature = self._options.temperature
        request = TalkerRequest(
            self._lease.talker_pages,
            self._cached_len,
            inputs,
            talker.TEMPERATURE if temperature is None else temperature,
            noise_key(self._options.seed, "talker", self._utterances),
            min_codes,
            unfiltered,
            history,
            draws,
        )
        drawn = await self._stages.scheduler.submit(self._stages.talker, request, ticket)
        return drawn[: [*drawn, self._talker.end_code].index(self._talker.end_code)]

    async def _decode(self, count: int, ticket: Ticket, *, is_last: bool) -> Samples:
        frames = (self.sounded_codes + count) * FRAMES_PER_CODE
        self._growth = self._stages.memory.grow_flow(self._lease, frames)
        if not await self._growth:  # the turn is being abandoned
            del self._queued[LOOK_AHEAD:]
            return silence(0)
        chunk = Chunk(
            self._queued[: count + LOOK_AHEAD],
            self._cache,
            self._cache.free(self._lease.slots, count),
            self._state,
            is_first=not self._chunks,
            is_last=is_last,
            noise_key=noise_key(self._options.seed, "source", self._chunks),
        )
        result = await self._stages.scheduler.submit(self._stages.code2wav, chunk, ticket)
        self._cache = self._cache.extended(chunk.slots, len(self._options.voice.mel))
        self._state = result.state
        self._chunks += 1
        self.sounded_codes += count
        del self._queued[:count]
        return result.samples
