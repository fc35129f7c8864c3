"""A session's input: buffered, scanned for speech and transcribed, whatever the model is doing.

It runs ahead of the model, so a slow step never delays a barge-in. Core's Session learns of speech
boundaries as positions, and commits by position: the audio itself stays here.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from omni_duplex.audio.resample import resample
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import MAX_ITEMS, Item, Message
from omni_duplex.core.model import SpeechToText
from omni_duplex.core.outputs import SpeechBegan, SpeechEnded, Transcript, TranscriptFailed
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority, SessionTickets, Ticket
from omni_duplex.core.settings import Settings, Transcription, TurnDetection
from omni_duplex.runtime import murmurs
from omni_duplex.runtime.audio_buffer import AudioBuffer
from omni_duplex.runtime.murmurs import AnswerState, HeldSpeech
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.tasks import Tasks
from omni_duplex.runtime.vad import VadStream, VoiceDetector

logger = logging.getLogger(__name__)

_DRAFT_PAUSE_S = 0.128
_LANGUAGE_TELLING_S = 2  # of audio; the language of a shorter clip is a guess
_MAX_DRAFT_S = 15  # a longer turn would be transcribed again at too many pauses
# What the smallest append and clip count as, so that the bound on audio limits their number too.
_MIN_APPEND_S, _MIN_CLIP_S = 0.01, 1


@dataclass(frozen=True)
class InputConfig:
    """What all of a model's sessions hear with."""

    rate_hz: int
    detector: VoiceDetector
    max_pending_s: float
    speech_to_text: SpeechToText | None = None
    # The model answers from transcripts, so they are always made, and urgently. Otherwise they are
    # background work, for clients that ask.
    needs_transcripts: bool = False
    makes_drafts: bool = True  # if it needs transcripts
    flags_speech: bool = True  # in frames; if not, the detector runs only for turn detection


class _Block(NamedTuple):
    samples: Samples
    detection: TurnDetection | None
    on_scanned: Callable[[bool], None] | None  # told whether it held speech


class _Draft(NamedTuple):
    """A transcription begun in a pause, which is the turn's own if the pause ends the turn."""

    start_sample: int
    end_sample: int
    text: asyncio.Task[str | None]


class _Clip(NamedTuple):
    id: str
    samples: Samples
    draft: _Draft | None
    finish: Callable[[str], str]  # from the words of `samples` to those of the whole turn


class InputPipeline:
    def __init__(
        self,
        config: InputConfig,
        settings: Settings,
        outputs: OutputQueue,
        tasks: Tasks,
        tickets: SessionTickets,
    ) -> None:
        self.settings = settings
        self.config = config
        self.answer = AnswerState()
        # Told a turn's words in the pause that may end it, and None if it does not.
        self.on_pause: Callable[[str | None], None] | None = None
        self._rate_hz = config.rate_hz
        self._outputs = outputs
        self._tasks = tasks
        self._tickets = tickets
        self._buffer = AudioBuffer()
        self._vad = VadStream(config.detector, config.rate_hz)
        # Both queues are bounded by the samples counted here. None stands for a reset.
        self._blocks: asyncio.Queue[_Block | None] = asyncio.Queue()
        self._clips: asyncio.Queue[_Clip] = asyncio.Queue()
        self._unscanned_samples = self._untranscribed_samples = 0
        self._reset_is_last = True
        self._scanned_samples = self._turn_start_sample = 0
        self._draft: _Draft | None = None  # of the utterance going on
        self._final_draft: _Draft | None = None  # of one that has ended and awaits its commit
        self._language: str | None = None  # of the last turn that was long enough to tell
        self._held: HeldSpeech | None = None
        self._transcripts: dict[str, asyncio.Future[str | None]] = {}  # None: it failed

    @property
    def open_turn(self) -> tuple[int, int] | None:
        """The scanned part of the turn that the next commit will take, once there is one."""
        start = max(self._turn_start_sample, self._buffer.start_sample)
        is_open = self._vad.is_in_utterance or not self.settings.turn_detection
        return (start, self._scanned_samples) if is_open else None

    @property
    def is_quiet(self) -> bool:
        return self._vad.is_quiet

    def read(self, start_sample: int, end_sample: int) -> Samples:
        return self._buffer.read(start_sample, end_sample)

    def start(self) -> None:
        self._tasks.spawn(self._scan_blocks())
        self._tasks.spawn(self._transcribe_clips())

    def check_room(self, samples: int, waiting_samples: int = 0) -> None:
        """Before `hear`. `waiting_samples` are those in the model's own queue."""
        self._check_pending(max(self._unscanned_samples, waiting_samples) + samples)

    def hear(self, samples: Samples, on_scanned: Callable[[bool], None] | None = None) -> None:
        self.store(samples)
        self.scan(samples, on_scanned)

    def store(self, samples: Samples) -> None:
        """The caller owes them to `scan`, before `forget_utterance` or new settings."""
        self._buffer.append(samples)

    def scan(self, samples: Samples, on_scanned: Callable[[bool], None] | None) -> None:
        """`on_scanned` is called once, for the whole of `samples` if that is a second at most."""
        is_scanning = self._unscanned_samples or self._held
        if not (self.config.flags_speech or self.settings.turn_detection or is_scanning):
            self._vad.skip(len(samples))
            self._scanned_samples += len(samples)
            if on_scanned:
                on_scanned(False)
            return
        for start in range(0, len(samples), self._rate_hz):
            block = samples[start : start + self._rate_hz]
            self._unscanned_samples += self._weight(block, _MIN_APPEND_S)
            self._blocks.put_nowait(_Block(block, self.settings.turn_detection, on_scanned))
            self._reset_is_last = False

    def discard(self, before_sample: int) -> None:
        self._buffer.drop_before(before_sample)

    def forget_utterance(self) -> None:
        if not self._reset_is_last:
            self._blocks.put_nowait(None)
        self._reset_is_last = True

    def commit(self, clip_id: str, start_sample: int, end_sample: int) -> None:
        if self._transcribes:
            draft = self._final_draft
            if draft and (draft.start_sample != start_sample or draft.end_sample > end_sample):
                draft = None
            self.add_clip(clip_id, self._buffer.read(start_sample, end_sample), draft)
            if draft:
                self._final_draft = None

    def add_clip(
        self,
        clip_id: str,
        samples: Samples,
        draft: _Draft | None = None,
        finish: Callable[[str], str] = str,
    ) -> None:
        if not self._transcribes:
            return
        weight = self._weight(samples, _MIN_CLIP_S)
        self._check_pending(self._untranscribed_samples + weight)
        self._untranscribed_samples += weight
        self._clips.put_nowait(_Clip(clip_id, samples, draft, finish))
        self._transcripts[clip_id] = asyncio.get_running_loop().create_future()
        if len(self._transcripts) > MAX_ITEMS:
            del self._transcripts[next(iter(self._transcripts))]

    async def with_transcript(self, item: Item) -> Item:
        """`item` once its words are known. Its text stays None if they could not be."""
        if isinstance(item, Message) and item.text is None and item.clip_id in self._transcripts:
            return replace(item, text=await asyncio.shield(self._transcripts[item.clip_id]))
        return item

    @property
    def _transcribes(self) -> bool:
        is_wanted = self.config.needs_transcripts or self.settings.transcription
        return bool(self.config.speech_to_text and is_wanted)

    @property
    def _makes_drafts(self) -> bool:
        return self.config.needs_transcripts and self.config.makes_drafts

    @property
    def _is_holding(self) -> bool:
        return bool(self._held and self._held.is_held)

    def _weight(self, samples: Samples, least_s: float) -> int:
        return max(len(samples), int(least_s * self._rate_hz))

    def _check_pending(self, samples: int) -> None:
        if samples > self.config.max_pending_s * self._rate_hz:
            raise Refused(
                "input_audio_buffer_full",
                f"At most {self.config.max_pending_s:g} s of audio may wait for the model. "
                "This audio was not added: send more slowly.",
                "audio",
            )

    async def _scan_blocks(self) -> None:
        try:
            while True:
                if block := await self._blocks.get():
                    await self._scan_block(block)
                else:
                    self._vad.reset()
                    self._turn_start_sample = self._scanned_samples
                    self._drop_draft()
                    self._forget_held()
                if self._blocks.empty() and (self._makes_drafts or self._is_holding):
                    self._update_draft()
                if self._held and self._held.is_held:
                    self._check_held(self._held)
        finally:
            self._forget_held()
            self.on_pause = None
            self._draft = self._final_draft = None  # a cancelled task's traceback leads back here

    async def _scan_block(self, block: _Block) -> None:
        scan = await self._vad.scan(block.samples, block.detection)
        self._scanned_samples += len(block.samples)
        if block.on_scanned:
            block.on_scanned(scan.has_speech)
        for output in scan.outputs:
            if isinstance(output, SpeechBegan):
                self._turn_start_sample = max(self._turn_start_sample, output.start_sample)
                if self._may_be_murmur(block.detection):
                    self._held = HeldSpeech(output, self._outputs.put_nowait)
                    continue
            elif isinstance(output, SpeechEnded):
                counts = await self._settle_held(output)
                self._turn_start_sample = output.end_sample
                self._settle_draft(output)
                if not counts:
                    continue
            await self._outputs.put(output)
        if not block.detection:
            self._forget_held()
        self._unscanned_samples -= self._weight(block.samples, _MIN_APPEND_S)

    def _may_be_murmur(self, detection: TurnDetection | None) -> bool:
        can_tell = detection and detection.ignores_murmurs and self.config.speech_to_text
        return bool(can_tell and self.answer.is_under_way)

    def _check_held(self, held: HeldSpeech) -> None:
        """Its pauses are checked by their drafts."""
        end, pause = self._scanned_samples, self._vad.pause_samples
        speech_s = (end - pause - held.since_sample) / self._rate_hz
        whole_s = (end - pause - held.began.detected_sample) / self._rate_hz
        is_long = speech_s > murmurs.LONGEST_S or whole_s > murmurs.LONGEST_NOISE_S
        if is_long or not self.answer.is_under_way:
            held.release()
        elif speech_s > murmurs.FIRST_CHECK_S and not (pause or held.was_checked):
            held.check(end, self._begin_draft(end).text)

    async def _settle_held(self, ended: SpeechEnded) -> bool:
        """Whether the utterance counts. One that the answer's end overtook does: a "yes" to it."""
        if (held := self._held) is None:
            return True
        if held.is_held:
            if not (self._draft and _covers(self._draft, ended)):
                self._drop_draft()
                self._draft = self._begin_draft(ended.end_sample)
            await asyncio.wait([self._draft.text])
            held.judge(self._draft.end_sample, self._draft.text)
            if not self.answer.is_under_way:
                held.release()
        counts = not held.is_held
        self._forget_held()
        return counts

    def _forget_held(self) -> None:
        if self._held:
            self._held.is_held = False  # so that a late transcript tells nobody
        self._held = None

    def _update_draft(self) -> None:
        """Use the silence that has to pass before a turn ends to transcribe the turn."""
        start, end, pause = self._turn_start_sample, self._scanned_samples, self._vad.pause_samples
        if self._draft and self._draft.end_sample < end - pause:
            self._drop_draft()  # the speaker went on
        is_short = end - start <= _MAX_DRAFT_S * self._rate_hz
        if pause >= _DRAFT_PAUSE_S * self._rate_hz and is_short and self._draft is None:
            self._draft = self._begin_draft(end)
            self._draft.text.add_done_callback(self._tell_pause)
            if self._held:
                self._held.check(end, self._draft.text)

    def _tell_pause(self, text: asyncio.Task[str | None]) -> None:
        is_current = self._draft and self._draft.text is text and not text.cancelled()
        if self.on_pause and is_current and not self._is_holding:
            self.on_pause(text.result())

    def _begin_draft(self, end_sample: int) -> _Draft:
        start = max(self._turn_start_sample, self._buffer.start_sample)
        text = self.transcribe(self._buffer.read(start, end_sample))
        return _Draft(start, end_sample, self._tasks.spawn(text))

    def _settle_draft(self, ended: SpeechEnded) -> None:
        if self._draft and _covers(self._draft, ended):
            if self._final_draft:
                self._final_draft.text.cancel()
            self._draft, self._final_draft = None, self._draft
        self._drop_draft()

    def _drop_draft(self) -> None:
        if self._draft:
            self._draft.text.cancel()
            if self.on_pause:
                self.on_pause(None)
        self._draft = None

    async def _transcribe_clips(self) -> None:
        while True:
            clip_id, samples, draft, finish = await self._clips.get()
            is_urgent = self.config.needs_transcripts
            text = await (draft.text if draft else self.transcribe(samples, is_urgent))
            text = None if text is None else finish(text)
            self._untranscribed_samples -= self._weight(samples, _MIN_CLIP_S)
            await self._outputs.put(
                TranscriptFailed(clip_id, "Speech recognition failed; see the server's log.")
                if text is None
                else Transcript(clip_id, text)
            )
            if waiting := self._transcripts.get(clip_id):
                waiting.set_result(text)

    async def transcribe(self, samples: Samples, is_urgent: bool = True) -> str | None:
        """None if it failed."""
        model, settings = self.config.speech_to_text, self.settings
        assert model is not None
        ticket = self._tickets.issue() if is_urgent else Ticket.issue(Priority.BACKGROUND)
        if self._makes_drafts:  # an answer waits for it, and goes before speech that is in hand
            ticket = ticket.until(time.monotonic())
        try:
            if model.rate_hz != self._rate_hz:
                samples = await asyncio.to_thread(resample, samples, self._rate_hz, model.rate_hz)
            options = settings.transcription or Transcription()
            if self._is_holding:
                options = murmurs.with_hints(options, self._language)
            heard = await model.transcribe(samples, options, ticket, settings.turn_detection)
            if heard.text and len(samples) >= _LANGUAGE_TELLING_S * model.rate_hz:
                self._language = heard.language
            return heard.text
        except Exception:
            logger.exception("Speech recognition failed")
            return None


def _covers(draft: _Draft, ended: SpeechEnded) -> bool:
    return draft.end_sample >= ended.end_sample - ended.pause_samples
