"""From conversation items to chat messages, and which of them still fit the context."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from omni_duplex.core.errors import Refused, ResponseFailed
from omni_duplex.core.items import FunctionCall, FunctionOutput, Item, Message
from omni_duplex.core.settings import Settings
from omni_duplex.models.cascade.chat import Question

DEFAULT_INSTRUCTIONS = (
    "You are a helpful voice assistant. Your words are spoken aloud, so answer in one or two "
    "short, plain sentences, without lists or Markdown."
)
# Stands before a greeting, since some chat templates insist that the user speaks first.
GREETING_PROMPT = "(The conversation begins.)"
# Shares of the prompt's room. Dropping many turns at once leaves the cached prefix valid for long.
KEPT_SHARE = 0.5
EARLY_SHARE = 0.85  # between turns, when nobody waits for the new prefix
MAX_REPLY_RESERVE_TOKENS = 512

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """Messages and tools in the shapes of OpenAI's chat API."""

    messages: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class _Entry:
    """Messages that stay or go together."""

    item: Item  # all of it, since a client may use an id again
    messages: list[Json]


def _entries(items: Sequence[Item], calls_tools: bool) -> list[_Entry]:
    """A call stands right before its output, as servers require, and is left out without one."""
    calls = {item.call_id: item for item in items if isinstance(item, FunctionCall)}
    entries = []
    for item in items:
        if isinstance(item, Message) and item.text and item.text.strip():
            entries.append(_Entry(item, [{"role": item.role, "content": item.text}]))
        elif isinstance(item, FunctionOutput):
            call = calls.pop(item.call_id, None)  # once, however many outputs name it
            entries.append(_Entry(item, _exchange(call if calls_tools else None, item)))
    return entries


def _exchange(call: FunctionCall | None, output: FunctionOutput) -> list[Json]:
    if call is None:
        return [{"role": "user", "content": f"Result of a function call: {output.output}"}]
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    tool_call = {"id": call.call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": call.call_id, "content": output.output},
    ]


def _prompt(settings: Settings, entries: Sequence[_Entry], calls_tools: bool) -> Prompt:
    given = settings.instructions.text.strip() if settings.instructions else ""
    messages = [message for entry in entries for message in entry.messages]
    if given or not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": given or DEFAULT_INSTRUCTIONS})
    spoken = (index for index, each in enumerate(messages) if each["role"] != "system")
    if (first := next(spoken, None)) is not None and messages[first]["role"] == "assistant":
        messages.insert(first, {"role": "user", "content": GREETING_PROMPT})
    merged = []
    for _, group in groupby(messages, key=lambda message: message["role"]):
        *earlier, last = group  # many templates insist that roles alternate
        content = "\n".join(each["content"].rstrip() for each in (*earlier, last)).rstrip()
        merged.append({**last, "content": content} if earlier else last)
    shown = settings.tools if calls_tools and settings.tool_choice != "none" else ()
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
        for tool in shown
    ]
    return Prompt(merged, [{"type": "function", "function": each} for each in functions])


class Window:
    """The stretch of one conversation that the model sees. It moves forward in large steps."""

    def __init__(
        self, count_tokens: Callable[[Prompt], int], max_context: int, calls_tools: bool
    ) -> None:
        self._count_tokens = count_tokens
        self._room_tokens = max_context - min(max_context // 4, MAX_REPLY_RESERVE_TOKENS)
        self._calls_tools = calls_tools
        self._dropped: frozenset[Item] = frozenset()

    def check(self, settings: Settings) -> None:
        tokens, limit = self._count(settings, []), int(EARLY_SHARE * self._room_tokens)
        if tokens > limit:
            raise Refused(
                "context_length_exceeded",
                f"The instructions and tools are too long: about {tokens} tokens, and the limit is "
                f"{limit}. Shorten them, or start the server with a larger --max-context.",
                "session.instructions",
            )

    async def advance(self, question: Question, early: bool = False) -> Prompt:
        """`fit`, on a thread. That may outlive a cancelled task, so it works on a copy."""
        window = copy(self)
        prompt = await asyncio.to_thread(window.fit, question, early)
        self._dropped = window._dropped
        return prompt

    def fit(self, question: Question, early: bool = False) -> Prompt:
        """The prompt for `question`, without its oldest turns if they no longer fit."""
        settings = question.settings
        entries = _entries(question.items, self._calls_tools)
        pinned = list(takewhile(lambda entry: entry.messages[0]["role"] == "system", entries))
        turns = entries[len(pinned) :]
        # A client may delete recent items or bring its own, so the newest item is always kept.
        dropped = frozenset() if question.out_of_band else self._dropped
        kept = [entry for entry in turns[:-1] if entry.item not in dropped] + turns[-1:]
        if self._count(settings, pinned + kept) > self._room_tokens * (EARLY_SHARE if early else 1):
            kept = self._newest(settings, pinned, kept)
            if not question.out_of_band:
                self._dropped = frozenset(e.item for e in turns[: len(turns) - len(kept)])
        return _prompt(settings, pinned + kept, self._calls_tools)

    def _newest(self, settings: Settings, pinned: list[_Entry], kept: list[_Entry]) -> list[_Entry]:
        def tokens_from(start: int) -> int:
            return self._count(settings, pinned + kept[start:])

        fixed = self._count(settings, pinned)
        target = fixed + KEPT_SHARE * (self._room_tokens - fixed)
        starts = [i for i, entry in enumerate(kept) if entry.messages[0]["role"] == "user"] or [0]
        first_fit = bisect_left(starts, True, key=lambda start: tokens_from(start) <= target)
        # Failing that, the last user turn; failing that too, the last item alone.
        for start in (starts[min(first_fit, len(starts) - 1)], max(len(kept) - 1, 0)):
            if tokens_from(start) <= self._room_tokens:
                return kept[start:]
        raise ResponseFailed(
            "The last message is too long for the language model: with the instructions, the "
            f"limit is {self._room_tokens} tokens. The server's --max-context sets it."
        )

    def _count(self, settings: Settings, entries: Sequence[_Entry]) -> int:
        return self._count_tokens(_prompt(settings, entries, self._calls_tools))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with `change` applied to every key and string."""
    match value:
        case str():
            return change(value)
        case dict():
            return {change(key): map_strings(each, change) for key, each in value.items()}
        case list() | tuple():
            return [map_strings(each, change) for each in value]
    return value
