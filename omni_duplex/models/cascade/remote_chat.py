"""A chat model behind an OpenAI-compatible URL, such as vLLM's."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

import httpx

from omni_duplex.core.errors import SetupError
from omni_duplex.core.items import new_id
from omni_duplex.core.settings import Settings, Tool
from omni_duplex.models.cascade.chat import (
    CallPiece,
    Deadline,
    Finish,
    Piece,
    Question,
    ResponseFailed,
)
from omni_duplex.models.cascade.markup import ReplyReader
from omni_duplex.models.cascade.prompt import Json, Prompt, Window, map_strings
from omni_duplex.models.options import ModelOptions

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0
TOKEN_TIMEOUT_S = 30.0
WARM_UP_TIMEOUT_S = 300.0
DEFAULT_MAX_CONTEXT = 8192
DEFAULT_MAX_SESSIONS = 32
MAX_REPLY_CHARACTERS = 200_000
BYTES_PER_TOKEN = 3  # the upstream's tokenizer is unknown, so err towards too many tokens

# The start of a control token in the common chat formats. The upstream would obey it.
_CONTROL_START = re.compile(
    r"<(?=[|｜]|/?(?:s|bos|eos|think|tool_call|tool_response|(?:start|end)_of_\w+)>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+)\])"
)
_WORD_JOINER = "\u2060"


def _defuse(text: str) -> str:
    text = re.sub("[\ud800-\udfff]", "\ufffd", text)
    return _CONTROL_START.sub(rf"\g<0>{_WORD_JOINER}", text)


def _estimate_tokens(prompt: Prompt) -> int:
    text = json.dumps(vars(prompt), ensure_ascii=False)
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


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
        self.client_options: dict[str, Any] = {
            "base_url": base,
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "verify": httpx.create_ssl_context(),  # slow to make, so all sessions share it
            "trust_env": base.host not in ("localhost", "127.0.0.1", "::1"),  # proxies
        }

    def answers(self) -> bool:
        try:
            with httpx.Client(**self.client_options, timeout=CONNECT_TIMEOUT_S) as client:
                return not client.get("models").is_server_error
        except httpx.TransportError:
            return False


class RemoteChatModel:
    def __init__(self, upstream: Upstream, options: ModelOptions) -> None:
        """Find the model, warm it up and learn whether it takes tools."""
        self.upstream = upstream
        self.max_sessions = options.max_sessions or DEFAULT_MAX_SESSIONS
        self.cache_used_ratio: dict[str, float] = {}
        timeout = httpx.Timeout(WARM_UP_TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
        try:
            with httpx.Client(**upstream.client_options, timeout=timeout) as client:
                card = self._find_model(client, options.llm)
                self.name: str = card["id"]
                self.calls_tools = self._warm_up(client)
        except httpx.HTTPStatusError as error:
            reply = error.response
            raise SetupError(
                f"--llm-url {upstream.address} answered {reply.status_code}: {_reason(reply)}"
            ) from error
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise SetupError(
                f"--llm-url {upstream.address} does not answer as an OpenAI-compatible server: "
                f"{error!r}. Start that server first."
            ) from error
        self.is_vllm = card.get("owned_by") == "vllm"
        limits = filter(None, [options.max_context, card.get("max_model_len")])
        self.max_context: int = min(limits, default=DEFAULT_MAX_CONTEXT)

    def open(self) -> "RemoteChat":
        return RemoteChat(self)

    def _find_model(self, client: httpx.Client, name: str | None) -> Json:
        listing = client.get("models")
        if name and listing.status_code == httpx.codes.NOT_FOUND:
            return {"id": name}
        cards: list[Json] = listing.raise_for_status().json()["data"]
        if name:
            return next((card for card in cards if card["id"] == name), {"id": name})
        if len(cards) != 1:
            names = ", ".join(card["id"] for card in cards[:10]) or "no model"
            raise SetupError(f"{self.upstream.address} serves {names}. Choose one with --llm.")
        return cards[0]

    def _warm_up(self, client: httpx.Client) -> bool:
        """Whether the server takes tools. vLLM does only if it was started with a call parser."""
        messages = [{"role": "user", "content": "Hello"}]
        body = {"model": self.name, "messages": messages, "max_tokens": 1}
        function = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
        tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "auto"}
        client.post("chat/completions", json=body).raise_for_status()
        reply = client.post("chat/completions", json={**body, **tools})
        if reply.is_error:
            logger.info("%s refuses tools: %s", self.upstream.address, _reason(reply))
        return reply.is_success


def _reason(reply: httpx.Response) -> str:
    try:
        body = reply.json()
        return str(body.get("error", body)["message"])[:300]
    except (ValueError, KeyError, TypeError, AttributeError):
        return reply.reason_phrase


class RemoteChat:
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

    async def answer(self, question: Question, deadline: Deadline) -> AsyncGenerator[Piece, None]:
        prompt = await asyncio.to_thread(self._window.fit, question)
        reading = _Reading()
        try:
            async with aclosing(self._stream(self._body(prompt, question.settings))) as chunks:
                async for chunk in chunks:
                    for piece in reading.feed(chunk):
                        yield piece
                    if reading.characters > MAX_REPLY_CHARACTERS:
                        reading.finish_reason = "length"
                        break
            for piece in reading.finish():
                yield piece
        except (TimeoutError, httpx.TimeoutException) as error:
            raise ResponseFailed("The language model's server did not answer in time.") from error
        except httpx.HTTPError as error:
            logger.warning("%s failed: %r", self._model.upstream.address, error)
            raise ResponseFailed("The connection to the language model's server failed.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ResponseFailed("The language model's server sent a malformed reply.") from error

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
            "max_tokens": max_tokens,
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
        if self._model.is_vllm:  # other servers refuse fields that OpenAI does not have
            body |= {"top_k": sampling.top_k, "chat_template_kwargs": {"enable_thinking": False}}
        return {key: value for key, value in body.items() if value is not None}

    async def _stream(self, body: Json) -> AsyncGenerator[Json, None]:
        """Closing it drops the connection, which is how an upstream learns to stop."""
        request = self._client.build_request("POST", "chat/completions", json=body)
        async with asyncio.timeout(TOKEN_TIMEOUT_S):
            reply = await self._client.send(request, stream=True)
        async with aclosing(reply):
            if not reply.is_success:
                await asyncio.wait_for(reply.aread(), TOKEN_TIMEOUT_S)
                logger.warning("%s answered: %s", self._model.upstream.address, _reason(reply))
                # Only a complaint about the request is the client's business.
                about_request = reply.status_code == httpx.codes.BAD_REQUEST
                raise ResponseFailed(
                    f"The language model's server answered {reply.status_code}: "
                    + (_reason(reply) if about_request else reply.reason_phrase)
                )
            lines = reply.aiter_lines()
            while (data := await _next_data(lines)) is not None:
                if data != "[DONE]":  # read on, so that the connection serves the next turn
                    yield json.loads(data)


async def _next_data(lines: AsyncIterator[str]) -> str | None:
    """The next server-sent event. Keep-alive comments do not count as progress."""
    async with asyncio.timeout(TOKEN_TIMEOUT_S):
        async for line in lines:
            if line.startswith("data:"):
                return line.removeprefix("data:").strip()
    return None


class _Reading:
    """One streamed chat completion."""

    def __init__(self) -> None:
        self.characters = 0
        self.finish_reason: str | None = None
        self._reader = ReplyReader()
        self._usage: Json = {}
        self._calls: dict[int, tuple[str, str]] = {}  # id and name, by the upstream's index
        self._without_arguments: tuple[str, str] | None = None

    def feed(self, chunk: Json) -> Iterator[Piece]:
        if error := chunk.get("error"):
            logger.warning("The language model's server failed: %r", error)
            raise ResponseFailed("The language model's server failed during the reply.")
        self._usage = chunk.get("usage") or self._usage
        for choice in (chunk.get("choices") or [])[:1]:
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or {}
            self.characters += len(delta.get("content") or "")
            yield from self._reader.feed(delta.get("content") or "")
            for call in delta.get("tool_calls") or []:
                yield from self._feed_call(call.get("index", 0), call.get("function") or {})

    def finish(self) -> Iterator[Piece]:
        if self.finish_reason is None:
            raise ResponseFailed("The language model's server broke off its reply.")
        yield from self._close_call()
        yield from self._reader.finish()
        counts = (self._usage.get(key) or 0 for key in ("prompt_tokens", "completion_tokens"))
        yield Finish(self.finish_reason == "length", *counts)

    def _feed_call(self, index: int, function: Json) -> Iterator[CallPiece]:
        if index not in self._calls:
            yield from self._close_call()
            # Our own id: some servers number calls from zero in every reply.
            self._calls[index] = self._without_arguments = new_id("call"), function["name"]
        if arguments := function.get("arguments"):
            self.characters += len(arguments)
            self._without_arguments = None
            yield CallPiece(*self._calls[index], arguments)

    def _close_call(self) -> Iterator[CallPiece]:
        if self._without_arguments:
            yield CallPiece(*self._without_arguments, "{}")
