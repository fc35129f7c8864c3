"""A chat model on the engine. Each session keeps its keys and values from turn to turn."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Sampling, Settings
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.language_model import LanguageModel, SamplingParams, TextContext
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.cascade.chat import Finish, NextTicket, Piece, Question
from omni_duplex.models.cascade.markup import ReplyReader, forced_call_start
from omni_duplex.models.cascade.options import (
    DEFAULT_LLM,
    TEXT_FILES,
    CascadeLoadOptions,
    llm_files,
    template_variables,
)
from omni_duplex.models.cascade.prompt import Window
from omni_duplex.models.cascade.template import ChatTemplate
from omni_duplex.models.options import ModelOptions

CPU_SESSIONS, ACCELERATOR_SESSIONS = 4, 32  # by default; speech is made on the CPU either way
SESSIONS_PER_EXTRA_CONTEXT = 8
# Small models lose the thread at a high temperature, and repeat themselves at a low one.
DEFAULT_SAMPLING = SamplingParams(temperature=0.3, top_k=40, top_p=0.9, repetition_penalty=1.1)


def _sampling_params(sampling: Sampling, has_tools: bool) -> SamplingParams:
    names = "temperature", "top_k", "top_p", "seed"
    chosen = {name: value for name in names if (value := getattr(sampling, name)) is not None}
    penalty = 1 if has_tools else DEFAULT_SAMPLING.repetition_penalty  # JSON has to repeat itself
    return replace(DEFAULT_SAMPLING, repetition_penalty=penalty, **chosen)


class LocalChatModel:
    def __init__(self, scheduler: Scheduler, options: ModelOptions) -> None:
        own = CascadeLoadOptions.of(options)
        self.name = own.local_llm
        dummy = options.load_format == "dummy"
        folder = fetch(self.name, llm_files(options))
        on_cpu = scheduler.platform.device.type == "cpu"
        sessions = options.max_sessions or (CPU_SESSIONS if on_cpu else ACCELERATOR_SESSIONS)
        self.engine = LanguageModel(
            folder,
            scheduler,
            dummy=dummy,
            max_sessions=sessions + -(-sessions // SESSIONS_PER_EXTRA_CONTEXT),
            max_context=options.max_context,
            memory_fraction=options.memory_fraction,
        )
        self.max_sessions = min(sessions, self.engine.max_sessions)
        # For out-of-band responses, which must not use up a later session's context.
        self.extra_contexts = asyncio.Semaphore(self.engine.max_sessions - self.max_sessions)
        if dummy and not (folder / "tokenizer_config.json").exists():
            folder = fetch(DEFAULT_LLM, TEXT_FILES)
        self.template = ChatTemplate(folder, self.engine.max_context)
        self.calls_tools = self.template.calls_tools
        self.script = self.template.encode_reply(own.dummy_answer) if own.dummy_answer else []

    @property
    def cache_used_ratio(self) -> dict[str, float]:
        return {"llm": self.engine.pool.used_ratio}

    def open(self) -> "LocalChat":
        return LocalChat(self)


class LocalChat:
    is_local = True

    def __init__(self, model: LocalChatModel) -> None:
        self._model = model
        self._template = model.template
        self._window = Window(model.template.count, model.engine.max_context, model.calls_tools)
        self._context = model.engine.open()
        self._context_lock = asyncio.Lock()

    def check(self, settings: Settings) -> None:
        self._window.check(settings)

    async def prepare(self, question: Question) -> None:
        prompt = await self._window.advance(question, early=True)
        variables = template_variables(question.settings)
        ids = await asyncio.to_thread(self._template.encode_ahead, prompt, variables)
        ids = ids[: self._model.engine.max_context]
        # In small steps: a turn that arrives meanwhile waits for one step, and reuses the prefix.
        step = max(self._model.engine.scheduler.platform.max_batch_tokens // 4, 1)
        for end in range(step, len(ids) + step, step):
            async with self._context_lock:
                await self._context.prefill(ids[:end], Ticket.issue(Priority.BACKGROUND, 0))

    async def answer(
        self, question: Question, next_ticket: NextTicket
    ) -> AsyncGenerator[Piece, None]:
        settings = question.settings
        prompt = await self._window.advance(question)
        reply_start = forced_call_start(settings) if prompt.tools else ""
        variables = template_variables(settings)
        ids = await asyncio.to_thread(self._template.encode, prompt, reply_start, variables)
        if variables and len(ids) >= self._model.engine.max_context:  # the window counts without
            raise ResponseFailed("chat_template_kwargs leave no room for a reply in --max-context.")
        reader = ReplyReader([tool.name for tool in settings.tools] if prompt.tools else [])
        detokenize = self._template.detokenizer()
        sampling = _sampling_params(settings.sampling, bool(prompt.tools))
        count, finished = 0, False
        async with (
            self._context_for(question) as context,
            aclosing(context.generate(ids, sampling, next_ticket)) as tokens,
        ):
            step = self._model.engine.scheduler.platform.max_batch_tokens
            for end in range(step, len(ids), step):
                await context.prefill(ids[:end], next_ticket().not_overdue())
            async for drawn in tokens:
                token = self._model.script[count] if self._model.script else drawn
                if finished := token in self._template.stop_ids:
                    break
                count += 1
                text, reply_start = reply_start + detokenize(token), ""
                for piece in reader.feed(text):
                    yield piece
                finished = settings.parallel_tool_calls is False and reader.has_whole_call
                if finished or count == settings.max_output_tokens:
                    break
        if finished:
            for piece in reader.finish():
                yield piece
        yield Finish(not finished, len(ids), count)

    async def close(self) -> None:
        self._context.close()

    @asynccontextmanager
    async def _context_for(self, question: Question) -> AsyncIterator[TextContext]:
        """An out-of-band response runs beside the conversation if it can, or else in turn."""
        if question.out_of_band and not self._model.extra_contexts.locked():
            async with self._model.extra_contexts:
                with closing(self._model.engine.open()) as context:
                    yield context
        else:
            async with self._context_lock:
                yield self._context
