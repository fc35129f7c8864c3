"""Validates the events of an upstream's chat completion, and turns them into text and calls."""

import codecs
import json
import logging
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

from httpx_sse import ServerSentEvent
from pydantic import BaseModel, Field, ValidationError, field_validator

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.items import new_id
from omni_duplex.models.cascade.chat import CallPiece, Finish, Piece
from omni_duplex.models.cascade.markup import ReplyReader, slices

logger = logging.getLogger(__name__)

MAX_REPLY_CHARACTERS = 200_000  # text, thoughts and arguments together
MAX_CALLS = 64
MAX_EMPTY_EVENTS = 20_000

_TokenCount: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]


class _Function(BaseModel):
    name: Annotated[str, Field(max_length=256)] | None = None
    arguments: str | None = None

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False, allow_nan=False) if value else None
        return value


class _CallDelta(BaseModel):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None


class _Delta(BaseModel):
    content: str | None = None
    reasoning: Any = None  # thoughts go by two names, and are only counted
    reasoning_content: Any = None
    tool_calls: Annotated[list[_CallDelta], Field(max_length=16 * MAX_CALLS)] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(BaseModel):
    choices: Annotated[list[_Choice], Field(max_length=16)] | None = None
    error: Any = None
    usage: Any = None  # validated apart, since a reply is good without it


class _Usage(BaseModel):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None


class _SurrogateJoiner:
    """JSON escapes are UTF-16, so a character can span chunks. A lone half becomes U+FFFD."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")

    def feed(self, text: str, final: bool = False) -> str:
        return self._decoder.decode(text.encode("utf-16-le", "surrogatepass"), final)


class _Call:
    def __init__(self, name: str, upstream_id: str | int | None) -> None:
        self.upstream_id_hash = hash(upstream_id)
        self.id = new_id("call")  # our own: some servers number calls from zero in every reply
        self.name = name
        self._joiner = _SurrogateJoiner()
        self._unsent: list[str] = []
        self._has_arguments = False

    def add(self, arguments: str) -> None:
        self._has_arguments |= bool(arguments)
        self._unsent += slices(self._joiner.feed(arguments))

    def take(self, final: bool = False) -> Iterator[CallPiece]:
        if final:
            self._unsent += slices(self._joiner.feed("" if self._has_arguments else "{}", final))
        deltas, self._unsent = self._unsent, []
        return (CallPiece(self.id, self.name, delta) for delta in deltas)


class Completion:
    """An upstream may interleave its calls and text, but a response has one open item at a time.

    So text streams until the first call, then that call does, and the rest waits for the end.
    """

    def __init__(self) -> None:
        self.characters = 0  # grows with every event that makes progress
        self.finish_reason: str | None = None
        self.is_over = False  # no more events are wanted
        self._empty_events = 0
        self._usage: object = {}
        self._joiner = _SurrogateJoiner()
        self._reader = ReplyReader()
        self._text_after_call: list[str] = []
        self._calls: list[_Call] = []
        self._calls_by_index: dict[int, _Call] = {}

    def feed(self, event: ServerSentEvent) -> Iterator[Piece]:
        data, characters_before = event.data.strip(), self.characters
        if event.event == "error":
            raise _upstream_failure(data)
        if data == "[DONE]":
            self.finish_reason, self.is_over = self.finish_reason or "stop", True
        elif data and event.event != "ping":
            yield from self._feed_chunk(_parse(data))
        self._empty_events += self.characters == characters_before
        if self.characters > MAX_REPLY_CHARACTERS:
            self.finish_reason, self.is_over = "length", True
        elif self._empty_events > MAX_EMPTY_EVENTS:
            raise ResponseFailed(
                f"The language model's server sent over {MAX_EMPTY_EVENTS} empty events."
            )

    def finish(self) -> Iterator[Piece]:
        if self.finish_reason is None:
            raise ResponseFailed("The language model's server broke off its reply.")
        for call in self._calls:
            yield from call.take(final=True)
        text = "".join(self._text_after_call) + self._joiner.feed("", final=True)
        yield from self._reader.feed(text if text.strip() else "")
        yield from self._reader.finish()
        try:
            usage = _Usage.model_validate(self._usage)
        except ValidationError:
            logger.warning("The language model's server sent a malformed usage; reporting none.")
            usage = _Usage()
        cut_short = self.finish_reason == "length"
        yield Finish(cut_short, usage.prompt_tokens or 0, usage.completion_tokens or 0)

    def _feed_chunk(self, chunk: _Chunk) -> Iterator[Piece]:
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if chunk.error or choice.finish_reason in ("error", "abort"):
            raise _upstream_failure(chunk.error or choice.finish_reason)
        self._usage = chunk.usage or self._usage
        self.finish_reason = choice.finish_reason or self.finish_reason
        delta = choice.delta or _Delta()
        if isinstance(thought := delta.reasoning or delta.reasoning_content, str):
            self._count(thought)
        text = self._joiner.feed(self._count(delta.content or ""))
        if self._calls:
            self._text_after_call.append(text)
        else:
            yield from self._reader.feed(text)
        for call in delta.tool_calls or ():
            if self.characters <= MAX_REPLY_CHARACTERS:
                self._feed_call(call)
        if self._calls:
            yield from self._calls[0].take()

    def _feed_call(self, delta: _CallDelta) -> None:
        index, function = delta.index or 0, delta.function or _Function()
        call = self._calls_by_index.get(index)
        # Some servers give every call the same index, and tell them apart by id.
        if not call or (function.name and delta.id and hash(delta.id) != call.upstream_id_hash):
            if not function.name:
                raise ResponseFailed("The language model's server sent a call without a name.")
            if len(self._calls) == MAX_CALLS:
                raise ResponseFailed(f"The language model made more than {MAX_CALLS} calls.")
            self._count(function.name)
            call = self._calls_by_index[index] = _Call(function.name, delta.id)
            self._calls.append(call)
        call.add(self._count(function.arguments or ""))

    def _count(self, text: str) -> str:
        """The part of `text` that the reply still has room for."""
        room = max(MAX_REPLY_CHARACTERS - self.characters, 0)
        self.characters += len(text)
        return text[:room]


def _parse(data: str) -> _Chunk:
    try:
        return _Chunk.model_validate(json.loads(data))  # pydantic's parser refuses half a pair
    except (ValueError, RecursionError) as error:
        logger.warning("The language model's server sent %.300r", data)
        raise ResponseFailed("The language model's server sent a malformed reply.") from error


def _upstream_failure(error: object) -> ResponseFailed:
    logger.warning("The language model's server failed: %.300r", error)
    return ResponseFailed("The language model's server failed during the reply.")
