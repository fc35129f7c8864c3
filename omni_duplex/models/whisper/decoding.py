"""Greedy decoding of one window: straight-line logic that awaits the two stages."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.alignment import token_starts
from omni_duplex.models.whisper.checkpoint import WhisperCheckpoint
from omni_duplex.models.whisper.config import FRAMES_PER_S
from omni_duplex.models.whisper.decoder_stage import DecodeRequest, DecoderStage, Proposal
from omni_duplex.models.whisper.encoder_stage import MIN_WINDOW_S, EncodeRequest, EncoderStage
from omni_duplex.models.whisper.hypothesis import Hypothesis
from omni_duplex.models.whisper.slots import Slot, Slots
from omni_duplex.models.whisper.tokens import SCRIPT

MAX_TOKENS_PER_S = 14  # scripts with several tokens to a letter come close to this
_MOST_OVERDUE_S = 0.1


@dataclass(frozen=True)
class Task:
    languages: Sequence[str]  # the likeliest of these is taken
    context: Sequence[int] = ()  # the tokens of a prompt
    translates: bool = False
    aligns: bool = False


class GreedyDecoder:
    """With `scripted_tokens_per_s` it does the same work, but the tokens are those of a script."""

    def __init__(
        self,
        checkpoint: WhisperCheckpoint,
        scheduler: Scheduler,
        slots: Slots,
        scripted_tokens_per_s: float | None = None,
        is_alone: bool = False,
    ) -> None:
        self._network, self._tokens = checkpoint
        self._scheduler = scheduler
        self._pool = slots.pool
        self._scripted_tokens_per_s = scripted_tokens_per_s
        self._script = self._tokens.encode(SCRIPT)
        self._encoder = EncoderStage(self._network, slots.pool, is_alone)
        self._decoder = DecoderStage(checkpoint, slots)
        scheduler.call_now(self._encoder.warm_up)
        scheduler.call_now(self._decoder.warm_up)

    def window_s(self, seconds: int) -> int:
        """The shortest window that there is for so much audio."""
        return self._encoder.pad_window_s(max(seconds, MIN_WINDOW_S))

    async def decode(
        self, samples: Samples, window_s: int, task: Task, slot: Slot, ticket: Ticket
    ) -> Hypothesis:
        """Decode `samples`, padded to `window_s`."""
        tokens, duration_s = self._tokens, len(samples) / RATE_HZ
        await self._encode(EncodeRequest(samples, window_s, slot.audio), ticket)
        extend = partial(self._extend, slot, window_s * FRAMES_PER_S, ticket)
        # Language and speech are judged before the prompt, which would sway both.
        no_speech, *by_language = (await extend(0, [tokens.start])).controls.tolist()
        likelihoods = dict(zip(tokens.language_ids, by_language, strict=True))
        language = max(task.languages, key=lambda code: likelihoods.get(code, 0))
        ids = [*task.context, tokens.start, *tokens.task(language, task.translates)]
        cached_len = 0 if task.context else 1
        room = self._network.config.text_positions - len(ids) - 1
        script = self._script_for(duration_s, room)
        budget = len(script) or min(8 + int(MAX_TOKENS_PER_S * duration_s), room)
        prompt_len, log_probabilities, queries = len(ids), list[float](), []
        while (count := len(log_probabilities)) < budget and ids[-1] != tokens.end:
            proposal = await extend(cached_len, ids[cached_len:], budget - count)
            new = (script[count:] or proposal.tokens)[: min(len(proposal.tokens), budget - count)]
            if tokens.end in new:
                del new[new.index(tokens.end) + 1 :]
            ids += new
            cached_len = len(ids) - 1
            log_probabilities += (
                [0] * len(new) if script else proposal.log_probabilities[: len(new)]
            )
            queries.append(proposal.queries)
        text_ids = tuple(each for each in ids[prompt_len:] if each != tokens.end)
        hypothesis = Hypothesis(
            text=tokens.decode(text_ids),
            ids=text_ids,
            language=language,
            end_probability=math.exp(log_probabilities[-1]) if ids[-1] == tokens.end else 0,
            tokens_per_s=count / duration_s,
            mean_log_probability=sum(log_probabilities) / count,
            no_speech_probability=0 if script else math.exp(no_speech),
            is_scripted=bool(script),
        )
        if task.aligns and hypothesis.transcript:
            align = partial(self._align, queries, count, slot, math.ceil(duration_s * FRAMES_PER_S))
            starts_s = await self._scheduler.call(align, _for_next_step(ticket))
            hypothesis = replace(hypothesis, starts_s=(*starts_s, duration_s))
        return hypothesis

    async def _encode(self, request: EncodeRequest | None, ticket: Ticket) -> None:
        # Due halfway to the deadline, so that windows which begin close together are all encoded
        # before one is decoded, and then share their batches.
        ticket = ticket.until(min((time.monotonic() + ticket.deadline_s) / 2, ticket.deadline_s))
        while request:
            request = await self._scheduler.submit(self._encoder, request, _for_next_step(ticket))

    async def _extend(
        self,
        slot: Slot,
        audio_frames: int,
        ticket: Ticket,
        cached_len: int,
        ids: Sequence[int],
        most: int = 1,
    ) -> Proposal:
        step = self._decoder.max_tokens
        for at in range(0, len(ids), step):
            request = DecodeRequest(slot, audio_frames, cached_len + at, ids[at : at + step], most)
            proposal = await self._scheduler.submit(self._decoder, request, _for_next_step(ticket))
        return proposal

    def _script_for(self, duration_s: float, room: int) -> list[int]:
        if self._scripted_tokens_per_s is None:
            return []
        count = min(math.ceil(self._scripted_tokens_per_s * duration_s), room - 1)
        return [*np.resize(self._script, count).tolist(), self._tokens.end]

    def _align(self, queries: list[Tensor], count: int, slot: Slot, frames: int) -> list[float]:
        slots = self._network.platform.upload(self._pool.slots(slot.audio, 0, frames))
        scores = self._network.alignment_scores(
            torch.cat(queries)[:count], self._pool.layers, slots
        )
        return [frame / FRAMES_PER_S for frame in token_starts(scores.cpu().numpy())]


def _for_next_step(ticket: Ticket) -> Ticket:
    """Background windows keep their deadlines, and so the oldest finishes first.

    So does a turn, up to a point: a long one must not put all its steps before others' work.
    """
    return ticket.not_overdue(_MOST_OVERDUE_S) if ticket.priority is Priority.SESSION else ticket
