"""One session of the cascade. It listens all the time, and each response is a task of its own."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.items import FunctionOutput, History, Item, Message
from omni_duplex.core.model import ResponseRequest, TextToSpeech
from omni_duplex.core.outputs import Ended
from omni_duplex.core.priority import PATIENCE_S, Ticket
from omni_duplex.core.settings import Settings
from omni_duplex.models.cascade.chat import Chat, Piece, Question
from omni_duplex.models.cascade.language import LanguageIdentifier, ReplyVoice
from omni_duplex.models.cascade.reply import Reply
from omni_duplex.runtime.conversation import BaseConversation
from omni_duplex.runtime.input_pipeline import InputConfig

logger = logging.getLogger(__name__)

_PREPARE_DELAY_S = 0.1  # of several updates in a row, only the last is prefilled
_GUESS_KEPT_S = 1  # it holds the context and a voice's slot, so it does not wait out a long pause
_GUESS_COST_S = 0.25  # of the session's tickets, since most speech has several pauses
_READ_CHARACTERS = 1000  # at a time, so that a long text does not hold the event loop


class _Guess(NamedTuple):
    """An answer begun in a pause, which is the turn's own if the pause ends the turn."""

    question: Question
    reply: Reply
    outcome: asyncio.Task[Ended | Exception]
    expiry: asyncio.TimerHandle

    def answers(self, question: Question) -> bool:
        (*guessed_before, guessed), asked = self.question.items, question.items[-1:]
        words = [(each.role, each.text) for each in (guessed, *asked) if isinstance(each, Message)]
        is_same_turn = len(words) == 2 and words[0] == words[1]
        is_same_past = tuple(guessed_before) == question.items[:-1]
        return is_same_turn and is_same_past and question.settings == self.question.settings


class CascadeConversation(BaseConversation):
    def __init__(
        self,
        config: InputConfig,
        settings: Settings,
        chat: Chat,
        tts: TextToSpeech,
        identifier: LanguageIdentifier | None,
        on_close: Callable[[], None],
    ) -> None:
        super().__init__(config, settings)
        chat.check(settings)
        self._chat = chat
        self._tts = tts
        self._identifier = identifier
        self._on_close: Callable[[], None] | None = on_close
        self._in_band_id: str | None = None  # the latest, which may be over
        self._preparing: asyncio.Task[None] | None = None
        self._items: tuple[Item, ...] = ()  # the conversation, as far as it is known here
        self._history = History()
        self._guess: _Guess | None = None

    def follow(self, history: History) -> None:
        self._history = history
        if self._chat.is_local:
            self.input.on_pause = self._guess_answer

    async def start(self) -> None:
        await super().start()
        self._prepare()

    def configure(self, settings: Settings) -> None:
        old = self.settings
        reprompted = (settings.instructions, settings.tools) != (old.instructions, old.tools)
        if reprompted:
            self._chat.check(settings)
        super().configure(settings)
        if reprompted and self._in_band_id not in self._responses:
            self._prepare()

    def respond(self, request: ResponseRequest) -> None:
        if not request.out_of_band:
            self._in_band_id = request.response_id
            if self._preparing:
                self._preparing.cancel()
        super().respond(request)

    async def generate(self, request: ResponseRequest, ticket: Ticket) -> Ended:
        if request.to_read:
            self._drop_guess()
            reply = self._reply(request.settings, request.items, ticket)
            reply.claim(request.response_id, ticket)
            return await reply.deliver(_pieces_of(request.to_read.text), is_generated=False)
        if not (question := await self._question(request)):
            return Ended(request.response_id)
        guess = self._guess
        if guess and not (request.out_of_band or guess.outcome.done()) and guess.answers(question):
            self._guess, reply = None, guess.reply
            guess.expiry.cancel()
            reply.claim(request.response_id, ticket)
            if isinstance(ended := await guess.outcome, Exception):
                raise ended
        else:
            self._drop_guess()
            reply = self._reply(request.settings, question.items, ticket)
            reply.claim(request.response_id, ticket)
            ended = await reply.deliver(self._chat.answer(question, reply.next_ticket))
        if not request.out_of_band:
            self._items = (*question.items, Message(request.response_id, "assistant", reply.text))
            self._prepare()
        return ended

    async def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        self._preparing = None  # its traceback leads back here, and a cycle would stay in memory
        self._drop_guess()
        try:
            await super().close()
        finally:
            if on_close:
                on_close()
                await self._chat.close()

    def _guess_answer(self, words: str | None) -> None:
        self._drop_guess()
        settings, detection = self.settings, self.settings.turn_detection
        is_busy = self._responses or settings.opening or settings.duplex.model_decides
        if is_busy or not (words and detection and detection.create_response):
            return
        if self._preparing:
            self._preparing.cancel()
        question = Question(settings, (*self._history.snapshot(), Message("", "user", words, True)))
        # Work that somebody already waits for goes first.
        ticket = replace(self.tickets.issue(_GUESS_COST_S), lead_s=PATIENCE_S)
        reply = self._reply(settings, question.items, ticket)

        async def answer() -> Ended | Exception:
            try:
                return await reply.deliver(self._chat.answer(question, reply.next_ticket))
            except Exception as error:  # it fails only the response that claims it
                return error

        expiry = asyncio.get_running_loop().call_later(_GUESS_KEPT_S, self._drop_guess)
        self._guess = _Guess(question, reply, self.tasks.spawn(answer()), expiry)

    def _drop_guess(self) -> None:
        if self._guess:
            self._guess.outcome.cancel()
            self._guess.expiry.cancel()
        self._guess = None

    def _reply(self, settings: Settings, items: Sequence[Item], ticket: Ticket) -> Reply:
        voice, reply_voice = settings.voice, None
        if self._identifier and (voice.alias or not voice.name):
            reply_voice = ReplyVoice(self._identifier, voice, items)
        return Reply(settings, self._tts, self.outputs, ticket, reply_voice, self._chat.is_local)

    async def _question(self, request: ResponseRequest) -> Question | None:
        """None when the turn to answer was only noise."""
        items = [await self.input.with_transcript(item) for item in request.items]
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
        self._preparing = self.tasks.spawn(prepare(Question(self.settings, self._items)))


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
