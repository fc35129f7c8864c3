"""The output side of a session: one response, from its creation to its only terminal event."""

from dataclasses import replace
from enum import Enum, auto

from omni_duplex.core import events, outputs
from omni_duplex.core.events import Event, Place, Response
from omni_duplex.core.items import FunctionCall, History, ItemStatus, Message, Span, new_id

MAX_ENDLESS_CHARACTERS = 65_536  # of an item that never ends: over an hour of speech


class ResponsePhase(Enum):
    """Of the response that writes to the conversation. Out-of-band ones come and go beside it."""

    NONE = auto()
    ACTIVE = auto()
    ACTIVE_AND_OWED = auto()  # a user's turn ended meanwhile, and is answered next
    OWED = auto()  # that answer starts before the session does anything else
    INTERRUPTED = auto()  # the client's own cancels of it may still be on their way


_NONE, _ACTIVE, _ACTIVE_AND_OWED, _OWED, _INTERRUPTED = ResponsePhase
_STOPS = {"cancel": _NONE, "interrupt": _INTERRUPTED}
_STARTS = {"begin": _ACTIVE, "turn_ends": _OWED}
RESPONSE_TRANSITIONS = {
    _NONE: _STARTS,
    _ACTIVE: {"end": _NONE, "turn_ends": _ACTIVE_AND_OWED, **_STOPS},
    _ACTIVE_AND_OWED: {
        "end": _OWED,
        "turn_ends": _ACTIVE_AND_OWED,
        "user_speaks": _ACTIVE,
        **_STOPS,
    },
    _OWED: {"begin": _ACTIVE},
    _INTERRUPTED: {"begin_out_of_band": _NONE, **_STARTS},
}


class OpenResponse:
    """Turns a model's output into items and events. At most one of its items is open at a time."""

    def __init__(self, response: Response, history: History) -> None:
        self.response = response
        # An out-of-band response writes to a history that nobody reads.
        self._history = History() if response.out_of_band else history
        self._finished: list[Message | FunctionCall] = []
        self.item: Message | FunctionCall | None = None

    def add(self, output: outputs.Text | outputs.Audio | outputs.CallArguments) -> list[Event]:
        told: list[Event] = []
        match output:
            case outputs.Text(text=text):
                item = self._message(told)
                at, parts = (
                    item.audio_samples,
                    output.spans or [Span(text, 0, output.spoken_samples)],
                )
                placed = tuple(Span(p.text, at + p.start_sample, at + p.end_sample) for p in parts)
                spans = (*item.spans, *placed) if item.is_audio else ()
                item = replace(item, text=(item.text or "") + text, spans=spans)
                is_endless = self.response.settings.duplex.is_continuous
                self._store(_bounded(item) if is_endless else item)
                told.append(events.TextDelta(self._place(item), text, item.is_audio, placed))
            case outputs.Audio(samples=samples):
                item = self._message(told)
                self._store(replace(item, audio_samples=item.audio_samples + len(samples)))
                told.append(events.AudioDelta(self._place(item), samples))
            case outputs.CallArguments(call_id=call_id, delta=delta):
                call = self.item
                if not (isinstance(call, FunctionCall) and call.call_id == call_id):
                    call = FunctionCall(new_id("item"), call_id, output.name, "", "in_progress")
                    told += self._open(call)
                self._store(replace(call, arguments=call.arguments + delta))
                told.append(events.ArgumentsDelta(self._place(call), call_id, delta))
        return told

    def finish(self, outcome: outputs.Ended) -> list[Event]:
        completed = outcome.ending is outputs.Ending.COMPLETED
        told = self._close("completed" if completed else "incomplete")
        return [*told, events.ResponseDone(self.response, tuple(self._finished), outcome)]

    def _message(self, told: list[Event]) -> Message:
        if isinstance(self.item, Message):
            return self.item
        speaks = self.response.settings.speaks
        item_id = f"item_{self.response.id}"  # as vllm-omni's clients guess it
        if self._finished or item_id in self._history:
            item_id = new_id("item")
        message = Message(item_id, "assistant", "", speaks, "in_progress")
        told += self._open(message)
        return message

    def _open(self, item: Message | FunctionCall) -> list[Event]:
        told = self._close("completed")
        self.item = item
        self._history.insert(item)
        return [*told, events.OutputAdded(self._place(item), item, *self._position(item))]

    def _close(self, status: ItemStatus) -> list[Event]:
        if self.item is None:
            return []
        item = replace(self.item, status=status)
        done = events.OutputDone(self._place(item), item, *self._position(item))
        self._history.update(item)
        self._finished.append(item)
        self.item = None
        return [done]

    def _store(self, item: Message | FunctionCall) -> None:
        self.item = item
        self._history.update(item)

    def _place(self, item: Message | FunctionCall) -> Place:
        return Place(self.response.id, item.id, len(self._finished))

    def _position(self, item: Message | FunctionCall) -> tuple[bool, str | None]:
        listed = not self.response.out_of_band and item.id in self._history
        return listed, self._history.previous_id(item.id)


def _bounded(item: Message) -> Message:
    """Past the bound it forgets the older half of its text, as a history forgets its items."""
    if len(text := item.text or "") <= MAX_ENDLESS_CHARACTERS:
        return item
    spans = item.spans[len(item.spans) // 2 :]
    text = "".join(span.text for span in spans) or text[len(text) // 2 :]
    return replace(item, text=text, spans=spans)
