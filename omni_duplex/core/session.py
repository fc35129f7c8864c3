"""A realtime session as a state machine without I/O.

The client's commands are method calls and the model's outputs go to `observe`; each returns the
events to send. A command that raises `Refused` has changed nothing. Input (`InputSpan`) and
responses (`ResponsePhase`) are separate machines, since both sides can talk at once. Time is
samples received, never the clock.

Every response starts here: one that the client asks for, the answer to a detected turn or to seeded
text, and a turn that a duplex model has begun, which is accepted only if none is active.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, runtime_checkable

from omni_duplex.core import events, outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.events import Event, Response
from omni_duplex.core.input_span import InputPhase, InputSpan
from omni_duplex.core.items import MAX_CHARACTERS, History, Item, Message, count_characters, new_id
from omni_duplex.core.model import Conversation, Heard, ResponseRequest
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.phases import Phases
from omni_duplex.core.response import RESPONSE_TRANSITIONS, OpenResponse, ResponsePhase
from omni_duplex.core.seed import Seed
from omni_duplex.core.settings import ReadAloud, Settings

MAX_OUT_OF_BAND_RESPONSES = 16
# Audio that nobody took for speech stays this long, in case the client commits it anyway.
KEPT_QUIET_S = 10
_PAUSE_S = 1  # without a word, after which an endless response no longer counts as speech
_AFTER_SILENCE = "(The user has said nothing for a while. Briefly ask if they are still there.)"


@runtime_checkable
class Anticipating(Protocol):
    """A `Conversation` that begins answers before they are asked for."""

    def follow(self, history: History) -> None:
        """It may read the session's items at any time."""


class Session:
    def __init__(
        self, conversation: Conversation, settings: Settings, max_input_s: float = 360
    ) -> None:
        self.settings = settings
        self.rate_hz = conversation.rate_hz
        self._conversation = conversation
        self._max_input_s = max_input_s
        self._history = History()
        if isinstance(conversation, Anticipating):
            conversation.follow(self._history)
        self._input = InputSpan(conversation)
        self._responses: dict[str, OpenResponse] = {}
        self._phases = Phases(RESPONSE_TRANSITIONS, ResponsePhase.NONE)
        self._latest_id: str | None = None  # of the responses that write to the conversation
        self._owed_settings: Settings | None = None  # of the owed answer, if not the session's
        self._seed = self._seed_of(settings)
        self._answered_if_words: set[str] = set()  # committed clips that await their transcript
        self._idle_from_sample = 0  # of the input: where the last turn ended, or will have played
        self._last_text_sample = 0  # of the input: where the model last said a word

    @property
    def is_responding(self) -> bool:
        return bool(self._responses)

    @property
    def is_speaking(self) -> bool:
        """In a response, or if that never ends, in a part of it that has words."""
        is_paused = self._input.end_sample - self._last_text_sample > _PAUSE_S * self.rate_hz
        return self.is_responding and not (self.settings.duplex.is_continuous and is_paused)

    @property
    def has_begun(self) -> bool:
        return bool(self._input.end_sample or self._latest_id)

    @property
    def active_response_id(self) -> str | None:
        """The response that is writing to the conversation; there is at most one."""
        return self._latest_id if self._latest_id in self._responses else None

    @property
    def buffered_input_samples(self) -> int:
        return len(self._input)

    def configure(self, settings: Settings) -> None:
        is_reseeded = settings.opening != self.settings.opening
        if self.has_begun and is_reseeded and not self._conversation.is_duplex:
            message = "Seeded text cannot change once the conversation has begun."
            raise Refused("invalid_value", message, "session.initial_user_text")
        self._conversation.configure(settings)
        if settings.turn_detection != self.settings.turn_detection:
            self._end_idleness()
        self.settings = settings
        if not self.has_begun:
            self._seed = self._seed_of(settings)

    def append_audio(self, heard: Heard) -> list[Event]:
        # A model that decides by itself has used the audio already; a commit only marks a turn.
        streaming = self.settings.duplex.model_decides and self.settings.turn_detection is None
        buffered_s = (len(self._input) + len(heard.samples)) / self.rate_hz
        if not streaming and buffered_s > self._max_input_s:
            raise Refused(
                "input_audio_buffer_full",
                f"The input buffer holds at most {self._max_input_s:g} s. "
                "This audio was not added: commit, clear or send more slowly.",
                "audio",
            )
        self._conversation.hear(heard)
        self._input.end_sample += len(heard.samples)
        if streaming:
            self._input.drop_before(self._input.end_sample - 3 * KEPT_QUIET_S * self.rate_hz)
        is_due = self._seed.is_due(self._input.end_sample, heard.force_listen)
        return self._answer(items=()) if is_due and not self.active_response_id else []

    def commit_audio(self, answer_if_words: bool = False) -> list[Event]:
        if not len(self._input):
            raise Refused("input_audio_buffer_commit_empty", "The input audio buffer is empty.")
        clip_id = self._input.item_id
        told = self._commit(self._input.end_sample)
        self._conversation.flush()
        if answer_if_words:
            self._answered_if_words.add(clip_id)
        return told

    def clear_audio(self) -> None:
        self._conversation.clear()
        self._input.finish(self._input.end_sample)

    def create_item(
        self, item: Item, previous_item_id: str | None = None, audio: Samples | None = None
    ) -> list[Event]:
        """Add a client's item. `audio` is the clip of a user message that has one."""
        self._history.check_insert(item, previous_item_id)
        if any(each.item and each.item.id == item.id for each in self._responses.values()):
            message = f"A response is still writing the item with id {item.id!r}."
            raise Refused("item_create_duplicate_item_id", message, "item.id")
        clip_id = new_id("clip")
        if audio is not None and isinstance(item, Message):
            item = replace(item, clip_id=clip_id)
        self._conversation.tell(item)
        if audio is not None:
            self._conversation.add_clip(clip_id, audio)
        self._history.insert(item, previous_item_id)
        return [events.ItemAdded(item, self._history.previous_id(item.id))]

    def retrieve_item(self, item_id: str) -> Item:
        return self._history.get(item_id, "item_retrieve_invalid_item_id")

    def delete_item(self, item_id: str) -> None:
        self._history.delete(item_id)

    def truncate_item(self, item_id: str, audio_end_ms: int) -> list[Event]:
        """Cut an assistant item to what was played. One still being spoken is cancelled first."""
        item = self._history.get(item_id, "item_truncate_invalid_item_id")
        if not (isinstance(item, Message) and item.role == "assistant" and item.is_audio):
            raise Refused(
                "unsupported_content_type", "Only assistant audio can be truncated.", "item_id"
            )
        length_ms = -(-item.audio_samples * 1000 // OUTPUT_RATE_HZ)
        if audio_end_ms > length_ms:
            raise Refused(
                "invalid_value",
                f"audio_end_ms is {audio_end_ms}, but the item has only {length_ms} ms of audio.",
                "audio_end_ms",
            )
        speaking = item.status == "in_progress"
        end_sample = min(audio_end_ms * OUTPUT_RATE_HZ // 1000, item.audio_samples)
        told = self._interrupt(Ending.CLIENT_CANCELLED) if speaking else []
        status = "incomplete" if speaking else item.status
        self._idle_from_sample = self._input.end_sample
        if not speaking and self._latest_id and not self.active_response_id:
            self._conversation.cancel(self._latest_id)  # it is made, and now no longer playing
        self._history.update(replace(item.truncated(end_sample), status=status))
        return told

    def create_response(
        self,
        settings: Settings | None = None,
        metadata: Mapping[str, str] | None = None,
        items: tuple[Item, ...] | None = None,
        out_of_band: bool = False,
        to_read: ReadAloud | None = None,
    ) -> list[Event]:
        """Ask for a response to `items`, or to the conversation when that is None."""
        if not out_of_band and (active := self.active_response_id):
            raise Refused(
                "conversation_already_has_active_response",
                f"The conversation already has an active response: {active}.",
            )
        if out_of_band and len(self._responses) >= MAX_OUT_OF_BAND_RESPONSES:
            raise Refused(
                "too_many_active_responses",
                f"At most {MAX_OUT_OF_BAND_RESPONSES} responses can be in progress at once.",
            )
        if items and (characters := sum(map(count_characters, items))) > MAX_CHARACTERS:
            raise Refused(
                "context_length_exceeded",
                f"response.input has {characters} characters in all; the limit is "
                f"{MAX_CHARACTERS}.",
                "response.input",
            )
        response = Response(new_id("resp"), settings or self.settings, metadata, out_of_band)
        context = self._history.snapshot() if items is None else items
        seed = self._seed
        if not out_of_band:
            to_read = seed.to_read if seed.is_owed and not context else None
            context = (*seed.items, *context)
        self._conversation.respond(
            ResponseRequest(response.id, response.settings, context, out_of_band, to_read)
        )
        if not out_of_band:
            seed.is_owed &= not (to_read or seed.items)
            self._answered_if_words.clear()
        return self._begin(response)

    def respond_unless_busy(self) -> list[Event]:
        return [] if self.active_response_id else self.create_response()

    def respond_when_free(self, settings: Settings) -> list[Event]:
        """Respond after the active response. While the user speaks, their turn's answer will do."""
        if self._input.phase is InputPhase.SPEAKING:
            return []
        self._phases.advance("turn_ends")
        self._owed_settings = settings
        return self._answer_if_owed()

    def cancel_response(self, response_id: str | None = None) -> list[Event]:
        if self._phases.now is ResponsePhase.INTERRUPTED and response_id in (
            None,
            "",
            self._latest_id,
        ):
            return []
        response_id = response_id or self.active_response_id or next(iter(self._responses), None)
        if response_id is None or response_id not in self._responses:
            # LiveKit takes this for an error unless it begins with these two words.
            message = "Cancellation failed: no such response is in progress."
            raise Refused("response_cancel_not_active", message)
        return self._stop(Ended(response_id, Ending.CLIENT_CANCELLED))

    def end_responses(self, ending: Ending, error: str | None = None) -> list[Event]:
        """End everything in progress, as before the session closes."""
        outcomes = [Ended(id_, ending, error) for id_ in self._responses]
        return [event for outcome in outcomes for event in self._stop(outcome)]

    def observe(self, output: outputs.Output) -> list[Event]:
        match output:
            case outputs.SpeechBegan():
                return self._on_speech_began(output)
            case outputs.SpeechEnded():
                return self._on_speech_ended(output)
            case outputs.Scanned():
                return self._on_scanned(output.sample)
            case outputs.TranscriptDelta(end_sample, text):
                item_id = self._input.item_before(end_sample)
                return [events.InputTranscriptDelta(item_id, text)] if item_id else []
            case outputs.Transcript() | outputs.TranscriptFailed():
                return self._on_transcript(output) + self._answer_if_words(output)
            case outputs.UnitEnded() | outputs.InputRejected():
                return [output]
            case outputs.FirstToken():
                return []
            case outputs.Started():
                if self.active_response_id:
                    self._conversation.cancel(output.response_id)
                    return []
                return self._begin(Response(output.response_id, self.settings))
        # The one place where the output of a cancelled response is dropped.
        if output.response_id not in self._responses:
            return []
        self._end_idleness(len(output.samples) if isinstance(output, outputs.Audio) else 0)
        if isinstance(output, outputs.Text):
            self._last_text_sample = self._input.end_sample
        if isinstance(output, Ended):
            return self._finish(output, "end") + self._answer_if_owed()
        return self._responses[output.response_id].add(output)

    def _end_idleness(self, output_samples: int = 0) -> None:
        """The listener is taken to play audio as it arrives."""
        self._idle_from_sample = max(self._idle_from_sample, self._input.end_sample)
        self._idle_from_sample += output_samples * self.rate_hz // OUTPUT_RATE_HZ

    def _on_scanned(self, sample: int) -> list[Event]:
        detection = self.settings.turn_detection
        if detection is None or self._input.phase is InputPhase.SPEAKING:
            return []
        self._input.drop_before(sample - KEPT_QUIET_S * self.rate_hz)
        idle_ms = self._ms(sample - self._idle_from_sample)
        if self.is_responding or idle_ms < (detection.idle_timeout_ms or math.inf):
            return []
        times_ms = self._ms(self._idle_from_sample), self._ms(sample)
        told: list[Event] = [events.TimeoutTriggered(self._input.item_id, *times_ms)]
        self._input.drop_before(self._idle_from_sample)
        told += self._commit_detected(sample)
        if detection.create_response:
            silence = Message(new_id("item"), "user", _AFTER_SILENCE)
            told += self._answer(items=(*self._history.snapshot(), silence))
        return told

    def _on_speech_began(self, began: outputs.SpeechBegan) -> list[Event]:
        detection = self.settings.turn_detection
        # The detector runs behind the client, which may have committed that audio meanwhile.
        if detection is None or began.detected_sample <= self._input.start_sample:
            return []
        self._input.begin_speech(began.start_sample)
        self._idle_from_sample = began.detected_sample  # what was still to play is not waited for
        if self._phases.allows("user_speaks"):
            self._phases.advance("user_speaks")
        told: list[Event] = [
            events.SpeechStarted(self._input.item_id, self._ms(self._input.start_sample))
        ]
        if detection.interrupt_response:
            told += self._interrupt(Ending.TURN_DETECTED)
        return told

    def _on_speech_ended(self, ended: outputs.SpeechEnded) -> list[Event]:
        detection = self.settings.turn_detection
        if detection is None or self._input.phase is InputPhase.QUIET:
            return []
        told: list[Event] = [events.SpeechStopped(self._input.item_id, self._ms(ended.end_sample))]
        told += self._commit_detected(ended.end_sample)
        if isinstance(told[-1], events.TranscriptFailed):
            return told
        if detection.create_response and not self.settings.duplex.model_decides:
            self._phases.advance("turn_ends")
            self._owed_settings = None
        return told + self._answer_if_owed()

    def _on_transcript(
        self, transcript: outputs.Transcript | outputs.TranscriptFailed
    ) -> list[Event]:
        if (item := self._history.with_clip(transcript.clip_id)) is None:
            return []
        if isinstance(transcript, outputs.TranscriptFailed):
            failed = events.TranscriptFailed(item.id, transcript.message)
            return [failed] if self.settings.transcription else []
        self._history.update(replace(item, text=transcript.text))
        if self.settings.transcription is None:
            return []
        duration_s = item.audio_samples / self.rate_hz
        return [events.InputTranscribed(item.id, transcript.text, duration_s)]

    def _commit_detected(self, end_sample: int) -> list[Event]:
        """No client event to answer with an error, so a refusal is a failed transcript."""
        self._end_idleness()
        try:
            return self._commit(end_sample)
        except Refused as refusal:
            failed = events.TranscriptFailed(self._input.item_id, refusal.message)
            self._input.finish(end_sample)
            return [failed]

    def _commit(self, end_sample: int) -> list[Event]:
        item_id, start_sample = self._input.item_id, self._input.start_sample
        length = max(end_sample - start_sample, 0)
        # The item's id is random, so it can name the clip too.
        item = Message(item_id, "user", None, True, audio_samples=length, clip_id=item_id)
        self._conversation.commit(item_id, start_sample, start_sample + length)
        self._input.commit(end_sample)
        self._end_idleness()
        self._history.insert(item)
        previous_id = self._history.previous_id(item.id)
        return [events.InputCommitted(item.id, previous_id), events.ItemAdded(item, previous_id)]

    def _answer_if_owed(self) -> list[Event]:
        is_owed = self._phases.now is ResponsePhase.OWED
        return self._answer(settings=self._owed_settings) if is_owed else []

    def _answer_if_words(
        self, output: outputs.Transcript | outputs.TranscriptFailed
    ) -> list[Event]:
        was_awaited = output.clip_id in self._answered_if_words
        self._answered_if_words.discard(output.clip_id)
        has_words = isinstance(output, outputs.Transcript) and output.text.strip()
        return self._answer() if was_awaited and has_words and not self.active_response_id else []

    def _answer(
        self, items: tuple[Item, ...] | None = None, settings: Settings | None = None
    ) -> list[Event]:
        try:
            return self.create_response(settings, items=items)
        except Refused as refusal:
            # No client event to answer with an error, so the response itself reports it.
            self._seed.is_owed = False
            response = Response(new_id("resp"), self.settings)
            return self._begin(response) + self._stop(
                Ended(response.id, Ending.FAILED, refusal.message)
            )

    def _begin(self, response: Response) -> list[Event]:
        self._responses[response.id] = OpenResponse(response, self._history)
        if not response.out_of_band:
            self._phases.advance("begin")
            self._latest_id = response.id
        elif self._phases.allows("begin_out_of_band"):
            self._phases.advance("begin_out_of_band")
        return [events.ResponseCreated(response)]

    def _interrupt(self, ending: Ending) -> list[Event]:
        active = self.active_response_id
        return self._stop(Ended(active, ending), "interrupt") if active else []

    def _stop(self, outcome: Ended, cause: str = "cancel") -> list[Event]:
        self._conversation.cancel(outcome.response_id)
        return self._finish(outcome, cause)

    def _finish(self, outcome: Ended, cause: str) -> list[Event]:
        if outcome.response_id == self._latest_id:
            self._phases.advance(cause)
        return self._responses.pop(outcome.response_id).finish(outcome)

    def _seed_of(self, settings: Settings) -> Seed:
        is_mine = not self._conversation.is_duplex
        return Seed(settings if is_mine else replace(settings, opening=None), self.rate_hz)

    def _ms(self, sample: int) -> int:
        return sample * 1000 // self.rate_hz
