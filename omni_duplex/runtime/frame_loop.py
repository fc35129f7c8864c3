"""A conversation with a duplex model, which hears and speaks one frame at a time.

The model subclasses `DuplexConversation` and supplies `step`. One task feeds it frames and messages
in order, and cuts what it says into responses. The microphone is the clock, except for a requested
response and after a commit: when the audio is about to run dry then, the model hears silence.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from omni_duplex.core import outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import MAX_ITEMS, Item, Message, new_id
from omni_duplex.core.model import Heard, ResponseRequest
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Settings
from omni_duplex.runtime.conversation import MODEL_FAILED, BaseConversation
from omni_duplex.runtime.frame_queue import Frame, FrameQueue, Start, Work
from omni_duplex.runtime.input_pipeline import InputConfig

logger = logging.getLogger(__name__)

MAX_REQUESTED_S = 300  # nobody need be sending audio, so nothing else would stop a runaway turn


@dataclass
class FrameOutput:
    is_listen: bool = True
    ends_turn: bool = False
    is_cut_short: bool = False  # by its token budget
    text: str = ""
    samples: Samples = field(default_factory=lambda: silence(0))
    tokens: int = 0
    max_frames: int | None = None  # of the turn that it begins
    short_by_samples: int = 0  # of a turn's first frame, in which speech began late
    # If `samples` are only the frame's start: what makes the others, and how many are expected.
    rest: "Callable[[], Awaitable[FrameOutput]] | None" = None
    rest_samples: int = 0


@dataclass
class _Response:
    id: str
    settings: Settings
    max_frames: int | None = None
    playback: PlaybackClock = field(default_factory=PlaybackClock)
    is_requested: bool = False  # and all that it answers has been heard
    spoken_frames: int = 0
    silent_frames: int = 0  # of input, made up for it
    tokens: int = 0

    @property
    def token_budget(self) -> int | None:
        if self.max_frames is not None and self.spoken_frames >= self.max_frames:
            return 0
        limit = self.settings.max_output_tokens
        return None if limit is None else max(limit - self.tokens, 0)


def _led_in(response: _Response, output: FrameOutput) -> Samples:
    """Where the microphone is the clock, the next audio is a whole frame away.

    Silence before the first word is then better than a gap inside it.
    """
    if response.is_requested or not output.short_by_samples:
        return output.samples
    return np.concatenate([silence(output.short_by_samples), output.samples])


class DuplexConversation(BaseConversation, ABC):
    """The hooks' coroutines run one at a time; `interrupt` may come at any moment."""

    is_duplex = True
    frame_s: float
    silence_lead_s: float  # the model hears that silence with this much audio left to play
    finishes_on_silence = True  # a turn that is under way at a commit

    def __init__(self, config: InputConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.has_input = False
        self._frame_samples = round(self.frame_s * config.rate_hz)
        self._max_requested_frames = round(MAX_REQUESTED_S / self.frame_s)
        self.frames = FrameQueue(self.input, self._frame_samples)
        self._awake = asyncio.Event()
        self._is_prepared = False
        self._input_has_ended = False  # by a commit, with no audio since
        self.frame_index = 0  # of the next, in the input
        self._response: _Response | None = None
        self._told: deque[Message] = deque(maxlen=MAX_ITEMS)

    @property
    def is_responding(self) -> bool:
        return self._response is not None

    # What a model supplies

    @abstractmethod
    async def step(
        self, frame: Frame, settings: Settings, token_budget: int | None, ticket: Ticket
    ) -> FrameOutput:
        """Hear a frame, and say one or listen. Once the budget is spent, end the turn."""

    @abstractmethod
    def request_start(self) -> None:
        """Begin a turn in the next step."""

    @abstractmethod
    def interrupt(self) -> None:
        """Abandon the turn that is open or was requested."""

    async def prepare(self, ticket: Ticket) -> None:
        """Do what would delay the first frame. It runs again if `settings` change before that."""

    def admit_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Those of the typed messages that `read_message` is to get, or `Refused`."""
        raise Refused("unsupported_content_type", "This model takes no typed messages.", "item")

    async def read_message(self, message: Message, ticket: Ticket) -> None:
        raise NotImplementedError

    async def finish_turn(self, ticket: Ticket) -> Samples:
        """The audio that a turn's last step held back."""
        return silence(0)

    async def after_frame(self, ticket: Ticket) -> None:
        """Housekeeping that the frame's output need not wait for."""

    def count_context_tokens(self) -> int:
        return 0

    @property
    def max_stall_s(self) -> float | None:
        """A response ends once no input has come for so long."""
        return None

    def between_steps(self) -> None:
        """No hook is running."""

    # Core's Conversation

    async def start(self) -> None:
        """Prepare, then run until closed. If this raises, the conversation is closed."""
        try:
            await self._do(None)
        except BaseException:
            await self.close()
            raise
        await super().start()
        self.tasks.spawn(self._loop())

    def configure(self, settings: Settings) -> None:
        self.frames.scan()
        super().configure(settings)
        self._is_prepared = False
        self._awake.set()

    def hear(self, heard: Heard) -> None:
        self.frames.check_room(len(heard.samples))
        self.frames.add_audio(heard)
        self._input_has_ended = False
        self._note_input()

    def add_clip(self, clip_id: str, samples: Samples) -> None:
        self.frames.check_room(len(samples))
        super().add_clip(clip_id, samples)
        self.frames.add_clip(samples)
        self._note_input()

    def flush(self) -> None:
        self.frames.end_frame()
        super().flush()
        self._input_has_ended = self.finishes_on_silence
        self._awake.set()

    def clear(self) -> None:
        self.frames.end_frame(keep=False)
        super().clear()

    def tell(self, item: Item) -> None:
        self.tell_all([item])

    def tell_all(self, items: Sequence[Item]) -> None:
        """All of them or none."""
        typed = [each for each in items if isinstance(each, Message) and (each.text or "").strip()]
        admitted = self.admit_messages(typed) if typed else ()
        self.frames.check_room_for_messages(len(admitted) + 1)  # and a request to answer them
        self._told.extend(typed)
        for message in admitted:
            self.frames.add(message)
            self._note_input()

    def respond(self, request: ResponseRequest) -> None:
        if request.out_of_band:
            return super().respond(request)
        told = set(self._told)
        typed = (each for each in request.items if isinstance(each, Message) and not each.is_audio)
        self.tell_all([each for each in typed if each.role != "assistant" and each not in told])
        self.frames.add(Start(request.response_id))
        self.frames.end_frame()
        self._note_input()
        self._abort(Ending.CLIENT_CANCELLED)  # a turn that the client has not heard of yet
        self.input.answer.begin(request.response_id)
        self._response = _Response(
            request.response_id, request.settings, self._max_requested_frames
        )
        return None

    def cancel(self, response_id: str) -> None:
        super().cancel(response_id)
        if self._response and self._response.id == response_id:
            self._response = None
            self.interrupt()
            self._awake.set()

    # The loop

    def _note_input(self) -> None:
        self.has_input = True
        self._awake.set()

    async def _loop(self) -> None:
        while True:
            work = await self._next_work()
            try:
                await self._do(work)
            except Exception:
                logger.exception("A step of the model failed")
                if not self._response:
                    message = "The model failed on part of the input, and goes on without it."
                    self.outputs.put_nowait(outputs.InputRejected("server_error", message, None))
                self._abort(Ending.FAILED, MODEL_FAILED)

    async def _next_work(self) -> Work | None:
        """None means that the settings changed."""
        while True:
            self._awake.clear()
            await self.outputs.wait_for_room()
            self.between_steps()
            if not self._is_prepared:
                return None
            if work := self.frames.take():
                return work
            response, wait_s = self._response, None
            is_stranded = response and response.spoken_frames and self._input_has_ended
            if response and (response.is_requested or is_stranded):
                wait_s = response.playback.left_s - self.silence_lead_s
            if response and wait_s is not None and wait_s <= 0:
                response.silent_frames += 1
                if response.silent_frames <= self._max_requested_frames + 1:  # one to close it
                    return Frame(silence(self._frame_samples))
                self._abort(Ending.MAX_OUTPUT_TOKENS)
                continue
            stall_s = self.max_stall_s if response and wait_s is None else None
            try:
                async with asyncio.timeout(wait_s or stall_s):
                    await self._awake.wait()
            except TimeoutError:
                if stall_s and self._response:
                    self._end(self._response, Ending.COMPLETED)

    async def _do(self, work: Work | None) -> None:
        response = self._response
        match work:
            case Frame():
                # Due a frame from now, not from its arrival: a backlog must not overtake others.
                await self._run_frame(work, response, self.tickets.issue(self.frame_s))
            case Message():
                await self.read_message(work, self.tickets.issue())
                await asyncio.sleep(0)  # that need not have waited, and a thousand may follow
            case Start(response_id) if response and response.id == response_id:
                response.is_requested, response.playback = True, PlaybackClock()
                if not response.spoken_frames:  # else the model has begun to answer by itself
                    self.request_start()
            case None:
                self._is_prepared = True
                if not self.has_input:
                    await self.prepare(self.tickets.issue())

    async def _run_frame(self, frame: Frame, response: _Response | None, ticket: Ticket) -> None:
        settings = response.settings if response else self.settings
        budget = response.token_budget if response else settings.max_output_tokens
        index, self.frame_index = self.frame_index, self.frame_index + 1
        output = await self.step(frame, settings, budget, ticket)
        if response and self._response is not response and not output.is_listen:
            self.interrupt()  # its response was cancelled meanwhile
            output = FrameOutput()
        if not output.is_listen:
            await self._say(self._response or self._begin(settings, output), output, ticket)
        elif self._response and self._response.spoken_frames:  # made to listen in mid-turn
            self._end(self._response, Ending.TURN_DETECTED)
        latency_s = time.monotonic() - frame.arrived_s
        self.outputs.put_nowait(
            outputs.UnitEnded(index, output.is_listen, output.text, output.ends_turn, latency_s)
        )
        await self.after_frame(ticket.renewed())

    def _begin(self, settings: Settings, output: FrameOutput) -> _Response:
        self._response = _Response(new_id("resp"), settings, output.max_frames)
        self.outputs.put_nowait(outputs.Started(self._response.id))
        return self._response

    async def _say(self, response: _Response, output: FrameOutput, ticket: Ticket) -> None:
        response.spoken_frames += 1
        response.tokens += output.tokens
        samples = _led_in(response, output)
        if output.text:
            spoken_samples = len(samples) + output.rest_samples
            self.outputs.put_nowait(outputs.Text(response.id, output.text, spoken_samples))
        self._play(response, samples)
        if output.rest:
            samples = _led_in(response, await output.rest())
            if self._response is response:
                self._play(response, samples)
        if output.ends_turn:
            rest = await self.finish_turn(ticket.renewed())  # the listener has audio to play
            if self._response is response:
                self._play(response, rest)
                ending = Ending.MAX_OUTPUT_TOKENS if output.is_cut_short else Ending.COMPLETED
                self._end(response, ending)

    def _play(self, response: _Response, samples: Samples) -> None:
        if len(samples):
            self.outputs.put_nowait(outputs.Audio(response.id, samples))
        response.playback.add(len(samples) / OUTPUT_RATE_HZ)

    def _abort(self, ending: Ending, error: str | None = None) -> None:
        if self._response:
            self.interrupt()
            self._end(self._response, ending, error)

    def _end(self, response: _Response, ending: Ending, error: str | None = None) -> None:
        self._response = None
        ended = Ended(response.id, ending, error, self.count_context_tokens(), response.tokens)
        self.outputs.put_nowait(ended)
