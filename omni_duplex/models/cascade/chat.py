"""What the cascade asks of a chat model, whether it runs on the engine or behind a URL."""

import re
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from omni_duplex.core.items import Item
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Settings


def without_surrogates(text: str) -> str:
    """JSON can carry lone surrogates, which neither UTF-8 nor a tokenizer takes."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


@dataclass(frozen=True)
class Question:
    settings: Settings
    items: tuple[Item, ...]  # with their transcripts filled in
    out_of_band: bool = False


@dataclass(frozen=True)
class CallPiece:
    call_id: str
    name: str
    delta: str  # of the JSON arguments


@dataclass(frozen=True)
class Finish:
    cut_short: bool = False
    input_tokens: int = 0
    output_tokens: int = 0


Piece: TypeAlias = str | CallPiece | Finish
NextTicket: TypeAlias = Callable[[], Ticket]  # says when the next token is needed


class Chat(Protocol):
    """One session's share of a chat model."""

    is_local: bool  # so an answer that is thrown away costs nobody else

    def check(self, settings: Settings) -> None:
        """Raise `Refused` if the instructions and tools leave no room for a conversation."""

    async def prepare(self, question: Question) -> None:
        """Prefill in the background for a user turn that will follow `question`."""

    def answer(self, question: Question, next_ticket: NextTicket) -> AsyncGenerator[Piece, None]:
        """Text and calls, then one `Finish`. Closing the generator stops the work."""

    async def close(self) -> None: ...


class ChatModel(Protocol):
    name: str
    calls_tools: bool
    max_sessions: int

    @property
    def cache_used_ratio(self) -> dict[str, float]: ...

    def open(self) -> Chat: ...
