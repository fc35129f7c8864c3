"""Core's Conversation, as far as it is the same for every model.

A turn-based model subclasses it and supplies `generate`. Each response is then a task, and however
that task ends, unless it is cancelled, the response gets one `Ended`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from omni_duplex.core.errors import Refused, ResponseFailed
from omni_duplex.core.items import Item
from omni_duplex.core.model import Heard, ResponseRequest
from omni_duplex.core.outputs import Ended, Ending, Output
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import SessionTickets, Ticket
from omni_duplex.core.settings import Settings
from omni_duplex.runtime.input_pipeline import InputConfig, InputPipeline
from omni_duplex.runtime.output_queue import OutputQueue
from omni_duplex.runtime.tasks import Tasks

logger = logging.getLogger(__name__)

MODEL_FAILED = "The model failed during this response; the server's log says why."


class BaseConversation:
    is_duplex = False

    def __init__(self, config: InputConfig, settings: Settings) -> None:
        _check_transcription(config, settings)
        self.rate_hz = config.rate_hz
        self.settings = settings
        self.tickets = SessionTickets()
        self.outputs = OutputQueue()
        self.tasks = Tasks(self.outputs.fail)
        self.input = InputPipeline(config, settings, self.outputs, self.tasks, self.tickets)
        self._responses: dict[str, asyncio.Task[None]] = {}

    async def generate(self, request: ResponseRequest, ticket: Ticket) -> Ended:
        """Put a response's text and audio in `outputs`, or raise `ResponseFailed`."""
        raise ResponseFailed("This model cannot make such a response.")

    async def start(self) -> None:
        """Run until closed."""
        self.input.start()

    def configure(self, settings: Settings) -> None:
        _check_transcription(self.input.config, settings)
        self.settings = self.input.settings = settings

    def hear(self, heard: Heard) -> None:
        self.input.check_room(len(heard.samples))
        self.input.hear(heard.samples)

    def discard(self, before_sample: int) -> None:
        self.input.discard(before_sample)

    def commit(self, clip_id: str, start_sample: int, end_sample: int) -> None:
        self.input.commit(clip_id, start_sample, end_sample)

    def add_clip(self, clip_id: str, samples: Samples) -> None:
        self.input.add_clip(clip_id, samples)

    def flush(self) -> None:
        self.input.forget_utterance()

    def clear(self) -> None:
        self.input.forget_utterance()

    def tell(self, item: Item) -> None:
        """Each request brings the whole conversation, so there is nothing to keep."""

    def respond(self, request: ResponseRequest) -> None:
        if not request.out_of_band:
            self.input.answer.begin(request.response_id)
        self.spawn_response(request.response_id, partial(self.generate, request))

    def spawn_response(
        self, response_id: str, generate: Callable[[Ticket], Awaitable[Ended]]
    ) -> asyncio.Task[None]:
        task = self._responses[response_id] = self.tasks.spawn(self._run(response_id, generate))
        task.add_done_callback(lambda _: self._responses.pop(response_id))
        return task

    def cancel(self, response_id: str) -> None:
        self.input.answer.cancel(response_id)
        if task := self._responses.get(response_id):
            task.cancel()

    async def next_output(self) -> Output:
        self.input.answer.note(output := await self.outputs.get())
        return output

    async def close(self) -> None:
        await self.tasks.close()

    async def _run(self, response_id: str, generate: Callable[[Ticket], Awaitable[Ended]]) -> None:
        try:
            ended = await generate(self.tickets.issue())
        except (ResponseFailed, Refused) as failure:
            ended = Ended(response_id, Ending.FAILED, str(failure))
        except Exception:
            logger.exception("Response %s failed", response_id)
            ended = Ended(response_id, Ending.FAILED, MODEL_FAILED)
        await self.outputs.put(ended)


def _check_transcription(config: InputConfig, settings: Settings) -> None:
    if config.speech_to_text and settings.transcription:
        config.speech_to_text.check(settings.transcription)
