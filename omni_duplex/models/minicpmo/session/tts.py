"""Ordinary text to speech: the Thinker reads the text as its own answer, and the Talker says it."""

import asyncio
import textwrap
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReadAloud
from omni_duplex.core.splitter import TextSplitter
from omni_duplex.core.spoken.markup import segments
from omni_duplex.engine.decoder_stage import Embedded, ExtendRequest, Token
from omni_duplex.engine.sampling import fresh_seed, noise_key
from omni_duplex.models.minicpmo.memory.speech_memory import Rank
from omni_duplex.models.minicpmo.session.prompt import Prompt, tts_prompt, tts_system
from omni_duplex.models.minicpmo.session.speech_stream import SpeechOptions, SpeechStream
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.minicpmo.stages.talker import DRAWS, TalkerInput
from omni_duplex.models.minicpmo.stages.voices import CODES_PER_S

# A byte is at most one token, so a passage fits the Thinker's context for speech twice over.
MAX_PASSAGE_BYTES = 600
MAX_PASSAGE_CODES = 2048
_SLOWEST_BYTES_PER_S = 5  # a third of the usual pace, in English and in Chinese alike
_BUDGET_GRACE_S = 6
_RANKS = {Priority.SESSION: Rank.SESSION_TTS, Priority.BACKGROUND: Rank.BACKGROUND_TTS}


def budget_s(text: str) -> float:
    """Speech that goes on longer than this has run away from its text."""
    return _BUDGET_GRACE_S + count_bytes(text) / _SLOWEST_BYTES_PER_S


def count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def cut_passages(text: str) -> list[str]:
    """Whole sentences, as many together as the model reads well in one go."""
    if count_bytes(text) <= MAX_PASSAGE_BYTES:
        return [text.strip()] if text.strip() else []
    splitter, passages = TextSplitter("sentence"), [""]
    for sentence in splitter.feed(text) + splitter.flush():
        fits = count_bytes(sentence) <= MAX_PASSAGE_BYTES
        for piece in [sentence] if fits else textwrap.wrap(sentence, MAX_PASSAGE_BYTES // 4):
            joined = f"{passages[-1]} {piece}".strip()
            if count_bytes(joined) <= MAX_PASSAGE_BYTES:
                passages[-1] = joined
            else:
                passages.append(piece)
    return [passage for passage in passages if passage]


def _passages_and_pauses(text: str) -> list[str | float]:
    parts: list[str | float] = []
    for segment in segments(text):
        parts += [*cut_passages(segment.text), *filter(None, [segment.pause_s])]
    return parts


async def read_aloud(
    stages: Stages, request: SpeechRequest, ticket: Ticket
) -> AsyncGenerator[SpeechChunk, None]:
    """The model reads digits and signs itself, so only markup is taken out."""
    if not (passages := await asyncio.to_thread(_passages_and_pauses, request.text.text)):
        raise Refused("invalid_value", "There is nothing to speak in the text.", "input")
    voice = await stages.voices.get(request.voice.reference, ticket)
    system = tts_system(stages.tokens, voice.reference if request.voice.reference else ())
    system_key = voice.digest if request.voice.reference else "no voice"
    seed, codes_left = fresh_seed(request.sampling.seed), request.max_new_tokens
    options = SpeechOptions(voice, request.voice.speed, request.sampling.talker_temperature)
    reader = _Reader(stages, system, system_key, codes_left, ticket.renewed())
    for index, passage in enumerate(passages):
        if not isinstance(passage, str):
            yield SpeechChunk(silence(int(passage * OUTPUT_RATE_HZ)))
            continue
        seeded = replace(options, seed=noise_key(seed, index))
        async with aclosing(reader.read(ReadAloud(passage), seeded)) as pieces:
            async for samples in pieces:
                yield SpeechChunk(samples)


class _Reader:
    def __init__(
        self,
        stages: Stages,
        system: Sequence[Token],
        system_key: str,
        max_codes: int | None,
        ticket: Ticket,
    ) -> None:
        self._stages = stages
        self._system, self._system_key = system, system_key
        self._codes_left = max_codes
        self._ticket = ticket  # later ones are due when the listener's audio runs dry
        self._playback = PlaybackClock(ticket.deadline_s)

    async def read(self, text: ReadAloud, options: SpeechOptions) -> AsyncGenerator[Samples, None]:
        budget = min(int(budget_s(text.text) * CODES_PER_S), MAX_PASSAGE_CODES)
        if self._codes_left is not None:
            budget = min(budget, self._codes_left)
        prompt = tts_prompt(self._stages.tokens, self._system, text)
        claim = _RANKS[self._ticket.priority], len(prompt.suffix) + 2 + budget + 2 * DRAWS
        stream = SpeechStream(self._stages.speech, options, claim)
        try:
            await stream.begin(self._ticket)  # first: those without memory take no time either
            words = await self._think(prompt)
            ends = is_cut_short = False
            while not ends:
                drawn = await stream.read_on(words, self._ticket)
                codes, is_cut_short = drawn[:budget], len(drawn) > budget
                ends = len(codes) < DRAWS
                budget -= len(codes)
                if self._codes_left is not None:
                    self._codes_left -= len(codes)
                if len(samples := await stream.sound(codes, self._ticket)):
                    yield self._played(samples)
            yield self._played(await stream.sound_rest(self._ticket))
        finally:
            stream.close()
        if is_cut_short:
            raise SpeechCutShort("The speech reached its length budget before the model ended it.")

    def _played(self, samples: Samples) -> Samples:
        self._playback.add(len(samples) / OUTPUT_RATE_HZ)
        self._ticket = self._ticket.until(self._playback.dry_s)
        return samples

    async def _think(self, prompt: Prompt) -> list[TalkerInput]:
        stages = self._stages
        tokens = [*prompt.prefix, *prompt.suffix]
        context = stages.tts_contexts[self._ticket.priority]
        async with context.hold(len(tokens), self._system_key, len(self._system)) as held:
            pages, cached_len = held
            request = ExtendRequest(pages, cached_len, tokens[cached_len:])
            chunks = await stages.thinker.extend(stages.scheduler, request, self._ticket)
        states = [
            Embedded(chunk.hidden, row) for chunk in chunks for row in range(len(chunk.hidden))
        ]
        return list(map(TalkerInput, prompt.suffix, states[len(prompt.prefix) - cached_len :]))
