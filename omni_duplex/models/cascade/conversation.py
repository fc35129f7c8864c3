"""One session of the cascade. It listens all the time, and each response is a task of its own."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import FunctionOutput, Item, Message, new_id
from omni_duplex.core.model import Heard, ResponseRequest
from omni_duplex.core.outputs import Ended, Ending, Output, Started
from omni_duplex.core.pcm import INPUT_RATE_HZ, Samples
from omni_duplex.core.settings import ReadAloud, Settings, Transcription, UserMessage
from omni_duplex.core.turns import Opening, TurnPolicy
from omni_duplex.engine.priority import SessionPriority, background_work
from omni_duplex.models.cascade.chat import Chat, Piece, Question, ResponseFailed
from omni_duplex.models.cascade.input_pipeline import InputModels, InputPipeline
from omni_duplex.models.cascade.reply import Reply
from omni_duplex.models.piper import PiperTts
from omni_duplex.runtime.output_queue import OutputQueue

logger = logging.getLogger(__name__)

_PREPARE_DELAY_S = 0.1  # of several updates in a row, only the last is prefilled
_READ_CHARACTERS = 1000  # at a time, so that a long text does not hold the event loop


@dataclass(frozen=True)
class Parts:
    """What a conversation shares with all others."""

    ears: InputModels
    speaker: PiperTts
    max_pending_input_s: float


class _Seed:
    """Seeded text, which starts one response when core's turn rules first let it."""

    def __init__(self, settings: Settings) -> None:
        self.opening = settings.opening
        self.heard_samples = 0
        self._item_id = new_id("item")
        # Only the seed is ever pending here: spoken turns are the session's to answer.
        duplex = replace(settings.duplex, model_decides=True, silence_gate=True)
        self._policy = TurnPolicy(duplex, self.opening)
        self._units = 0
        self._may_start = False

    @property
    def is_owed(self) -> bool:
        return self._policy.input_pending

    @property
    def items(self) -> tuple[Item, ...]:
        if isinstance(self.opening, UserMessage):
            return (Message(self._item_id, "user", self.opening.text),)
        return ()

    def is_due_after(self, heard: Heard) -> bool:
        self.heard_samples += len(heard.samples)
        while self.is_owed and self._units * INPUT_RATE_HZ < self.heard_samples:
            self._units += 1
            self._may_start = self._policy.begin_unit() is not Opening.LISTEN
        self._may_start &= not heard.force_listen  # for the rest of this second
        return self.is_owed and self._may_start

    def use_up(self) -> None:
        self._policy.withdraw()


class CascadeConversation:
    def __init__(self, parts: Parts, chat: Chat, settings: Settings, on_close: Callable[[], None]):
        self._parts = parts
        self._chat = chat
        self._settings = settings
        self._on_close = on_close
        self._priority = SessionPriority()
        self._outputs = OutputQueue(self._priority)
        self._input = InputPipeline(
            parts.ears, self._outputs, self._priority, settings, parts.max_pending_input_s
        )
        self._seed = _Seed(settings)
        self._responses: dict[str, asyncio.Task[None]] = {}
        self._in_band_id: str | None = None  # the latest, which may be over
        self._tasks: set[asyncio.Task[None]] = set(self._input.tasks)
        self._preparing: asyncio.Task[None] | None = None
        self._items: tuple[Item, ...] = ()  # the conversation, as far as it is known here
        for task in self._input.tasks:
            task.add_done_callback(self._note_deafness)
        self._prepare()

    def configure(self, settings: Settings) -> None:
        old = self._settings
        reseeded = (settings.opening, settings.duplex) != (old.opening, old.duplex)
        has_begun = bool(self._seed.heard_samples or self._in_band_id)
        if has_begun and settings.opening != old.opening:
            message = "Seeded text cannot change once the conversation has begun."
            raise Refused("invalid_value", message, "session.initial_user_text")
        self._parts.ears.transcriber.check(settings.transcription or Transcription())
        reprompted = (settings.instructions, settings.tools) != (old.instructions, old.tools)
        if reprompted:
            self._chat.check(settings)
        self._settings = self._input.settings = settings
        if reseeded and not has_begun:
            self._seed = _Seed(settings)
        if reprompted and self._in_band_id not in self._responses:
            self._prepare()

    def hear(self, heard: Heard) -> None:
        self._input.hear(heard.samples)
        if self._seed.is_due_after(heard) and self._in_band_id not in self._responses:
            request = ResponseRequest(new_id("resp"), self._settings, ())
            self._outputs.put_nowait(Started(request.response_id))
            self.respond(request)

    def commit(self, item_id: str, samples: Samples) -> None:
        self._input.commit(item_id, samples)

    def flush(self) -> None:
        self._input.forget_utterance()

    def clear(self) -> None:
        self._input.forget_utterance()

    def tell(self, item: Item) -> None:
        """Each request brings the whole conversation, so there is nothing to keep."""

    def respond(self, request: ResponseRequest) -> None:
        to_read = request.to_read
        if not request.out_of_band:
            if (superseded := self._in_band_id) and superseded in self._responses:
                self.cancel(superseded)
                self._outputs.put_nowait(Ended(superseded, Ending.CLIENT_CANCELLED))
            self._in_band_id = request.response_id
            if self._preparing:
                self._preparing.cancel()
            if not isinstance(self._seed.opening, ReadAloud):
                self._seed.use_up()
            elif self._seed.is_owed and not request.items:
                to_read = self._seed.opening
                self._seed.use_up()
        self._responses[request.response_id] = self._spawn(self._run(request, to_read))

    def cancel(self, response_id: str) -> None:
        if task := self._responses.pop(response_id, None):
            task.cancel()

    async def next_output(self) -> Output:
        return await self._outputs.get()

    async def close(self) -> None:
        if not self._tasks:
            return
        tasks, self._tasks = self._tasks, set()
        # An ended task's traceback leads back here, and a cycle would wait for a full collection.
        self._input.tasks.clear()
        self._responses.clear()
        self._preparing = None
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            self._on_close()
            await self._chat.close()

    def _note_deafness(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._outputs.fail(error)

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, request: ResponseRequest, to_read: ReadAloud | None) -> None:
        response_id = request.response_id
        reply = Reply(response_id, request.settings, self._parts.speaker, self._outputs)
        try:
            with self._priority.job():
                ended = await self._deliver(reply, request, to_read)
        except (ResponseFailed, Refused) as failure:
            ended = Ended(response_id, Ending.FAILED, str(failure))
        except Exception:
            logger.exception("Response %s failed", response_id)
            ended = Ended(response_id, Ending.FAILED, "The model failed; see the server's log.")
        await self._outputs.put(ended)
        del self._responses[response_id]

    async def _deliver(
        self, reply: Reply, request: ResponseRequest, to_read: ReadAloud | None
    ) -> Ended:
        if to_read:
            return await reply.deliver(_pieces_of(to_read.text))
        if not (question := await self._question(request)):
            return Ended(request.response_id)
        ended = await reply.deliver(self._chat.answer(question, reply.deadline_s))
        if not request.out_of_band:
            self._items = (*question.items, Message(request.response_id, "assistant", reply.text))
            self._prepare()
        return ended

    async def _question(self, request: ResponseRequest) -> Question | None:
        """None when the turn to answer was only noise."""
        items = [await self._input.with_transcript(item) for item in request.items]
        if not request.out_of_band:
            items[:0] = self._seed.items
        last = items[-1] if items else None
        if isinstance(last, Message) and last.role == "user" and last.is_audio and not last.text:
            if last.text is None:
                raise ResponseFailed("The user's audio could not be transcribed.")
            if not _awaits_answer(items):
                return None
        return Question(request.settings, tuple(items), request.out_of_band)

    def _prepare(self) -> None:
        async def prepare(question: Question) -> None:
            await asyncio.sleep(_PREPARE_DELAY_S)
            try:
                await self._chat.prepare(question)
            except ResponseFailed:
                pass  # the response that needs this prompt will say so
            except Exception:
                logger.exception("Could not prefill ahead")

        if self._preparing:
            self._preparing.cancel()
        with background_work():
            self._preparing = self._spawn(prepare(Question(self._settings, self._items)))


def _awaits_answer(items: list[Item]) -> bool:
    """True if noise cut in before a real turn got its answer."""
    for item in reversed(items):
        if not isinstance(item, Message):
            return isinstance(item, FunctionOutput)
        if item.text:
            return item.role == "user"
    return False


async def _pieces_of(text: str) -> AsyncGenerator[Piece, None]:
    for start in range(0, len(text), _READ_CHARACTERS):
        yield text[start : start + _READ_CHARACTERS]
        await asyncio.sleep(0)
