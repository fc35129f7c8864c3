"""Transcribes audio window by window. The windows of all recordings and sessions share batches.

Whisper was trained on 30 s windows, and most turns are far shorter. Speech is first decoded in a
window that just fits it, and again in the full one only if that hypothesis is unreliable. A
window in which it may have miscounted a repeated phrase is decoded again in halves.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Recognition
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Transcription, TurnDetection
from omni_duplex.models.whisper import RATE_HZ, segments
from omni_duplex.models.whisper.captions import make_captions
from omni_duplex.models.whisper.config import FULL_WINDOW_S
from omni_duplex.models.whisper.decoding import GreedyDecoder, Task
from omni_duplex.models.whisper.segments import Segment
from omni_duplex.models.whisper.slots import Slot, Slots
from omni_duplex.models.whisper.tokens import Tokens
from omni_duplex.runtime.vad import VoiceDetector

WINDOW_MARGIN_S = 2  # silence after the speech, which tells the decoder to stop
TURN_PATIENCE_S = 0.3
RECORDING_PATIENCE_S = 5.0  # for audio longer than a window, which no listener is waiting on


class Transcriber:
    rate_hz = RATE_HZ

    def __init__(
        self, tokens: Tokens, decoder: GreedyDecoder, slots: Slots, detector: VoiceDetector
    ) -> None:
        self._tokens = tokens
        self._decoder = decoder
        self._slots = slots
        self._detector = detector
        self._languages = list(tokens.language_ids) or ["en"]

    def check(self, options: Transcription) -> None:
        """Refuse a language that this checkpoint does not know."""
        self._candidate_languages(options)

    async def transcribe(
        self,
        samples: Samples,
        options: Transcription,
        ticket: Ticket,
        detection: TurnDetection | None = None,
    ) -> Recognition:
        task = Task(self._candidate_languages(options), self._tokens.context(options.prompt))
        async with aclosing(self._parts(samples, task, ticket, detection)) as parts:
            whole = Recognition.join([part async for part in parts])
        if options.language and len(task.languages) == 1:  # also if nobody spoke
            return replace(whole, language=task.languages[0])
        return whole

    def transcribe_parts(
        self,
        samples: Samples,
        options: Transcription,
        ticket: Ticket,
        *,
        translates: bool,
        times_words: bool,
    ) -> AsyncGenerator[Recognition, None]:
        if translates and not self._tokens.language_ids:
            message = "This Whisper knows only English, so it cannot translate."
            raise Refused("unsupported_model", message, "model")
        languages, context = (
            self._candidate_languages(options),
            self._tokens.context(options.prompt),
        )
        return self._parts(samples, Task(languages, context, translates, times_words), ticket, None)

    def _candidate_languages(self, options: Transcription) -> Sequence[str]:
        """`options.language` may list several, with commas. 'en-US' and 'EN' are both 'en'."""
        if not options.language:
            return self._languages
        codes = {tag: re.split("[-_]", tag.lower())[0] for tag in options.language.split(",")}
        for tag, code in codes.items():
            if code not in self._languages:
                message = f"The speech recogniser does not know the language {tag!r}."
                raise Refused("invalid_value", f"{message} Use an ISO 639-1 code.", "language")
        return list(codes.values())

    async def _parts(
        self, samples: Samples, task: Task, ticket: Ticket, detection: TurnDetection | None
    ) -> AsyncGenerator[Recognition, None]:
        threshold = (detection or TurnDetection()).threshold
        speech = await segments.find_speech(self._detector, samples, threshold, ticket)
        is_turn = len(samples) <= FULL_WINDOW_S * RATE_HZ
        patience_s = TURN_PATIENCE_S if is_turn else RECORDING_PATIENCE_S
        if ticket.priority is Priority.SESSION:
            share, most_pending = self._slots.sessions, 1
        else:
            share = self._slots.clips if is_turn else self._slots.recordings
            most_pending = 2 * share.size  # parts leave in order, but windows end in any

        async def decode(window: list[Segment]) -> list[Recognition]:
            async with share.take() as slot:
                due_s = time.monotonic() + patience_s
                is_awaited = is_turn and ticket.priority is Priority.SESSION
                due = ticket.until(min(due_s, ticket.deadline_s) if is_awaited else due_s)
                return await self._decode_window(window, task, slot, due)

        windows = segments.pack_windows(segments.cut_segments(samples, speech))
        pending: deque[asyncio.Task[list[Recognition]]] = deque()
        try:
            while True:
                while len(pending) < most_pending and (window := next(windows, None)):
                    pending.append(asyncio.create_task(decode(window)))
                    await asyncio.sleep(0)  # cutting a window takes a millisecond
                if not pending:
                    return
                for part in await pending.popleft():
                    yield part
        finally:
            for each in pending:
                each.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _decode_window(
        self, window: list[Segment], task: Task, slot: Slot, ticket: Ticket
    ) -> list[Recognition]:
        samples = np.concatenate([each.samples for each in window])
        fitting_s = -(-len(samples) // RATE_HZ) + WINDOW_MARGIN_S
        window_s = self._decoder.window_s(min(fitting_s, FULL_WINDOW_S))
        hypothesis = await self._decoder.decode(samples, window_s, task, slot, ticket)
        # The detector heard speech here, so a window that Whisper rates as noise is split first.
        needs_split = hypothesis.may_miscount or hypothesis.is_hallucinated
        if needs_split and (halves := segments.split_window(window)):
            if not hypothesis.is_hallucinated:  # detected more reliably on the whole window
                task = replace(task, languages=[hypothesis.language])
            first = await self._decode_window(halves[0], task, slot, ticket)
            return first + await self._decode_window(halves[1], task, slot, ticket)
        if window_s < FULL_WINDOW_S and not (hypothesis.is_reliable or hypothesis.is_hallucinated):
            hypothesis = await self._decoder.decode(samples, FULL_WINDOW_S, task, slot, ticket)
        if not (text := hypothesis.transcript):
            return []
        captions = make_captions(hypothesis, self._tokens, window) if task.aligns else ()
        return [Recognition(text, hypothesis.language, captions)]
