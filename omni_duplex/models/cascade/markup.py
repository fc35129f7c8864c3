"""Reads a model's reply as it streams: drops its thoughts and picks out its function calls."""

import json
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.items import new_id
from omni_duplex.core.settings import Settings, Tool
from omni_duplex.models.cascade.chat import CallPiece, without_surrogates

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
THOUGHT_START, THOUGHT_END = "<think>", "</think>"
_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_MAX_HEAD_CHARACTERS = 1024  # a call whose arguments have not begun by then is read at its end
_SLICE_CHARACTERS = 256


def slices(text: str) -> Iterator[str]:
    """`text` in parts short enough to handle without holding up the event loop."""
    return (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))


def forced_call_start(settings: Settings) -> str:
    """The prefix that the reply is made to begin with, so that it obeys `tool_choice`."""
    choice = settings.tool_choice
    if choice == "required" and len(settings.tools) == 1:
        choice = settings.tools[0]
    if isinstance(choice, Tool):
        return f'{CALL_START}\n{{"name": {json.dumps(choice.name)}, "arguments":'
    return f'{CALL_START}\n{{"name": "' if choice == "required" else ""


class _Part(Enum):
    TEXT = auto()
    THOUGHT = auto()
    CALL_HEAD = auto()
    ARGUMENTS = auto()
    CALL_TAIL = auto()


class ReplyReader:
    """Takes `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for a call.

    Text is read a slice at a time and little is kept unread, so the work is linear in its length.
    """

    def __init__(self, tool_names: Collection[str] = ()) -> None:
        self.has_whole_call = False
        self._tool_names = tool_names
        self._starts = {THOUGHT_START: _Part.THOUGHT}
        if tool_names:
            self._starts[CALL_START] = _Part.CALL_HEAD
        self._start_tag = re.compile("|".join(self._starts))
        self._part = _Part.TEXT
        self._unread = ""
        self._long_head: list[str] = []
        self._in_text = False  # blank space before text, or between calls, is not a message
        self._call_id = self._name = ""
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str) -> Iterator[str | CallPiece]:
        for each in slices(text):
            self._unread += each
            yield from self._read()

    def finish(self) -> Iterator[str | CallPiece]:
        """The model ended its reply by itself."""
        if self._part is _Part.CALL_HEAD:
            yield from self.feed(CALL_END)
        if self._part is _Part.ARGUMENTS:
            raise ResponseFailed("The language model left a function call unfinished.")
        if self._part is _Part.TEXT and self._unread:
            yield self._unread

    def _read(self) -> Iterator[str | CallPiece]:
        while True:
            part = self._part
            match part:
                case _Part.TEXT:
                    yield from self._read_text()
                case _Part.THOUGHT:
                    self._skip_past(THOUGHT_END)
                case _Part.CALL_HEAD:
                    yield from self._read_head()
                case _Part.ARGUMENTS:
                    yield from self._read_arguments()
                case _Part.CALL_TAIL:
                    self._skip_past(CALL_END)
            if self._part is part:
                return

    def _read_text(self) -> Iterator[str]:
        unread = self._unread if self._in_text else self._unread.lstrip()
        if tag := self._start_tag.search(unread):
            end, self._part, self._unread = tag.start(), self._starts[tag[0]], unread[tag.end() :]
        else:
            end = unread.rfind("<")
            if end < 0 or not any(start.startswith(unread[end:]) for start in self._starts):
                end = len(unread)
            self._unread = unread[end:]  # what may yet become a tag
        if end:
            self._in_text = True
            yield unread[:end]

    def _skip_past(self, tag: str) -> None:
        _, found, rest = self._unread.partition(tag)
        self._unread = rest if found else self._unread[-len(tag) :]
        if found:
            self._part = _Part.TEXT

    def _read_head(self) -> Iterator[CallPiece]:
        if not self._long_head and (head := _CALL_HEAD.match(self._unread)):
            self._begin_call(head[1])
            self._part, self._unread = _Part.ARGUMENTS, self._unread[head.end() :]
        elif CALL_END in self._unread:  # an unusual layout, which cannot be streamed
            source = "".join(self._long_head) + self._unread.partition(CALL_END)[0]
            self._long_head.clear()
            try:
                call = json.loads(source)
                name, arguments = str(call["name"]), call.get("arguments", {})
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise ResponseFailed("The language model wrote a malformed call.") from error
            self._begin_call(name)
            self._part, self.has_whole_call = _Part.CALL_TAIL, True
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            yield CallPiece(self._call_id, name, without_surrogates(text))
        elif len(self._unread) > _MAX_HEAD_CHARACTERS:
            self._long_head.append(self._unread[: -len(CALL_END)])
            self._unread = self._unread[-len(CALL_END) :]

    def _begin_call(self, name: str) -> None:
        if name not in self._tool_names:
            raise ResponseFailed(f"The language model called {name!r}, which is not a tool.")
        self._call_id, self._name, self._in_text = new_id("call"), name, False

    def _read_arguments(self) -> Iterator[CallPiece]:
        length = 0
        while length < len(self._unread) and self._part is _Part.ARGUMENTS:
            self._track(self._unread[length])
            length += 1
        delta, self._unread = self._unread[:length], self._unread[length:]
        if delta:
            yield CallPiece(self._call_id, self._name, delta)

    def _track(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            if not self._depth:
                self._part, self.has_whole_call = _Part.CALL_TAIL, True
