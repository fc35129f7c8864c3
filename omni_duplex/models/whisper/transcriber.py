"""Transcribes audio window by window, in short slices of work on the engine's device thread.

Whisper was trained on 30 s windows, and most turns are far shorter. Speech is first decoded in a
window that just fits it, and again in the full one only if that hypothesis is unreliable. A
window in which it may have miscounted a repeated phrase is decoded again in halves.
"""

import re
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Recognition
from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Transcription, TurnDetection
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.whisper import RATE_HZ, segments
from omni_duplex.models.whisper.checkpoint import WhisperCheckpoint
from omni_duplex.models.whisper.decoding import GreedyDecoder, Hypothesis
from omni_duplex.models.whisper.network import Steps
from omni_duplex.models.whisper.segments import FULL_WINDOW_S
from omni_duplex.runtime.vad import VoiceDetector

MIN_WINDOW_S = 8  # below this, short phrases are misheard or repeated
WINDOW_MARGIN_S = 2  # silence after the speech, which tells the decoder to stop
SLICE_S = 0.02  # how long a transcription keeps the device thread before others get a turn
TURN_PATIENCE_S = 0.3
RECORDING_PATIENCE_S = 5.0  # for audio longer than a window, which no listener is waiting on


class Transcriber:
    rate_hz = RATE_HZ

    def __init__(
        self, checkpoint: WhisperCheckpoint, scheduler: Scheduler, detector: VoiceDetector
    ) -> None:
        self._scheduler = scheduler
        self._detector = detector
        self._decoder = decoder = GreedyDecoder(checkpoint, scheduler.platform)
        warm_up = decoder.decode(silence(RATE_HZ // 4), MIN_WINDOW_S, decoder.languages, None)
        scheduler.call_now(lambda: list(warm_up))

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
        languages = self._candidate_languages(options)
        threshold = (detection or TurnDetection()).threshold
        speech = await segments.find_speech(self._detector, samples, threshold)
        is_turn = len(samples) <= FULL_WINDOW_S * RATE_HZ
        patience_s = TURN_PATIENCE_S if is_turn else RECORDING_PATIENCE_S
        hypotheses: list[Hypothesis] = []
        for window in segments.pack_windows(segments.cut_segments(samples, speech)):
            steps = self._decode_window(window, languages, options.prompt)
            hypotheses += await self._run(steps, ticket.until(time.monotonic() + patience_s))
        bytes_by_language: Counter[str] = Counter()
        for each in hypotheses:
            bytes_by_language += {each.language: len(each.transcript.encode())}
        asked = languages[0] if options.language and len(languages) == 1 else None
        return Recognition(
            "".join(each.transcript for each in hypotheses).strip(),
            max(bytes_by_language, key=bytes_by_language.__getitem__, default=asked),
        )

    def _candidate_languages(self, options: Transcription) -> Sequence[str]:
        """`options.language` may list several, with commas. 'en-US' and 'EN' are both 'en'."""
        if not options.language:
            return self._decoder.languages
        codes = {tag: re.split("[-_]", tag.lower())[0] for tag in options.language.split(",")}
        for tag, code in codes.items():
            if code not in self._decoder.languages:
                message = f"The speech recogniser does not know the language {tag!r}."
                raise Refused("invalid_value", f"{message} Use an ISO 639-1 code.", "language")
        return list(codes.values())

    def _decode_window(
        self, window: list[Samples], languages: Sequence[str], prompt: str | None
    ) -> Steps[list[Hypothesis]]:
        samples = np.concatenate(window)
        fitting_s = -(-len(samples) // RATE_HZ) + WINDOW_MARGIN_S
        window_s = min(max(fitting_s, MIN_WINDOW_S), FULL_WINDOW_S)
        hypothesis = yield from self._decoder.decode(samples, window_s, languages, prompt)
        # The detector heard speech here, so a window that Whisper rates as noise is split first.
        needs_split = hypothesis.may_miscount or hypothesis.is_hallucinated
        if needs_split and (halves := segments.split_window(window)):
            if not hypothesis.is_hallucinated:
                languages = [hypothesis.language]  # detected more reliably on the whole window
            first = yield from self._decode_window(halves[0], languages, prompt)
            return first + (yield from self._decode_window(halves[1], languages, prompt))
        if window_s < FULL_WINDOW_S and not (hypothesis.is_reliable or hypothesis.is_hallucinated):
            hypothesis = yield from self._decoder.decode(samples, FULL_WINDOW_S, languages, prompt)
        return [hypothesis]

    async def _run(self, steps: Steps[list[Hypothesis]], ticket: Ticket) -> list[Hypothesis]:
        def run_slice() -> list[Hypothesis] | None:
            until_s = time.monotonic() + SLICE_S
            try:
                while time.monotonic() < until_s:
                    next(steps)
            except StopIteration as stop:
                return list(stop.value)
            return None

        result = None
        while result is None:
            result = await self._scheduler.call(run_slice, ticket)
            # Background windows keep their deadlines, and so finish one after another.
            if ticket.priority is Priority.SESSION:
                ticket = ticket.not_overdue()
        return result
