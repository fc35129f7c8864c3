"""Core's Conversation on MiniCPM-o: queues the input, runs the units, and names the responses."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

from omni_duplex.core import outputs
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.items import MAX_ITEMS, Item, Message, new_id
from omni_duplex.core.model import Heard, ResponseRequest, SpeechRequest
from omni_duplex.core.outputs import Ended, Ending, Output
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.settings import Duplex, ReadAloud, Settings, Transcription
from omni_duplex.engine.priority import SessionPriority, background_work, expect_session
from omni_duplex.models.minicpmo.session import prompt
from omni_duplex.models.minicpmo.session.context import PROMPT_SHARE, SEGMENT_SHARE
from omni_duplex.models.minicpmo.session.dialogue import Dialogue, Outcome, Unit
from omni_duplex.models.minicpmo.session.frame_queue import FrameQueue, Start, Typed, Work
from omni_duplex.models.minicpmo.session.tts import budget_s, read_aloud
from omni_duplex.models.minicpmo.stages.audio_encoder import UNIT_SAMPLES
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.minicpmo.stages.voices import count_reference_tokens
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.whisper import Transcriber
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.vad import VadStream, VoiceDetector

logger = logging.getLogger(__name__)

# A requested response does not wait for the microphone: when its audio is about to run out, the
# model hears a second of silence. The lead is under a turn's first audio, 0.84 s.
LEAD_S = 0.6
MAX_REQUESTED_UNITS = 300  # nobody is sending audio, so nothing else would stop a runaway turn
MAX_PENDING_TRANSCRIPTS = 16
_MOST_CHARACTERS_PER_TOKEN = 16  # longer text is refused without being tokenized
_MESSAGE_FRAME_BYTES = 16  # its role and control tokens


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


@dataclass(frozen=True)
class Shared:
    stages: Stages
    options: ModelOptions
    detector: VoiceDetector
    transcriber: Transcriber | None


@dataclass
class _Response:
    id: str
    settings: Settings
    max_units: int | None = None
    is_requested: bool = False  # and begun: it is clocked by us, not by the microphone
    plays_until_s: float = 0
    units: int = 0  # spoken
    silent_units: int = 0  # of input, made up for it
    tokens: int = 0

    @property
    def token_budget(self) -> int | None:
        if self.max_units is not None and self.units >= self.max_units:
            return 0
        limit = self.settings.max_output_tokens
        return None if limit is None else max(limit - self.tokens, 0)


class MiniCpmConversation:
    def __init__(self, shared: Shared, settings: Settings) -> None:
        self._shared = shared
        self._stages = shared.stages
        self._check(settings)
        self._slot = self._stages.take_slot()
        self._settings = settings
        self._dialogue = Dialogue(self._stages, self._slot, settings)
        self._priority = SessionPriority()
        self._outputs = OutputQueue(self._priority)
        self._awake = asyncio.Event()
        vad = VadStream(shared.detector)
        self._frames = FrameQueue(self._stages, shared.options, vad, self._outputs, self._awake.set)
        self._frames.detection = settings.turn_detection
        self._has_input = False
        self._input_has_ended = False  # by a commit, with no audio since
        self._is_prepared = False
        self._is_closed = False
        self._response: _Response | None = None
        self._told: deque[Message] = deque(maxlen=MAX_ITEMS)
        self._clip_id: str | None = None
        self._asides: dict[str, asyncio.Task[None]] = {}  # out-of-band responses
        self._reading = asyncio.Lock()  # texts are played in order, so one turn's memory will do
        self._transcripts: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Prefill the prompt, then run until closed."""
        with self._priority.job():
            await self._prepare()
        self._spawn(self._frames.run())
        self._spawn(self._run())

    def configure(self, settings: Settings) -> None:
        self._check(settings)
        if (settings.opening, settings.duplex) != (self._settings.opening, self._settings.duplex):
            if self._has_input:
                raise Refused(
                    "session_already_started",
                    "Seeded text, the window and the turn options are fixed once input has begun.",
                    "session",
                )
            self._dialogue = Dialogue(self._stages, self._slot, settings)
        self._settings, self._is_prepared = settings, False
        self._frames.detection = settings.turn_detection
        self._awake.set()

    def hear(self, heard: Heard) -> None:
        self._frames.add_audio(heard)
        self._has_input, self._input_has_ended = True, False

    def commit(self, clip_id: str, samples: Samples) -> None:
        wanted = self._shared.transcriber and self._settings.transcription
        if wanted and len(self._transcripts) >= MAX_PENDING_TRANSCRIPTS:
            raise Refused("input_queue_full", "Too many turns are waiting to be transcribed.")
        if clip_id == self._clip_id:  # streamed audio has been heard already
            self._frames.add_clip(samples)
            self._has_input = True
        if wanted:
            task = self._spawn(self._transcribe(clip_id, samples, wanted))
            self._transcripts.add(task)
            task.add_done_callback(self._transcripts.discard)

    def flush(self) -> None:
        self._frames.flush()
        self._input_has_ended = True
        self._awake.set()

    def clear(self) -> None:
        self._frames.clear()

    def tell(self, item: Item) -> None:
        if not isinstance(item, Message):
            return
        if item.clip_id:
            self._clip_id = item.clip_id
        elif item.text and item.text.strip():
            self._check_length(item.text, SEGMENT_SHARE, "item.content")
            self._frames.add_note(Typed(item.role, item.text))
            self._has_input = True
            self._told.append(item)

    def respond(self, request: ResponseRequest) -> None:
        self._check(request.settings)
        if request.to_read:
            speech = SpeechRequest(
                request.to_read, request.settings.voice, request.settings.sampling
            )
            self._spawn_aside(request.response_id, self._read(request.response_id, speech))
            return
        if request.out_of_band:
            self._respond_aside(request)
            return
        told = set(self._told)
        typed = (each for each in request.items if isinstance(each, Message) and not each.is_audio)
        self._tell_all([each for each in typed if each.role != "assistant" and each not in told])
        self._frames.add_note(Start(request.response_id))
        self._has_input = True
        if self._response:
            self._dialogue.interrupt()
            self._end(self._response, Ending.CLIENT_CANCELLED)
        self._response = _Response(request.response_id, request.settings, MAX_REQUESTED_UNITS)

    def cancel(self, response_id: str) -> None:
        if aside := self._asides.get(response_id):
            aside.cancel()
        elif self._response and self._response.id == response_id:
            self._response = None
            self._dialogue.interrupt()
            self._awake.set()

    async def next_output(self) -> Output:
        return await self._outputs.get()

    async def close(self) -> None:
        self._leave()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _leave(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        # Cancelling has dropped their waiting items, so the pages can go at once.
        self._dialogue.end_speech()
        self._stages.release_slot(self._slot)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._outputs.fail(error)

    def _check(self, settings: Settings) -> None:
        if settings.transcription and self._shared.transcriber:
            self._shared.transcriber.check(settings.transcription)
        clip = self._stages.voices.clip_in_prompt(settings)
        reference = count_reference_tokens(clip) if clip else 0
        texts = [each.text for each in (settings.instructions, settings.opening) if each]
        self._check_length("\n".join(texts), PROMPT_SHARE, "instructions", reference)

    def _tell_all(self, messages: Sequence[Message]) -> None:
        """All of them or none. Of a long list, only the end that the context can hold is read."""
        room_bytes, kept = self._stages.max_context * _MOST_CHARACTERS_PER_TOKEN, []
        for message in reversed(messages):
            self._check_length(message.text or "", SEGMENT_SHARE, "item.content")
            kept.append(message)
            if (room_bytes := room_bytes - _count_bytes(message.text or "")) < 0:
                break
        self._frames.check_room_for_notes(len(kept) + 1)
        for message in reversed(kept):
            self.tell(message)

    def _check_length(self, text: str, share: float, param: str, beside: int = 0) -> None:
        limit = int(self._stages.max_context * share) - beside
        if _count_bytes(text) + _MESSAGE_FRAME_BYTES <= limit:  # a byte is at most one token
            return
        too_long = len(text) > limit * _MOST_CHARACTERS_PER_TOKEN
        if too_long or len(prompt.message(self._stages.tokens, "assistant", text)) > limit:
            raise Refused(
                "context_length_exceeded",
                f"The text is longer than the {limit} tokens that this server's context of "
                f"{self._stages.max_context} has for it. The server's --max-context sets that.",
                param,
            )

    async def _prepare(self) -> None:
        self._is_prepared = True
        if not self._has_input:
            await self._dialogue.prepare(self._settings, time.monotonic() + 1)

    async def _run(self) -> None:
        while True:
            work = await self._next_work()
            try:
                with self._priority.job():
                    await self._do(work)
            except Exception:
                logger.exception("A step of the model failed")
                if response := self._response:
                    self._dialogue.interrupt()
                    self._end(response, Ending.FAILED, "The model failed during this response.")
                else:
                    message = "The model failed on part of the input, and goes on without it."
                    self._outputs.put_nowait(outputs.InputRejected("server_error", message, None))

    async def _next_work(self) -> Work | None:
        """None means that the settings changed."""
        while True:
            self._awake.clear()
            await self._outputs.wait_for_room()
            if self._dialogue.is_interrupted:
                self._dialogue.end_speech()
            if not self._is_prepared:
                return None
            if work := self._frames.take():
                return work
            # Once the input has ended, a turn that the model took needs our clock too.
            response = self._response
            is_ours = response and (
                response.is_requested or (self._input_has_ended and response.units)
            )
            due_s = response.plays_until_s if response and is_ours else None
            wait_s = None if due_s is None else due_s - LEAD_S - time.monotonic()
            if response and wait_s is not None and wait_s <= 0:
                response.silent_units += 1
                if response.silent_units <= MAX_REQUESTED_UNITS + 1:  # the last closes the turn
                    return Unit(silence(UNIT_SAMPLES), time.monotonic())
                self._dialogue.interrupt()
                self._end(response, Ending.MAX_OUTPUT_TOKENS)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._awake.wait()

    async def _do(self, work: Work | None) -> None:
        response = self._response
        match work:
            case None:
                await self._prepare()
            case Typed(role, text):
                await self._dialogue.add_message(role, text, self._settings, time.monotonic() + 1)
                await asyncio.sleep(0)  # it was only tokenized, and a thousand more may wait
            case Start(response_id) if response and response.id == response_id:
                response.is_requested, response.plays_until_s = True, time.monotonic()
                if not response.units:  # else the model has begun to answer by itself
                    self._dialogue.policy.request_start()
            case Unit():
                await self._run_unit(work, response)

    async def _run_unit(self, unit: Unit, response: _Response | None) -> None:
        dialogue, index = self._dialogue, self._dialogue.unit_index
        expect_session(unit.arrived_s + 1)
        is_reading = dialogue.policy.start_owed and not response
        if response:
            settings, budget = response.settings, response.token_budget
        else:
            settings, budget = self._settings, self._settings.max_output_tokens
        outcome = await dialogue.run_unit(unit, settings, budget)

        if dialogue.is_interrupted:
            outcome = Outcome()
        elif not outcome.is_listen:
            await self._say(self._response or self._begin_response(settings, is_reading), outcome)
        elif (response := self._response) and response.units:  # made to listen in mid-turn
            self._end(response, Ending.TURN_DETECTED)
        latency_s = time.monotonic() - unit.arrived_s
        self._outputs.put_nowait(
            outputs.UnitEnded(index, outcome.is_listen, outcome.text, outcome.ends_turn, latency_s)
        )
        await dialogue.slide_window(time.monotonic() + 1)

    def _begin_response(self, settings: Settings, is_reading: bool) -> _Response:
        self._response = _Response(new_id("resp"), settings)
        if is_reading and isinstance(settings.opening, ReadAloud):
            self._response.max_units = round(budget_s(settings.opening.text))
        self._outputs.put_nowait(outputs.Started(self._response.id))
        return self._response

    async def _say(self, response: _Response, outcome: Outcome) -> None:
        response.units += 1
        response.tokens += len(outcome.words)
        if outcome.text:
            self._outputs.put_nowait(outputs.Text(response.id, outcome.text, len(outcome.samples)))
        self._play(response, outcome.samples)
        if outcome.ends_turn:
            rest = await self._dialogue.finish_turn()
            if self._response is response:
                self._play(response, rest)
                ending = Ending.MAX_OUTPUT_TOKENS if outcome.is_cut_short else Ending.COMPLETED
                self._end(response, ending)

    def _play(self, response: _Response, samples: Samples) -> None:
        if len(samples):
            self._outputs.put_nowait(outputs.Audio(response.id, samples))
        begins_s = max(response.plays_until_s, time.monotonic())
        response.plays_until_s = begins_s + len(samples) / OUTPUT_RATE_HZ

    def _end(self, response: _Response, ending: Ending, error: str | None = None) -> None:
        self._response = None
        context_tokens = len(self._dialogue.context.tokens)
        self._outputs.put_nowait(Ended(response.id, ending, error, context_tokens, response.tokens))

    async def _transcribe(self, clip_id: str, samples: Samples, options: Transcription) -> None:
        assert self._shared.transcriber is not None
        try:
            with (
                background_work()
            ):  # nobody's audio waits for it, so it runs between the units' rounds
                text = (await self._shared.transcriber.transcribe(samples, options)).text
        except Exception:
            logger.exception("Transcription failed")
            await self._outputs.put(outputs.TranscriptFailed(clip_id, "Transcription failed."))
        else:
            await self._outputs.put(outputs.Transcript(clip_id, text))

    def _respond_aside(self, request: ResponseRequest) -> None:
        """An out-of-band response must leave this cache alone, so it takes a session of its own."""
        settings = replace(request.settings, opening=None, duplex=Duplex())
        aside = MiniCpmConversation(self._shared, settings)
        try:
            aside._tell_all([each for each in request.items if isinstance(each, Message)])
            aside.respond(ResponseRequest(request.response_id, settings, ()))
        except Refused:
            aside._leave()
            raise
        task = self._spawn_aside(request.response_id, self._relay(aside))
        task.add_done_callback(lambda _: aside._leave())  # also if it is cancelled before it begins

    def _spawn_aside(self, response_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._asides[response_id] = self._spawn(work)
        task.add_done_callback(lambda _: self._asides.pop(response_id))
        return task

    async def _read(self, response_id: str, speech: SpeechRequest) -> None:
        ended = Ended(response_id)
        try:
            async with self._reading, aclosing(read_aloud(self._stages, speech)) as chunks:
                await self._outputs.put(outputs.Text(response_id, speech.text.text))
                with self._priority.job():
                    async for chunk in chunks:
                        if len(chunk.samples):
                            await self._outputs.put(outputs.Audio(response_id, chunk.samples))
        except SpeechCutShort:
            ended = Ended(response_id, Ending.MAX_OUTPUT_TOKENS)
        except Refused as refusal:
            ended = Ended(response_id, Ending.FAILED, refusal.message)
        except Exception:
            logger.exception("Reading aloud failed")
            ended = Ended(response_id, Ending.FAILED, "The model failed during this response.")
        await self._outputs.put(ended)

    async def _relay(self, aside: "MiniCpmConversation") -> None:
        await aside.start()
        output = None
        while not isinstance(output, Ended):
            output = await aside.next_output()
            if not isinstance(output, outputs.UnitEnded):
                await self._outputs.put(output)
