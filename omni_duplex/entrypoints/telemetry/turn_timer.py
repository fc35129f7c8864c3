"""Times a session's turns, from the model's outputs and the session's events.

A turn is one response. It starts when the speech that it answers is committed, or else when it is
created. Only ids, counts and times are kept, so no report can hold what was said.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from omni_duplex.core import events, outputs
from omni_duplex.core.outputs import Ending

Trigger: TypeAlias = Literal["speech", "request", "model"]
Stage: TypeAlias = Literal["transcript", "first_token", "first_audio", "total"]


@dataclass(frozen=True)
class Turn:
    session_id: str
    response_id: str
    trigger: Trigger
    ending: Ending
    stages_s: dict[Stage, float]  # those that it reached, in order, each counted from its start
    input_tokens: int
    output_tokens: int


@dataclass
class _Stopwatch:
    trigger: Trigger
    start_s: float
    clip_id: str | None = None
    stages_s: dict[Stage, float] = field(default_factory=dict)


class TurnTimer:
    def __init__(
        self,
        session_id: str,
        report: Callable[[Turn], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._session_id = session_id
        self._report = report
        self._clock = clock
        self._unanswered: _Stopwatch | None = None  # committed speech that is the latest input
        self._unasked_id: str | None = None  # the latest response that the model began
        self._running: dict[str, _Stopwatch] = {}  # bounded as the session's responses are

    def note_output(self, output: outputs.Output) -> None:
        """Before the session sees it. These stages need not have an event."""
        match output:
            case outputs.FirstToken(response_id):
                self._reach(self._running.get(response_id), "first_token")
            case outputs.Transcript(clip_id):
                for watch in self._unanswered, *self._running.values():
                    if watch and watch.clip_id == clip_id:
                        self._reach(watch, "transcript")
            case outputs.Started(response_id):
                self._unasked_id = response_id

    def note_events(self, told: Sequence[events.Event]) -> None:
        for event in told:
            match event:
                case events.AudioDelta(place, samples) if len(samples):
                    self._reach(self._running.get(place.response_id), "first_audio")
                case events.InputCommitted(item_id):
                    self._unanswered = _Stopwatch("speech", self._clock(), item_id)
                case events.ItemAdded(item) if self._unanswered:
                    if item.id != self._unanswered.clip_id:
                        self._unanswered = None
                case events.ResponseCreated(response):
                    self._running[response.id] = self._start(response)
                case events.ResponseDone(response, _, outcome):
                    watch = self._running.pop(response.id)
                    self._reach(watch, "total")
                    ids = self._session_id, response.id
                    tokens = outcome.input_tokens, outcome.output_tokens
                    self._report(Turn(*ids, watch.trigger, outcome.ending, watch.stages_s, *tokens))

    def _start(self, response: events.Response) -> _Stopwatch:
        speech = None
        if not response.out_of_band:
            speech, self._unanswered = self._unanswered, None
        if response.id == self._unasked_id:
            return _Stopwatch("model", self._clock())
        return speech or _Stopwatch("request", self._clock())

    def _reach(self, watch: _Stopwatch | None, stage: Stage) -> None:
        if watch and stage not in watch.stages_s:
            watch.stages_s[stage] = self._clock() - watch.start_s
