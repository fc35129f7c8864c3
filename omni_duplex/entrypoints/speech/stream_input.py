"""The speech stream's messages, from when they are read until their turn comes."""

import sys
from collections import deque
from enum import Enum
from typing import Any, TypeAlias

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.limits import MIB
from omni_duplex.entrypoints.speech.schemas import InputText, StreamConfig

_MAX_BYTES = 16 * MIB
_ENTRY_BYTES = 64  # what a message counts for, beside its values


class Signal(Enum):
    DONE = "input.done"
    CANCEL = "input.cancel"
    CLOSE = "session.close"


Input: TypeAlias = str | StreamConfig | Signal | Refused  # text; a bad message is its refusal


def parse_input(message: dict[str, Any]) -> Input:
    match message.get("type"):
        case "input.text":
            return parse(InputText, message).text
        case "session.config":
            return parse(StreamConfig, message)
        case "input.done" | "input.cancel" | "session.close" as kind:
            return Signal(kind)
        case kind:
            raise Refused("invalid_value", f"Unknown message type: {kind!r}.", "type")


class InputQueue:
    """Bounded in bytes. A full one still takes a cancel, a close, and the end of its last text."""

    def __init__(self) -> None:
        self.cancel_count = 0  # while one waits, the text ahead of it is not to be spoken
        self.is_closed = False
        self._entries: deque[tuple[Input, int]] = deque()
        self._bytes = 0
        self._last_config: StreamConfig | None = None

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def first(self) -> Input:
        return self._entries[0][0]

    def put(self, entry: Input) -> bool:
        """False if there is no room for it."""
        last = self._entries[-1][0] if self._entries else None
        if entry is Signal.CANCEL:
            if last is Signal.CANCEL:
                return True
            self.cancel_count += 1
        elif self.is_closed and not isinstance(entry, Refused):
            return True
        elif entry is Signal.CLOSE:
            self.is_closed = True
        elif self._bytes >= _MAX_BYTES and not (entry is Signal.DONE and isinstance(last, str)):
            return False
        held: list[object] = []
        match entry:
            case str():
                held = [entry]
            case Refused():
                held = [entry.message]
            case StreamConfig() if self._last_config and entry == self._last_config:
                entry = self._last_config  # a voice that is sent with each utterance is held once
            case StreamConfig():
                held = [entry.model, entry.voice, entry.ref_audio, entry.model_extra]
                self._last_config = entry
        size_bytes = _ENTRY_BYTES + _size_bytes(held)
        self._entries.append((entry, size_bytes))
        self._bytes += size_bytes
        return True

    def drop_first(self) -> None:
        entry, size_bytes = self._entries.popleft()
        self._bytes -= size_bytes
        self.cancel_count -= entry is Signal.CANCEL
        if not self._entries:
            self._last_config = None


def _size_bytes(values: list[object]) -> int:
    """Of decoded JSON. The list grows while it is read, so any depth takes no stack."""
    for value in values:
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
    return sum(map(sys.getsizeof, values))
