"""The cascade as a `Model`: loads its parts, warms them up and admits sessions."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing

from omni_duplex.core.errors import Exhausted, Refused, SetupError
from omni_duplex.core.items import Message
from omni_duplex.core.model import (
    Capabilities,
    Conversation,
    Recognition,
    ResponseRequest,
    SpeechChunk,
    SpeechRequest,
    Usage,
)
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.pcm import Samples
from omni_duplex.core.settings import Instructions, ReadAloud, Settings, Transcription
from omni_duplex.engine.priority import background_work, in_background
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.cascade.chat import ChatModel
from omni_duplex.models.cascade.child import SupervisedChild
from omni_duplex.models.cascade.conversation import CascadeConversation, Parts
from omni_duplex.models.cascade.input_pipeline import InputModels
from omni_duplex.models.cascade.local_chat import LocalChatModel
from omni_duplex.models.cascade.remote_chat import RemoteChatModel, Upstream
from omni_duplex.models.options import CASCADE, ModelOptions
from omni_duplex.models.piper import load_piper
from omni_duplex.models.whisper import Transcriber
from omni_duplex.platforms import select_platform
from omni_duplex.runtime.vad import VoiceDetector

logger = logging.getLogger(__name__)

DEFAULT_STT = "openai/whisper-base"


class Cascade:
    name = CASCADE

    def __init__(self, options: ModelOptions) -> None:
        if options.llm_command and not options.llm_url:
            raise SetupError("llm_command needs llm_url, the address at which it will serve.")
        self._sessions = 0
        with ExitStack() as stack:  # a part that fails to load closes those before it
            platform = select_platform(options.platform, options.dtype, options.graphs)
            self._scheduler = stack.enter_context(closing(Scheduler(platform)))
            detector = stack.enter_context(closing(VoiceDetector()))
            speaker = stack.enter_context(closing(load_piper(options.tts)))
            dummy = options.load_format == "dummy"
            transcriber = Transcriber(options.stt or DEFAULT_STT, self._scheduler, detector, dummy)
            self._parts = Parts(
                InputModels(detector, transcriber), speaker, options.max_pending_input_s
            )
            self._chat_model = self._load_chat_model(options, stack)  # last: it measures memory
            with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
                thread.submit(asyncio.run, self._warm_up()).result()
            self._stack = stack.pop_all()
        calls_tools = self._chat_model.calls_tools
        self.capabilities = Capabilities(
            calls_tools=calls_tools, transcribes=True, times_words=True
        )
        if not calls_tools:
            logger.warning(
                "%s does not call functions: a session's tools are accepted but not shown to it.",
                self._chat_model.name,
            )

    @property
    def voices(self) -> Sequence[str]:
        return self._parts.speaker.voices

    @property
    def max_sessions(self) -> int:
        return self._chat_model.max_sessions

    @property
    def healthy(self) -> bool:
        return self._scheduler.healthy

    def usage(self) -> Usage:
        peak_bytes = self._scheduler.platform.peak_memory_bytes()
        return Usage(self._chat_model.cache_used_ratio, self._scheduler.batches, peak_bytes)

    async def open(self, settings: Settings) -> Conversation:
        if self._sessions >= self.max_sessions:
            raise Exhausted(f"All {self.max_sessions} sessions are in use.")
        self._parts.ears.transcriber.check(settings.transcription or Transcription())
        chat = self._chat_model.open()
        try:
            chat.check(settings)
        except BaseException:
            await chat.close()
            raise
        self._sessions += 1
        return CascadeConversation(self._parts, chat, settings, self._release)

    def speak(self, request: SpeechRequest) -> AsyncGenerator[SpeechChunk, None]:
        return in_background(self._parts.speaker.speak(request))

    async def transcribe(self, samples: Samples, options: Transcription) -> Recognition:
        with background_work():
            return await self._parts.ears.transcriber.transcribe(samples, options)

    def close(self) -> None:
        self._stack.close()

    def _release(self) -> None:
        self._sessions -= 1

    def _load_chat_model(self, options: ModelOptions, stack: ExitStack) -> ChatModel:
        if not options.llm_url:
            return LocalChatModel(self._scheduler, options)
        upstream = Upstream(options.llm_url, options.llm_api_key)
        if options.llm_command:
            stack.callback(SupervisedChild(options.llm_command, upstream.answers).close)
        return RemoteChatModel(upstream, options)

    async def _warm_up(self) -> None:
        """Take one turn, so that a part that cannot work stops the start, not the first user."""
        settings = Settings(Instructions("Be brief."), max_output_tokens=2)
        try:
            conversation = await self.open(settings)
        except Refused as refusal:
            raise SetupError(f"--max-context is too small for a conversation: {refusal}") from None
        try:
            conversation.respond(ResponseRequest("resp", settings, (Message("a", "user", "Hi."),)))
            while not isinstance(output := await conversation.next_output(), Ended):
                pass
        finally:
            await conversation.close()
        if output.ending is Ending.FAILED:
            raise SetupError(f"The cascade could not answer its warm-up turn: {output.error}")
        async with aclosing(self.speak(SpeechRequest(ReadAloud("Hello.")))) as chunks:
            await anext(chunks)
