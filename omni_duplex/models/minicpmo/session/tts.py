"""Ordinary text to speech: the Thinker reads the text as its own answer, and the Talker says it."""

import asyncio
import textwrap
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.settings import ReadAloud
from omni_duplex.core.splitter import TextSplitter
from omni_duplex.engine.decoder_stage import Embedded, ExtendRequest, Token
from omni_duplex.engine.priority import is_background
from omni_duplex.engine.sampling import fresh_seed, noise_key
from omni_duplex.models.minicpmo.session.prompt import Prompt, tts_prompt
from omni_duplex.models.minicpmo.session.speech_stream import SpeechOptions, SpeechStream
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.minicpmo.stages.talker import DRAWS, TalkerInput
from omni_duplex.models.minicpmo.stages.voices import CODES_PER_S

# A byte is at most one token, so a passage fits the Thinker's reading context twice over.
MAX_PASSAGE_BYTES = 600
MAX_PASSAGE_CODES = 2048
_SLOWEST_BYTES_PER_S = 5  # a third of the usual pace, in English and in Chinese alike
_BUDGET_GRACE_S = 6


def budget_s(text: str) -> float:
    """Speech that goes on longer than this has run away from its text."""
    return _BUDGET_GRACE_S + _byte_count(text) / _SLOWEST_BYTES_PER_S


def _byte_count(text: str) -> int:
    return len(text.encode(errors="replace"))


def cut_passages(text: str) -> list[str]:
    """Whole sentences, as many together as the model reads well in one go."""
    if _byte_count(text) <= MAX_PASSAGE_BYTES:
        return [text.strip()] if text.strip() else []
    splitter, passages = TextSplitter("sentence"), [""]
    for sentence in splitter.feed(text) + splitter.flush():
        fits = _byte_count(sentence) <= MAX_PASSAGE_BYTES
        for piece in [sentence] if fits else textwrap.wrap(sentence, MAX_PASSAGE_BYTES // 4):
            joined = f"{passages[-1]} {piece}".strip()
            if _byte_count(joined) <= MAX_PASSAGE_BYTES:
                passages[-1] = joined
            else:
                passages.append(piece)
    return [passage for passage in passages if passage]


async def read_aloud(stages: Stages, request: SpeechRequest) -> AsyncGenerator[SpeechChunk, None]:
    if not (passages := await asyncio.to_thread(cut_passages, request.text.text)):
        raise Refused("invalid_value", "There is nothing to speak in the text.", "input")
    voice = await stages.voices.get(request.voice.reference)
    reference = voice.reference if request.voice.reference else ()
    seed, codes_left = fresh_seed(request.sampling.seed), request.max_new_tokens
    delivery = SpeechOptions(voice, request.voice.speed, request.sampling.talker_temperature)
    reader = _Reader(stages, codes_left)
    for index, passage in enumerate(passages):
        seeded = replace(delivery, seed=noise_key(seed, index))
        async with aclosing(reader.read(ReadAloud(passage), reference, seeded)) as pieces:
            async for samples in pieces:
                yield SpeechChunk(samples)


class _Reader:
    def __init__(self, stages: Stages, max_codes: int | None) -> None:
        self._stages = stages
        self._codes_left = max_codes
        self._deadline_s = time.monotonic() + 1  # then: when the listener's audio runs dry

    async def read(
        self, text: ReadAloud, reference: Sequence[Token], delivery: SpeechOptions
    ) -> AsyncGenerator[Samples, None]:
        budget = min(int(budget_s(text.text) * CODES_PER_S), MAX_PASSAGE_CODES)
        if self._codes_left is not None:
            budget = min(budget, self._codes_left)
        prompt = tts_prompt(self._stages.tokens, reference, text)
        turn = SpeechStream(
            self._stages.speech, delivery, len(prompt.suffix) + 2 + budget + 2 * DRAWS
        )
        try:
            await turn.begin(self._deadline_s)  # first: those without memory take no time either
            words = await self._think(prompt)
            ends = is_cut_short = False
            while not ends:
                drawn = await turn.read_on(words, self._deadline_s)
                codes, is_cut_short = drawn[:budget], len(drawn) > budget
                ends = len(codes) < DRAWS
                budget -= len(codes)
                if self._codes_left is not None:
                    self._codes_left -= len(codes)
                if len(samples := await turn.sound(codes, self._deadline_s)):
                    yield self._played(samples)
            yield self._played(await turn.sound_rest(self._deadline_s))
        finally:
            turn.close()
        if is_cut_short:
            raise SpeechCutShort("The speech reached its length budget before the model ended it.")

    def _played(self, samples: Samples) -> Samples:
        self._deadline_s = max(self._deadline_s, time.monotonic()) + len(samples) / OUTPUT_RATE_HZ
        return samples

    async def _think(self, prompt: Prompt) -> list[TalkerInput]:
        stages = self._stages
        context = stages.background_tts if is_background() else stages.session_tts
        feed = ExtendRequest(context.pages, 0, [*prompt.prefix, *prompt.suffix])
        async with context.lock:
            chunks = await stages.thinker.feed(stages.scheduler, feed, self._deadline_s)
        states = [Embedded(fed.hidden, row) for fed in chunks for row in range(len(fed.hidden))]
        return list(map(TalkerInput, prompt.suffix, states[len(prompt.prefix) :]))
