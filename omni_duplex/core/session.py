"""A realtime session as a state machine without I/O.

The client's commands are method calls and the model's outputs go to `observe`; each returns the
events to send. A command that raises `Refused` has changed nothing. Input (`InputBuffer`) and
responses (`OpenResponse`) are separate machines, since both sides can talk at once. Time is
samples received, never the clock.
"""

from collections.abc import Mapping
from dataclasses import replace

from omni_duplex.core import events, outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.events import Event, Response
from omni_duplex.core.input_buffer import InputBuffer, InputPhase
from omni_duplex.core.items import MAX_CHARACTERS, History, Item, Message, count_characters, new_id
from omni_duplex.core.model import Conversation, Heard, ResponseRequest
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.pcm import INPUT_RATE_HZ, OUTPUT_RATE_HZ, Samples
from omni_duplex.core.response import OpenResponse
from omni_duplex.core.settings import ReadAloud, Settings

MAX_OUT_OF_BAND_RESPONSES = 16
# Audio that nobody took for speech stays this long, in case the client commits it anyway.
KEPT_QUIET_SAMPLES = 10 * INPUT_RATE_HZ


def _ms(sample: int) -> int:
    return sample * 1000 // INPUT_RATE_HZ


class Session:
    def __init__(
        self, conversation: Conversation, settings: Settings, max_input_s: float = 360
    ) -> None:
        self.settings = settings
        self._conversation = conversation
        self._max_input_samples = int(max_input_s * INPUT_RATE_HZ)
        self._history = History()
        self._input = InputBuffer()
        self._responses: dict[str, OpenResponse] = {}
        self._answer_owed = False  # a detected turn ended while a response was still playing
        self._interrupted_id: str | None = None  # the client's own cancels may be on their way

    @property
    def is_responding(self) -> bool:
        return bool(self._responses)

    @property
    def active_response_id(self) -> str | None:
        """The response that is writing to the conversation; there is at most one."""
        in_band = (id_ for id_, each in self._responses.items() if not each.response.out_of_band)
        return next(in_band, None)

    @property
    def buffered_input_samples(self) -> int:
        return len(self._input)

    def configure(self, settings: Settings) -> None:
        self._conversation.configure(settings)
        self.settings = settings

    def append_audio(self, heard: Heard) -> None:
        # A model that decides by itself has used the audio already; a commit only marks a turn.
        streaming = self.settings.duplex.model_decides and self.settings.turn_detection is None
        if not streaming and len(self._input) + len(heard.samples) > self._max_input_samples:
            raise Refused(
                "input_audio_buffer_full",
                f"The input buffer holds at most {self._max_input_samples // INPUT_RATE_HZ} s. "
                "This audio was not added: commit, clear or send more slowly.",
                "audio",
            )
        self._conversation.hear(heard)
        self._input.append(heard.samples)
        if streaming:
            self._input.drop_before(self._input.end_sample - 3 * KEPT_QUIET_SAMPLES)

    def commit_audio(self) -> list[Event]:
        if not len(self._input):
            raise Refused("input_audio_buffer_commit_empty", "The input audio buffer is empty.")
        told = self._commit(self._input.end_sample)
        self._conversation.flush()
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
            self._conversation.commit(clip_id, audio)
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
        self._conversation.respond(
            ResponseRequest(response.id, response.settings, context, out_of_band, to_read)
        )
        return self._begin(response)

    def cancel_response(self, response_id: str | None = None) -> list[Event]:
        if self._interrupted_id and (not response_id or response_id == self._interrupted_id):
            return []
        response_id = response_id or self.active_response_id or next(iter(self._responses), None)
        if response_id is None or response_id not in self._responses:
            # LiveKit takes this for an error unless it begins with these two words.
            message = "Cancellation failed: no such response is in progress."
            raise Refused("response_cancel_not_active", message)
        self._answer_owed = False
        return self._stop(Ended(response_id, Ending.CLIENT_CANCELLED))

    def end_responses(self, ending: Ending, error: str | None = None) -> list[Event]:
        """End everything in progress, as before the session closes."""
        self._answer_owed = False
        outcomes = [Ended(id_, ending, error) for id_ in self._responses]
        return [event for outcome in outcomes for event in self._stop(outcome)]

    def observe(self, output: outputs.Output) -> list[Event]:
        match output:
            case outputs.SpeechBegan():
                return self._on_speech_began(output)
            case outputs.SpeechEnded():
                return self._on_speech_ended(output)
            case outputs.Scanned():
                if self.settings.turn_detection and self._input.phase is InputPhase.QUIET:
                    self._input.drop_before(output.sample - KEPT_QUIET_SAMPLES)
                return []
            case outputs.Transcript() | outputs.TranscriptFailed():
                return self._on_transcript(output)
            case outputs.UnitEnded() | outputs.InputRejected():
                return [output]
            case outputs.Started():
                if self.active_response_id:
                    self._conversation.cancel(output.response_id)
                    return []
                return self._begin(Response(output.response_id, self.settings))
        # The one place where the output of a cancelled response is dropped.
        if output.response_id not in self._responses:
            return []
        if isinstance(output, Ended):
            return self._responses.pop(output.response_id).finish(output) + self._answer_if_owed()
        return self._responses[output.response_id].add(output)

    def _on_speech_began(self, began: outputs.SpeechBegan) -> list[Event]:
        detection = self.settings.turn_detection
        # The detector runs behind the client, which may have committed that audio meanwhile.
        if detection is None or began.detected_sample <= self._input.start_sample:
            return []
        self._input.begin_speech(began.start_sample)
        self._answer_owed = False
        told: list[Event] = [
            events.SpeechStarted(self._input.item_id, _ms(self._input.start_sample))
        ]
        if detection.interrupt_response:
            told += self._interrupt(Ending.TURN_DETECTED)
        return told

    def _on_speech_ended(self, ended: outputs.SpeechEnded) -> list[Event]:
        detection = self.settings.turn_detection
        if detection is None or self._input.phase is InputPhase.QUIET:
            return []
        told: list[Event] = [events.SpeechStopped(self._input.item_id, _ms(ended.end_sample))]
        try:
            told += self._commit(ended.end_sample)
        except Refused as refusal:
            told.append(events.TranscriptFailed(self._input.item_id, refusal.message))
            self._input.finish(ended.end_sample)
            return told
        self._answer_owed = detection.create_response and not self.settings.duplex.model_decides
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
        duration_s = item.audio_samples / INPUT_RATE_HZ
        return [events.InputTranscribed(item.id, transcript.text, duration_s)]

    def _commit(self, end_sample: int) -> list[Event]:
        samples = self._input.peek(end_sample)
        item_id = self._input.item_id  # random, so it can name the clip too
        item = Message(item_id, "user", None, True, audio_samples=len(samples), clip_id=item_id)
        self._conversation.commit(item.id, samples)
        self._input.finish(end_sample)
        self._history.insert(item)
        previous_id = self._history.previous_id(item.id)
        return [events.InputCommitted(item.id, previous_id), events.ItemAdded(item, previous_id)]

    def _answer_if_owed(self) -> list[Event]:
        if not self._answer_owed or self.active_response_id:
            return []
        self._answer_owed = False
        try:
            return self.create_response()
        except Refused as refusal:
            # No client event to answer with an error, so the response itself reports it.
            response = Response(new_id("resp"), self.settings)
            return self._begin(response) + self._stop(
                Ended(response.id, Ending.FAILED, refusal.message)
            )

    def _begin(self, response: Response) -> list[Event]:
        self._responses[response.id] = OpenResponse(response, self._history)
        self._interrupted_id = None
        return [events.ResponseCreated(response)]

    def _interrupt(self, ending: Ending) -> list[Event]:
        if not (active := self.active_response_id):
            return []
        self._interrupted_id = active
        return self._stop(Ended(active, ending))

    def _stop(self, outcome: Ended) -> list[Event]:
        self._conversation.cancel(outcome.response_id)
        return self._responses.pop(outcome.response_id).finish(outcome)
