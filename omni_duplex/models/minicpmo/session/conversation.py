"""MiniCPM-o on the runtime's frame loop. A frame is one of the authors' one-second units."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from omni_duplex.core import outputs
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.items import Message
from omni_duplex.core.model import Heard, ResponseRequest, SpeechRequest
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Duplex, ReadAloud, Settings
from omni_duplex.models.minicpmo.config import UNIT_S
from omni_duplex.models.minicpmo.options import SessionOptions
from omni_duplex.models.minicpmo.session import prompt
from omni_duplex.models.minicpmo.session.camera import Camera
from omni_duplex.models.minicpmo.session.context import PROMPT_SHARE, SEGMENT_SHARE
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.minicpmo.session.tts import budget_s, count_bytes, read_aloud
from omni_duplex.models.minicpmo.stages.shared import Stages
from omni_duplex.models.minicpmo.stages.voices import count_reference_tokens
from omni_duplex.runtime.frame_loop import DuplexConversation, FrameOutput
from omni_duplex.runtime.frame_queue import Frame
from omni_duplex.runtime.input_pipeline import InputConfig

_MOST_CHARACTERS_PER_TOKEN = 16  # longer text is refused without being tokenized
_MESSAGE_FRAME_BYTES = 16  # its role and control tokens


class MiniCpmConversation(DuplexConversation):
    frame_s = UNIT_S
    silence_lead_s = 0.6  # under a turn's first audio, which lasts 0.84 s

    def __init__(
        self, stages: Stages, config: InputConfig, max_image_pixels: int, settings: Settings
    ) -> None:
        super().__init__(config, settings)
        self._stages = stages
        self._check(settings)
        self._camera = Camera(stages, max_image_pixels, self.outputs, self.tasks)
        self._reading = asyncio.Lock()  # texts are played in order, so one turn's memory will do
        self._slot = stages.take_slot()
        self._holds_slot = True
        self._dialogue = Dialogue(stages, self._slot, settings)

    def count_context_tokens(self) -> int:
        return len(self._dialogue.context.tokens)

    async def prepare(self, ticket: Ticket) -> None:
        await self._dialogue.prepare(self.settings, ticket)

    async def step(
        self, frame: Frame, settings: Settings, token_budget: int | None, ticket: Ticket
    ) -> FrameOutput:
        dialogue = self._dialogue
        if images := await self._camera.images_of(frame):
            ticket = ticket.renewed()  # its round may have left while they were decoded
        reads_seed, goes_on = dialogue.policy.start_owed, self.is_responding
        began_s = time.monotonic()
        output = await dialogue.run_unit(frame, settings, token_budget, ticket, images)
        if not output.is_listen and settings.speaks and ticket.priority is Priority.SESSION:
            pacer, took_s = self._stages.pacer, time.monotonic() - began_s
            if goes_on:
                pacer.note_later_unit(took_s)
            elif not output.ends_turn and (hold_s := pacer.hold_s(took_s)):
                await asyncio.sleep(hold_s)
        if reads_seed and isinstance(settings.opening, ReadAloud):
            output.max_frames = round(budget_s(settings.opening.text) / UNIT_S)
        return FrameOutput() if dialogue.is_interrupted else output

    async def finish_turn(self, ticket: Ticket) -> Samples:
        return await self._dialogue.finish_turn(ticket)

    async def after_frame(self, ticket: Ticket) -> None:
        await self._dialogue.slide_window(ticket)

    def request_start(self) -> None:
        self._dialogue.policy.request_start()

    def interrupt(self) -> None:
        self._dialogue.interrupt()

    def between_steps(self) -> None:
        if self._dialogue.is_interrupted:
            self._dialogue.end_speech()

    def admit_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Of a long list, only the end is read: the rest would slide out of the context."""
        room_bytes, kept = self._stages.max_context * _MOST_CHARACTERS_PER_TOKEN, []
        for message in reversed(messages):
            self._check_length(message.text or "", SEGMENT_SHARE, "item.content")
            kept.append(message)
            if (room_bytes := room_bytes - count_bytes(message.text or "")) < 0:
                break
        return kept[::-1]

    async def read_message(self, message: Message, ticket: Ticket) -> None:
        await self._dialogue.add_message(message.role, message.text or "", self.settings, ticket)

    def configure(self, settings: Settings) -> None:
        self._check(settings)
        is_changed = _fixed_part(settings) != _fixed_part(self.settings)
        if is_changed and self.has_input:
            raise Refused(
                "session_already_started",
                "Seeded text, the window and the turn options are fixed once input has begun.",
                "session",
            )
        super().configure(settings)
        if is_changed:
            self._dialogue = Dialogue(self._stages, self._slot, settings)

    def hear(self, heard: Heard) -> None:
        if heard.frames:
            self.frames.check_room(len(heard.samples))
            self._camera.attach(heard, self.frames)
        super().hear(heard)

    def respond(self, request: ResponseRequest) -> None:
        self._check(request.settings)
        if request.out_of_band and not request.to_read:
            self._respond_aside(request)
        else:
            super().respond(request)

    async def generate(self, request: ResponseRequest, ticket: Ticket) -> Ended:
        assert request.to_read is not None
        response_id, settings = request.response_id, request.settings
        speech = SpeechRequest(request.to_read, settings.voice, settings.sampling)
        try:
            async with self._reading:
                await self.outputs.put(outputs.Text(response_id, speech.text.text))
                async with aclosing(read_aloud(self._stages, speech, ticket.renewed())) as chunks:
                    async for chunk in chunks:
                        if len(chunk.samples):
                            await self.outputs.put(outputs.Audio(response_id, chunk.samples))
        except SpeechCutShort:
            return Ended(response_id, Ending.MAX_OUTPUT_TOKENS)
        return Ended(response_id)

    async def close(self) -> None:
        self._leave()
        await super().close()

    def _leave(self) -> None:
        if self._holds_slot:
            self._holds_slot = False
            self.tasks.cancel()  # which drops their waiting items, so the pages can go at once
            self._dialogue.end_speech()
            self._stages.release_slot(self._slot)

    def _check(self, settings: Settings) -> None:
        clip = self._stages.voices.clip_in_prompt(settings)
        reference = count_reference_tokens(clip) if clip else 0
        texts = [each.text for each in (settings.instructions, settings.opening) if each]
        self._check_length("\n".join(texts), PROMPT_SHARE, "instructions", reference)

    def _check_length(self, text: str, share: float, param: str, beside: int = 0) -> None:
        limit = int(self._stages.max_context * share) - beside
        if count_bytes(text) + _MESSAGE_FRAME_BYTES <= limit:  # a byte is at most one token
            return
        too_long = len(text) > limit * _MOST_CHARACTERS_PER_TOKEN
        if too_long or len(prompt.message(self._stages.tokens, "assistant", text)) > limit:
            raise Refused(
                "context_length_exceeded",
                f"The text is longer than the {limit} tokens that this server's context of "
                f"{self._stages.max_context} has for it. The server's --max-context sets that.",
                param,
            )

    def _respond_aside(self, request: ResponseRequest) -> None:
        """An out-of-band response must leave this cache alone, so it takes a session of its own."""
        options = SessionOptions(voice_in_prompt=SessionOptions.of(self.settings).voice_in_prompt)
        settings = replace(request.settings, opening=None, duplex=Duplex(), model_options=options)
        aside = MiniCpmConversation(self._stages, self.input.config, 0, settings)
        try:
            aside.tell_all(request.items)
            aside.respond(ResponseRequest(request.response_id, settings, ()))
        except Refused:
            aside._leave()
            raise
        task = self.spawn_response(request.response_id, partial(self._relay, aside))
        task.add_done_callback(lambda _: aside._leave())  # also if it is cancelled before it begins

    async def _relay(self, aside: "MiniCpmConversation", _: Ticket) -> Ended:
        await aside.start()
        while not isinstance(output := await aside.next_output(), Ended):
            if not isinstance(output, outputs.UnitEnded):
                await self.outputs.put(output)
        return output


def _fixed_part(settings: Settings) -> object:
    return settings.opening, settings.duplex, SessionOptions.of(settings)
