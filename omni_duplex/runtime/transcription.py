"""Sessions that only transcribe: the input pipeline alone, with words sent as they are spoken.

The open turn is transcribed again for each second of speech. A word is sent once two transcripts
in a row agree on it, and is never taken back: later transcripts only add what follows it.
"""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Capabilities, Heard, ResponseRequest, SpeechToText
from omni_duplex.core.outputs import TranscriptDelta
from omni_duplex.core.pcm import Samples
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Settings
from omni_duplex.runtime.conversation import BaseConversation
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.resources import Resources

_STEP_S = 1
# Each step costs by the length of its window. So a window ends in the first pause after so long,
# or else at the most that Whisper takes at once.
_WINDOW_S, _LONGEST_WINDOW_S = 10, 28
_WORD = re.compile(r"\s*(?:[\u2e80-\ud7ff]|[^\s\u2e80-\ud7ff]+)")  # or one CJK character


def _bare(words: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", word.casefold()) for word in words]


def words_after(sent: Sequence[str], words: Sequence[str]) -> Sequence[str]:
    """Those of a new transcript that follow what was sent, which it may spell in another way."""
    *matches, _ = SequenceMatcher(None, _bare(sent), _bare(words), False).get_matching_blocks()
    # Past the last match, each sent word stands for one new word.
    in_sent, in_words, _ = matches[-1] if matches else (0, 0, 0)
    return words[in_words + len(sent) - in_sent :]


@dataclass
class _Turn:
    """What has been sent of one turn."""

    outputs: OutputQueue
    start_sample: int
    window_start_sample: int = 0
    heard_sample: int = 0  # the end of the last transcript's audio
    text: str = ""
    sent: list[str] = field(default_factory=list)  # of the present window
    unconfirmed: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.window_start_sample = self.heard_sample = self.start_sample

    def add_transcript(self, text: str, is_final: bool) -> None:
        words = words_after(self.sent, _WORD.findall(text))
        pairs = zip(_bare(words), _bare(self.unconfirmed), strict=False)
        agreed = next((at for at, (new, old) in enumerate(pairs) if new != old), None)
        if agreed is None:  # the last word may be cut short, and its full stop made up
            agreed = max(min(len(words) - 1, len(self.unconfirmed)), 0)
        count = len(words) if is_final else agreed
        if delta := "".join(words[:count]):
            is_spaced = self.text and not self.sent and re.match(r"[^\u2e80-\ud7ff]", delta)
            delta = " " + delta if is_spaced else delta if self.text else delta.lstrip()
            self.text += delta
            self.outputs.put_nowait(TranscriptDelta(self.heard_sample, delta))
        self.sent = [] if is_final else [*self.sent, *words[:count]]
        self.unconfirmed = words[count:]

    def finish(self, text: str) -> str:
        self.add_transcript(text, is_final=True)
        return self.text


class TranscriptionConversation(BaseConversation):
    def __init__(self, config: InputConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self._turn: _Turn | None = None
        self._has_new_speech = asyncio.Event()
        self._step: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await super().start()
        self.tasks.spawn(self._follow())

    def hear(self, heard: Heard) -> None:
        self.input.check_room(len(heard.samples))
        self.input.hear(heard.samples, self._note_scan)

    def discard(self, before_sample: int) -> None:
        super().discard(before_sample)
        if self._turn and self._turn.start_sample < before_sample:
            self._forget_turn()

    def commit(self, clip_id: str, start_sample: int, end_sample: int) -> None:
        turn = self._turn
        if turn is None or turn.start_sample >= end_sample:  # the detector is a turn ahead
            turn = _Turn(self.outputs, start_sample)
        samples = self.input.read(turn.window_start_sample, end_sample)
        self.input.add_clip(clip_id, samples, finish=turn.finish)
        turn.heard_sample = end_sample
        if turn is self._turn:
            self._forget_turn()

    def add_clip(self, clip_id: str, samples: Samples) -> None:
        raise Refused("unsupported_content_type", "Append audio to the input buffer.", "item")

    def respond(self, request: ResponseRequest) -> None:
        raise Refused("unsupported_event", "A transcription session makes no responses.", "type")

    async def close(self) -> None:
        self._step = None  # its traceback leads back here
        await super().close()

    def _note_scan(self, has_speech: bool) -> None:
        if has_speech or self._turn:
            self._has_new_speech.set()

    def _forget_turn(self) -> None:
        self._turn = None
        if self._step:
            self._step.cancel()

    async def _follow(self) -> None:
        while await self._has_new_speech.wait():
            self._has_new_speech.clear()
            await self.outputs.wait_for_room()
            if not (span := self.input.open_turn):
                continue
            start, end = span
            turn = self._turn = self._turn or _Turn(self.outputs, start)
            is_this_turn = turn.start_sample >= start  # and not one that awaits its commit
            if is_this_turn and end - turn.heard_sample >= _STEP_S * self.rate_hz:
                self._step = self.tasks.spawn(self._transcribe(turn, end))
                await asyncio.wait([self._step])

    async def _transcribe(self, turn: _Turn, end_sample: int) -> None:
        start = turn.window_start_sample
        limit_s = _WINDOW_S if self.input.is_quiet else _LONGEST_WINDOW_S
        is_final = end_sample - start >= limit_s * self.rate_hz
        end_sample = min(end_sample, start + _LONGEST_WINDOW_S * self.rate_hz)
        text = await self.input.transcribe(self.input.read(start, end_sample))
        turn.heard_sample = end_sample
        if text is not None:
            turn.add_transcript(text, is_final)
            turn.window_start_sample = end_sample if is_final else start


class TranscriptionSessions:
    """Opens them as a `Conversations` facet would. They hold only audio, so it has no limit."""

    capabilities = Capabilities(transcribes=True)
    frame_s: float | None = None
    session_options: type[Schema] = Schema
    max_sessions = 0

    def __init__(self, model: SpeechToText, resources: Resources, max_pending_s: float) -> None:
        self.rate_hz = model.rate_hz
        self._input = InputConfig(
            model.rate_hz, resources.detector, max_pending_s, model, True, makes_drafts=False
        )

    async def open(self, settings: Settings) -> TranscriptionConversation:
        opened = TranscriptionConversation(self._input, settings)
        await opened.start()
        return opened
