"""Delegation in the Responses form. The model's own tool calls stand for the backend's."""

import itertools
import time
from collections.abc import Iterator

from omni_duplex.core.errors import Refused
from omni_duplex.core.events import ResponseDone
from omni_duplex.core.items import MAX_ITEMS, FunctionCall, Message
from omni_duplex.core.outputs import Ending
from omni_duplex.entrypoints.realtime.protocol.objects import Json

# Being talked over ends the speech, and is no fault of the delegated work.
_STATUS_BY_ENDING = {Ending.FAILED: "failed", Ending.MAX_OUTPUT_TOKENS: "incomplete"}


def calls_of(done: ResponseDone) -> list[FunctionCall]:
    """Those that the client is to answer."""
    if done.outcome.ending in _STATUS_BY_ENDING:
        return []
    calls = (item for item in done.output if isinstance(item, FunctionCall))
    return [call for call in calls if call.status == "completed"]


class OpenCalls:
    """The function calls that await their output, and the delegation that they belong to."""

    def __init__(self) -> None:
        self.answered_delegation_id: str | None = None
        self._delegation_ids: dict[str, str | None] = {}  # by call

    def add(self, call_id: str, delegation_id: str | None) -> None:
        self._delegation_ids[call_id] = delegation_id
        if len(self._delegation_ids) > MAX_ITEMS:  # the conversation has forgotten that one
            del self._delegation_ids[next(iter(self._delegation_ids))]

    def check_open(self, call_id: str) -> None:
        if call_id not in self._delegation_ids:
            message = f"No function call with the id {call_id!r} awaits an output."
            raise Refused("invalid_value", message, "item.call_id")

    def answer(self, call_id: str) -> None:
        self.answered_delegation_id = self._delegation_ids.pop(call_id)

    def check_complete(self) -> None:
        """Before a continuation. Calls of other delegations may stay open."""
        open_calls = self._delegation_ids.items()
        if missing := [call for call, owner in open_calls if owner == self.answered_delegation_id]:
            message = f"These function calls still await an output: {', '.join(missing)}."
            raise Refused("missing_function_call_output", message)


def response_events(done: ResponseDone, model: str) -> Iterator[Json]:
    """A finished response, as the Responses API would have streamed it."""
    numbers = itertools.count()
    for event in _unnumbered_events(done, model):
        yield event | {"sequence_number": next(numbers)}


def _unnumbered_events(done: ResponseDone, model: str) -> Iterator[Json]:
    outcome = done.outcome
    response = {
        "object": "response",
        "id": done.response.id,
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": done.response.settings.parallel_tool_calls is not False,
    }
    yield {"type": "response.created", "response": response}
    calls = calls_of(done)
    for index, item in enumerate(i for i in done.output if isinstance(i, Message) or i in calls):
        yield from _item_events(item, index)
    status = _STATUS_BY_ENDING.get(outcome.ending, "completed")
    ended: Json = {
        "status": status,
        "usage": {
            "input_tokens": outcome.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": outcome.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": outcome.input_tokens + outcome.output_tokens,
        },
    }
    if status == "failed":
        ended["error"] = {"code": "server_error", "message": outcome.error or ""}
    elif status == "incomplete":
        ended["incomplete_details"] = {"reason": "max_output_tokens"}
    yield {"type": f"response.{status}", "response": response | ended}


def _item_events(item: Message | FunctionCall, index: int) -> Iterator[Json]:
    place = {"item_id": item.id, "output_index": index}
    opened: Json
    if isinstance(item, FunctionCall):
        opened = {"type": "function_call", "call_id": item.call_id, "name": item.name}
        empty: Json = {"arguments": ""}
        filled: Json = {"arguments": item.arguments or "{}"}
        delta: Json = {"type": "response.function_call_arguments.delta", "delta": item.arguments}
    else:
        opened, empty = {"type": "message", "role": "assistant"}, {"content": []}
        filled = {"content": [{"type": "output_text", "text": item.text, "annotations": []}]}
        delta = {"type": "response.output_text.delta", "delta": item.text}
        delta |= {"content_index": 0, "logprobs": []}
    opened["id"] = item.id
    begun = opened | empty | {"status": "in_progress"}
    yield {"type": "response.output_item.added", "output_index": index, "item": begun}
    yield delta | place
    finished = opened | filled | {"status": item.status}
    yield {"type": "response.output_item.done", "output_index": index, "item": finished}
