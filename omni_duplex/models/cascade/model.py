"""The cascade's conversations: loads the chat model, warms every part up and admits sessions."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from omni_duplex.core.errors import Exhausted, Refused, SetupError
from omni_duplex.core.items import Message
from omni_duplex.core.model import (
    Capabilities,
    ResponseRequest,
    SpeechRequest,
    SpeechToText,
    TextToSpeech,
)
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Instructions, ReadAloud, Settings
from omni_duplex.models import registry
from omni_duplex.models.cascade.capacity import measure_sessions
from omni_duplex.models.cascade.chat import ChatModel
from omni_duplex.models.cascade.child import SupervisedChild
from omni_duplex.models.cascade.conversation import CascadeConversation
from omni_duplex.models.cascade.language import LanguageIdentifier
from omni_duplex.models.cascade.local_chat import ACCELERATOR_SESSIONS, CPU_SESSIONS, LocalChatModel
from omni_duplex.models.cascade.options import CascadeLoadOptions, SessionOptions
from omni_duplex.models.cascade.remote_chat import RemoteChatModel, Upstream
from omni_duplex.models.cascade.script import ScriptedVoice
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.voice_catalog import catalog_of
from omni_duplex.runtime.input_pipeline import InputConfig
from omni_duplex.runtime.resources import Resources

logger = logging.getLogger(__name__)

_MEASURED_BATCH = 8  # on a card, where turns share batches


class Cascade:
    frame_s: float | None = None

    def __init__(
        self, options: ModelOptions, resources: Resources, stt: SpeechToText, tts: TextToSpeech
    ) -> None:
        self.rate_hz = stt.rate_hz
        # It stands in for MiniCPM-o with duplex=1 clients, so it checks and echoes those options.
        stood_in_for = registry.families()["minicpmo"].session_options
        self.session_options: type[Schema] = type("Options", (SessionOptions, stood_in_for), {})
        self._input = InputConfig(
            stt.rate_hz,
            resources.detector,
            options.max_pending_input_s,
            stt,
            needs_transcripts=True,
        )
        is_scripted = (
            CascadeLoadOptions.of(options).dummy_answer and tts.capabilities.follows_scripts
        )
        self._tts = ScriptedVoice(tts) if is_scripted else tts
        catalog = catalog_of(tts)
        # A default voice that states no language may speak any, so nothing is taken from it.
        codes = list(catalog.by_language)
        is_multilingual = len(set(codes) - {None}) > 1 and codes[0] is not None
        self._identifier = LanguageIdentifier(catalog) if is_multilingual else None
        self._sessions = 0
        self._chat_model = chat_model = _load_chat_model(options, resources)  # it measures memory
        resources.cache_gauges.append(lambda: chat_model.cache_used_ratio)
        with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
            thread.submit(asyncio.run, self._warm_up()).result()
            if isinstance(chat_model, RemoteChatModel) and not options.max_sessions:
                sizing = _sessions_that_fit(options, resources, stt, tts)
                chat_model.max_sessions = thread.submit(asyncio.run, sizing).result()
        self.capabilities = Capabilities(calls_tools=chat_model.calls_tools)
        if not chat_model.calls_tools:
            logger.warning(
                "%s does not call functions: a session's tools are accepted but not shown to it.",
                chat_model.name,
            )

    @property
    def max_sessions(self) -> int:
        return self._chat_model.max_sessions

    async def open(self, settings: Settings) -> CascadeConversation:
        if self._sessions >= self.max_sessions:
            raise Exhausted(f"All {self.max_sessions} sessions are in use.")
        chat = self._chat_model.open()
        try:
            opened = CascadeConversation(
                self._input, settings, chat, self._tts, self._identifier, self._release
            )
        except BaseException:
            await chat.close()
            raise
        self._sessions += 1
        await opened.start()
        return opened

    def _release(self) -> None:
        self._sessions -= 1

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
        speech = self._tts.speak(SpeechRequest(ReadAloud("Hello.")), Ticket.issue(Priority.SESSION))
        async with aclosing(speech) as chunks:
            await anext(chunks)


async def _sessions_that_fit(
    options: ModelOptions, resources: Resources, stt: SpeechToText, tts: TextToSpeech
) -> int:
    on_cpu = resources.platform is None or resources.platform.device.type == "cpu"
    if options.load_format == "dummy":  # random weights stop at random, so their times say nothing
        return CPU_SESSIONS if on_cpu else ACCELERATOR_SESSIONS
    return await measure_sessions(stt, tts, 1 if on_cpu else _MEASURED_BATCH)


def _load_chat_model(options: ModelOptions, resources: Resources) -> ChatModel:
    own = CascadeLoadOptions.of(options)
    if not own.llm_url:
        return LocalChatModel(resources.scheduler, options)
    upstream = Upstream(own.llm_url, own.llm_api_key)
    if own.llm_command:
        resources.on_close(SupervisedChild(own.llm_command, upstream.answers).close)
    remote = RemoteChatModel(upstream, options)
    resources.upstream_health = remote.monitor.health
    resources.on_close(remote.monitor.close)
    remote.monitor.start()
    return remote
