"""A chat model behind an OpenAI-compatible URL, such as vLLM's."""

import asyncio
import json
import logging
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, Field, NonNegativeInt

from omni_duplex.core.errors import ResponseFailed, SetupError
from omni_duplex.core.settings import Settings, Tool
from omni_duplex.core.upstream import Outcome
from omni_duplex.models.cascade.capacity import MAX_SESSIONS
from omni_duplex.models.cascade.chat import NextTicket, Piece, Question, without_surrogates
from omni_duplex.models.cascade.completion import Completion
from omni_duplex.models.cascade.http_body import BodyDecoder, read_events, read_slices
from omni_duplex.models.cascade.options import CascadeLoadOptions, template_variables
from omni_duplex.models.cascade.prompt import Json, Prompt, Window, map_strings
from omni_duplex.models.cascade.upstream_monitor import UpstreamMonitor
from omni_duplex.models.options import ModelOptions

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0
TOKEN_TIMEOUT_S = 30.0
USAGE_TIMEOUT_S = 2.0  # from the finish reason to `[DONE]`
BODY_END_TIMEOUT_S = 0.05  # from `[DONE]` to the body's end
WARM_UP_TIMEOUT_S = 300.0
DEFAULT_MAX_CONTEXT = 8192
SESSION_HEADER = "X-Session-Id"
MAX_ERROR_BYTES = 64 << 10
MAX_START_UP_BYTES = 8 << 20  # a gateway lists thousands of models
BYTES_PER_TOKEN = 3  # the upstream's tokenizer is unknown, so err towards too many tokens

# The start of a control token in the common chat formats. The upstream would obey it.
_CONTROL_START = re.compile(
    r"<(?=[|｜]|/?(?:s|bos|eos|think|tool_call|tool_response|(?:start|end)_of_\w+)>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+)\])"
)
_WORD_JOINER = "\u2060"


def _defuse(text: str) -> str:
    return _CONTROL_START.sub(rf"\g<0>{_WORD_JOINER}", without_surrogates(text))


def _estimate_tokens(prompt: Prompt) -> int:
    text = json.dumps(vars(prompt), ensure_ascii=False)
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


class _ModelCard(BaseModel):
    id: Annotated[str, Field(max_length=1024)]
    owned_by: object = None
    max_model_len: NonNegativeInt | None = None


class _ModelList(BaseModel):
    data: Annotated[list[_ModelCard], Field(fail_fast=True)]


class Upstream:
    """Where the server is and how to reach it."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise SetupError(f"--llm-url is not a URL: {error}") from error
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise SetupError("--llm-url must look like http://127.0.0.1:8001/v1")
        base = parsed.copy_with(path=parsed.path.rstrip("/") or "/v1")
        self.address = str(base.copy_with(username=None, password=None, query=None))
        authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.client_options: dict[str, Any] = {
            "base_url": base,
            "headers": {"Accept-Encoding": "gzip", **authorization},
            "verify": httpx.create_ssl_context(),  # slow to make, so all sessions share it
            "trust_env": base.host not in ("localhost", "127.0.0.1", "::1"),  # proxies
        }

    def answers(self) -> bool:
        try:
            with (
                httpx.Client(**self.client_options, timeout=CONNECT_TIMEOUT_S) as client,
                client.stream("GET", "models") as reply,
            ):
                return not reply.is_server_error
        except httpx.TransportError:
            return False


class RemoteChatModel:
    def __init__(self, upstream: Upstream, options: ModelOptions) -> None:
        """Find the model, warm it up and learn whether it takes tools."""
        self.upstream = upstream
        self.max_sessions = options.max_sessions or MAX_SESSIONS  # until the cascade has measured
        self.monitor = UpstreamMonitor(upstream.address, upstream.answers)
        self.cache_used_ratio: dict[str, float] = {}
        timeout = httpx.Timeout(WARM_UP_TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
        try:
            with httpx.Client(**upstream.client_options, timeout=timeout) as client:
                card = self._find_model(client, CascadeLoadOptions.of(options).llm)
                self.name = card.id
                self.max_tokens_field = self._find_max_tokens_field(client)
                self.calls_tools = self._takes_tools(client)
        except (httpx.HTTPError, ValueError, ResponseFailed) as error:
            raise SetupError(
                f"--llm-url {upstream.address} does not answer as an OpenAI-compatible server: "
                f"{error!r:.300}. Start that server first."
            ) from error
        self.is_vllm = card.owned_by == "vllm"
        limits = filter(None, [options.max_context, card.max_model_len])
        self.max_context: int = min(limits, default=DEFAULT_MAX_CONTEXT)

    def open(self) -> "RemoteChat":
        return RemoteChat(self)

    def _find_model(self, client: httpx.Client, name: str | None) -> _ModelCard:
        listing = _fetch(client, "models")
        if name and listing.status_code == httpx.codes.NOT_FOUND:
            return _ModelCard(id=name)
        if not listing.is_success:
            raise self._refusal(listing)
        cards = _ModelList.model_validate_json(listing.content).data
        if name:
            return next((card for card in cards if card.id == name), _ModelCard(id=name))
        if len(cards) != 1:
            names = ", ".join(card.id for card in cards[:10]) or "no model"
            raise SetupError(f"{self.upstream.address} serves {names}. Choose one with --llm.")
        return cards[0]

    def _find_max_tokens_field(self, client: httpx.Client) -> str:
        """The older name goes first: a server may ignore the newer one silently."""
        refusals = []
        for field in ("max_tokens", "max_completion_tokens"):
            if (reply := self._warm_up(client, {field: 1})).is_success:
                return field
            refusals.append(reply)
        raise self._refusal(*refusals)

    def _takes_tools(self, client: httpx.Client) -> bool:
        """vLLM does only if it was started with a call parser."""
        function = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
        tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "auto"}
        reply = self._warm_up(client, {self.max_tokens_field: 1, **tools})
        if reply.is_error:
            logger.info("%s refuses tools: %s", self.upstream.address, _reason(reply))
        return reply.is_success

    def _warm_up(self, client: httpx.Client, fields: Json) -> httpx.Response:
        body = {"model": self.name, "messages": [{"role": "user", "content": "Hello"}], **fields}
        return _fetch(client, "chat/completions", body)

    def _refusal(self, *replies: httpx.Response) -> SetupError:
        answers = dict.fromkeys(f"{reply.status_code}: {_reason(reply)}" for reply in replies)
        return SetupError(f"--llm-url {self.upstream.address} answered {', then '.join(answers)}")


def _fetch(client: httpx.Client, path: str, body: Json | None = None) -> httpx.Response:
    """A whole response at start-up, bounded in size and in time."""
    deadline_s, content = time.monotonic() + WARM_UP_TIMEOUT_S, bytearray()
    with client.stream("POST" if body else "GET", path, json=body) as reply:
        decoder = BodyDecoder(reply, MAX_START_UP_BYTES)
        for raw in reply.iter_raw():
            content += b"".join(decoder.feed(raw))
            if time.monotonic() > deadline_s:
                raise httpx.ReadTimeout(f"{path} did not end in {WARM_UP_TIMEOUT_S:.0f} s")
    return httpx.Response(reply.status_code, content=bytes(content))


def _reason(reply: httpx.Response) -> str:
    try:
        body = reply.json()
        return without_surrogates(str(body.get("error", body)["message"])[:300])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return reply.reason_phrase


class _BadRequest(ResponseFailed):
    """The upstream works, and found fault with one session's request."""


class RemoteChat:
    is_local = False

    def __init__(self, model: RemoteChatModel) -> None:
        self._model = model
        self._window = Window(_estimate_tokens, model.max_context, model.calls_tools)
        self._client = httpx.AsyncClient(
            **model.upstream.client_options, timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S)
        )

    def check(self, settings: Settings) -> None:
        self._window.check(settings)

    async def prepare(self, question: Question) -> None:
        """The upstream keeps its own cache of prefixes, so there is nothing to do ahead."""

    async def answer(
        self, question: Question, next_ticket: NextTicket
    ) -> AsyncGenerator[Piece, None]:
        prompt = await self._window.advance(question)
        body = self._body(prompt, question.settings)
        session_id = question.settings.session_id
        headers = {SESSION_HEADER: session_id} if session_id else {}
        request = self._client.build_request("POST", "chat/completions", json=body, headers=headers)
        outcome: Outcome = "cancelled"
        try:
            async with aclosing(self._stream(request)) as pieces:
                async for piece in pieces:
                    yield piece
            outcome = "completed"
        except ResponseFailed as failure:
            outcome = "refused" if isinstance(failure, _BadRequest) else "failed"
            raise
        finally:
            self._model.monitor.count(outcome)

    async def _stream(self, request: httpx.Request) -> AsyncGenerator[Piece, None]:
        try:
            async with asyncio.timeout(TOKEN_TIMEOUT_S):
                reply = await self._client.send(request, stream=True)
            # Closing the reply drops the connection, which is how an upstream learns to stop.
            async with aclosing(reply), aclosing(_read_pieces(reply)) as pieces:
                if not reply.is_success:
                    raise await self._failure(reply)
                async for piece in pieces:
                    yield piece
                    await asyncio.sleep(0)  # one event can hold many pieces
        except (TimeoutError, httpx.TimeoutException) as error:
            raise ResponseFailed("The language model's server did not answer in time.") from error
        except httpx.DecodingError as error:
            raise ResponseFailed("The language model's server sent malformed gzip.") from error
        except httpx.HTTPError as error:
            logger.warning("%s failed: %.300r", self._model.upstream.address, error)
            raise ResponseFailed("The connection to the language model's server failed.") from error

    async def close(self) -> None:
        await self._client.aclose()

    def _body(self, prompt: Prompt, settings: Settings) -> Json:
        sampling, choice = settings.sampling, settings.tool_choice
        max_tokens = settings.max_output_tokens
        if max_tokens:  # vLLM refuses a limit that reaches past its context
            max_tokens = min(max_tokens, self._model.max_context - _estimate_tokens(prompt))
        body = {
            "model": self._model.name,
            "messages": map_strings(prompt.messages, _defuse),
            "stream": True,
            "stream_options": {"include_usage": True},
            self._model.max_tokens_field: max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
        }
        if prompt.tools:
            body["tools"] = map_strings(prompt.tools, _defuse)
            body["tool_choice"] = (
                {"type": "function", "function": {"name": choice.name}}
                if isinstance(choice, Tool)
                else choice
            )
            body["parallel_tool_calls"] = settings.parallel_tool_calls
        variables = template_variables(settings)
        if self._model.is_vllm:  # other servers may refuse fields that OpenAI does not have
            body["top_k"] = sampling.top_k
            variables.setdefault("enable_thinking", False)
        body["chat_template_kwargs"] = map_strings(variables, _defuse) or None
        return {key: value for key, value in body.items() if value is not None}

    async def _failure(self, reply: httpx.Response) -> ResponseFailed:
        content = b""
        with suppress(ResponseFailed, TimeoutError, httpx.HTTPError):  # the status will do
            async with asyncio.timeout(TOKEN_TIMEOUT_S):
                content = b"".join([data async for data in read_slices(reply, MAX_ERROR_BYTES)])
        reply = httpx.Response(reply.status_code, content=content)
        logger.warning("%s answered: %s", self._model.upstream.address, _reason(reply))
        # Only a complaint about the request is the client's business.
        about_request = reply.status_code == httpx.codes.BAD_REQUEST
        return (_BadRequest if about_request else ResponseFailed)(
            f"The language model's server answered {reply.status_code}: "
            + (_reason(reply) if about_request else reply.reason_phrase)
        )


async def _read_pieces(reply: httpx.Response) -> AsyncGenerator[Piece, None]:
    """Only progress restarts the timeout, and the time that the caller takes does not count."""
    completion, clock = Completion(), asyncio.get_running_loop().time
    progress_s = clock()
    async with aclosing(read_events(reply)) as events:
        while not completion.is_over:
            timeout_s = USAGE_TIMEOUT_S if completion.finish_reason else TOKEN_TIMEOUT_S
            try:
                async with asyncio.timeout_at(progress_s + timeout_s):
                    event = await anext(events, None)
            except (TimeoutError, httpx.TransportError):
                if not completion.finish_reason:
                    raise
                break  # the reply is whole, and only its usage can be missing
            if event is None:
                break
            before = completion.characters, bool(completion.finish_reason)
            for piece in completion.feed(event):
                yield piece
            if (completion.characters, bool(completion.finish_reason)) != before:
                progress_s = clock()
        # A connection serves the next turn only if its body was read to the end.
        with suppress(ResponseFailed, TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(BODY_END_TIMEOUT_S):
                await anext(events, None)
    await reply.aclose()
    for piece in completion.finish():
        yield piece
