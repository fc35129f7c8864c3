"""The cascade's input side: finds a session's turns and transcribes them, whatever else runs."""

import asyncio
import logging
from dataclasses import dataclass, replace

import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.input_buffer import InputBuffer, InputPhase
from omni_duplex.core.items import MAX_ITEMS, Item, Message
from omni_duplex.core.outputs import SpeechBegan, SpeechEnded, Transcript, TranscriptFailed
from omni_duplex.core.pcm import INPUT_RATE_HZ, Samples
from omni_duplex.core.settings import Settings, Transcription, TurnDetection
from omni_duplex.engine.priority import SessionPriority
from omni_duplex.models.whisper import Transcriber
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.vad import FRAME_SAMPLES, VadStream, VoiceDetector

logger = logging.getLogger(__name__)

DRAFT_PAUSE_SAMPLES = 4 * FRAME_SAMPLES
MAX_DRAFT_SAMPLES = 15 * INPUT_RATE_HZ  # a longer turn would be read again at too many pauses
# What the smallest append and turn count as, so that the bound limits their number too.
MIN_APPEND_SAMPLES = INPUT_RATE_HZ // 100
MIN_TURN_SAMPLES = INPUT_RATE_HZ


@dataclass(frozen=True)
class InputModels:
    """What all sessions hear with."""

    detector: VoiceDetector
    transcriber: Transcriber


@dataclass(frozen=True)
class _Draft:
    """A transcription begun in a pause, which is the turn's own if the pause ends the turn."""

    samples: Samples
    end_sample: int
    text: asyncio.Task[str | None]


class InputPipeline:
    def __init__(
        self,
        ears: InputModels,
        outputs_queue: OutputQueue,
        precedence: SessionPriority,
        settings: Settings,
        max_pending_s: float,
    ) -> None:
        self.settings = settings
        self._ears = ears
        self._outputs = outputs_queue
        self._priority = precedence
        self._max_pending_samples = int(max_pending_s * INPUT_RATE_HZ)
        self._vad = VadStream(ears.detector)
        self._scanned = InputBuffer()  # follows the session's own, to draft from
        # Both queues are bounded by the samples counted here. None stands for a reset.
        self._appends: asyncio.Queue[tuple[Samples, TurnDetection | None] | None] = asyncio.Queue()
        self._turns: asyncio.Queue[tuple[str, Samples, _Draft | None]] = asyncio.Queue()
        self._unscanned_samples = self._untranscribed_samples = 0
        self._reset_is_last = True
        self._draft: _Draft | None = None  # of the utterance going on
        self._final_draft: _Draft | None = None  # of one that has ended and awaits its commit
        self._transcripts: dict[str, asyncio.Future[str | None]] = {}  # None: it failed
        self.tasks = [asyncio.create_task(job) for job in (self._scan(), self._transcribe())]

    def hear(self, samples: Samples) -> None:
        weight = max(len(samples), MIN_APPEND_SAMPLES)
        self._check_room(self._unscanned_samples + self._untranscribed_samples + weight)
        self._unscanned_samples += weight
        self._appends.put_nowait((samples, self.settings.turn_detection))
        self._reset_is_last = False

    def forget_utterance(self) -> None:
        if not self._reset_is_last:
            self._appends.put_nowait(None)
        self._reset_is_last = True

    def commit(self, clip_id: str, samples: Samples) -> None:
        weight = max(len(samples), MIN_TURN_SAMPLES)
        self._check_room(self._untranscribed_samples + weight)
        self._untranscribed_samples += weight
        draft = self._final_draft
        if draft and np.array_equal(samples[: len(draft.samples)], draft.samples):
            self._final_draft = None
        else:
            draft = None
        self._turns.put_nowait((clip_id, samples, draft))
        self._transcripts[clip_id] = asyncio.get_running_loop().create_future()
        if len(self._transcripts) > MAX_ITEMS:
            del self._transcripts[next(iter(self._transcripts))]

    async def with_transcript(self, item: Item) -> Item:
        """`item` once its words are known. Its text stays None if they could not be."""
        if isinstance(item, Message) and item.text is None and item.clip_id in self._transcripts:
            return replace(item, text=await asyncio.shield(self._transcripts[item.clip_id]))
        return item

    def _check_room(self, pending_samples: int) -> None:
        if pending_samples > self._max_pending_samples:
            raise Refused(
                "input_audio_buffer_full",
                f"At most {self._max_pending_samples / INPUT_RATE_HZ:g} s of audio may wait for "
                "the model. This audio was not added: send more slowly.",
                "audio",
            )

    async def _scan(self) -> None:
        try:
            while True:
                if (append := await self._appends.get()) is None:
                    self._vad.reset()
                    self._scanned.finish(self._scanned.end_sample)
                    self._drop_draft()
                    continue
                samples, detection = append
                for start in range(0, len(samples), INPUT_RATE_HZ):
                    await self._scan_block(samples[start : start + INPUT_RATE_HZ], detection)
                self._unscanned_samples -= max(len(samples), MIN_APPEND_SAMPLES)
                if self._appends.empty():
                    self._update_draft()
        finally:
            for draft in filter(None, (self._draft, self._final_draft)):
                draft.text.cancel()

    async def _scan_block(self, samples: Samples, detection: TurnDetection | None) -> None:
        self._scanned.append(samples)
        for output in (await self._vad.scan(samples, detection)).outputs:
            if isinstance(output, SpeechBegan):
                self._scanned.begin_speech(output.start_sample)
            elif isinstance(output, SpeechEnded):
                self._scanned.finish(output.end_sample)
                self._settle_draft(output.end_sample, detection or TurnDetection())
            elif detection is None:
                self._scanned.finish(output.sample)
            elif self._scanned.phase is InputPhase.QUIET:
                self._scanned.drop_before(output.sample - 2 * INPUT_RATE_HZ)
            await self._outputs.put(output)

    def _update_draft(self) -> None:
        """Use the silence that has to pass before a turn ends to transcribe the turn."""
        now, pause_samples = self._scanned.end_sample, self._vad.pause_samples
        if self._draft and self._draft.end_sample < now - pause_samples:
            self._drop_draft()  # the speaker went on
        worthwhile = (
            pause_samples >= DRAFT_PAUSE_SAMPLES and len(self._scanned) <= MAX_DRAFT_SAMPLES
        )
        if worthwhile and self._draft is None:
            samples = self._scanned.peek(now)
            self._draft = _Draft(samples, now, asyncio.create_task(self._read(samples)))

    def _settle_draft(self, end_sample: int, detection: TurnDetection) -> None:
        pause_start = end_sample - detection.silence_duration_ms * INPUT_RATE_HZ // 1000
        if self._draft and self._draft.end_sample >= pause_start:
            self._draft, self._final_draft = self._final_draft, self._draft
        self._drop_draft()

    def _drop_draft(self) -> None:
        if self._draft:
            self._draft.text.cancel()
        self._draft = None

    async def _transcribe(self) -> None:
        while True:
            clip_id, samples, draft = await self._turns.get()
            text = await (draft.text if draft else self._read(samples))
            self._untranscribed_samples -= max(len(samples), MIN_TURN_SAMPLES)
            await self._outputs.put(
                TranscriptFailed(clip_id, "Speech recognition failed; see the server's log.")
                if text is None
                else Transcript(clip_id, text)
            )
            if (waiting := self._transcripts.get(clip_id)) and not waiting.done():
                waiting.set_result(text)

    async def _read(self, samples: Samples) -> str | None:
        options = self.settings.transcription or Transcription()
        try:
            with self._priority.job():
                detection = self.settings.turn_detection
                return (await self._ears.transcriber.transcribe(samples, options, detection)).text
        except Exception:
            logger.exception("Speech recognition failed")
            return None
