"""What a script supplies for a model with random weights: its choices, and a session's past."""

import random
import string

from omni_duplex.core.pcm import silence
from omni_duplex.core.priority import Ticket
from omni_duplex.engine.decoder_stage import Token, embedded
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.stages.audio_encoder import UNIT_FRAMES, UNIT_SAMPLES, AudioStream
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.minicpmo.tokens import Tokens

_CONTROL_TOKENS = 3  # of a speaking unit at most: its start, the turn's end and a terminator


class ScriptedSampler:
    """The real sampler still runs. These proposals take the place of its own."""

    def __init__(self, script: Script, tokens: Tokens, max_unit_tokens: int) -> None:
        self.script = script
        self._tokens = tokens
        self._max_words = max_unit_tokens - _CONTROL_TOKENS
        # Varied, to fill the repetition penalty's table; short, to pass a unit's character limit.
        self._words = [tokens.encode(each)[0] for each in string.ascii_letters + string.digits]

    def proposals(self, unit_index: int) -> list[int]:
        tokens, unit = self._tokens, self.script.unit(unit_index)
        if not unit.tokens:
            return [tokens.listen]
        start = tokens.tts_bos if unit.misses_guess else tokens.speak
        words = random.Random(unit_index).choices(self._words, k=min(unit.tokens, self._max_words))
        return [start, *words, *[tokens.turn_eos] * unit.ends_turn, tokens.chunk_eos]


async def encode_history(
    stages: Stages, audio: AudioStream, units: int, ticket: Ticket
) -> list[list[Token]]:
    """Fill the encoder's cache as `units` would, and return the embeddings of those that it holds.

    The cache is emptied whenever it is full, so only the units since then need to run.
    """
    held = 1 + (units - 1) % (stages.audio.encoder.max_cached // UNIT_FRAMES)
    samples = silence(UNIT_SAMPLES)
    return [
        embedded(await audio.encode(stages.scheduler, samples, ticket.renewed()))
        for _ in range(held)
    ]
