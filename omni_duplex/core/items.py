"""The entries of a conversation, and the ordered history that holds them."""

import secrets
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from omni_duplex.core.errors import Refused

ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]

ROOT = "root"  # as a predecessor: the start of the conversation
MAX_ITEMS = 1024
MAX_CHARACTERS = 2_000_000


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Span:
    """The stretch of an item's audio, in output samples, that speaks `text`."""

    text: str
    start_sample: int
    end_sample: int

    def heard_by(self, sample: int) -> str:
        """The whole words played by `sample`, taking speech to be evenly paced."""
        if sample >= self.end_sample:
            return self.text
        if sample <= self.start_sample:
            return ""
        cut = len(self.text) * (sample - self.start_sample) // (self.end_sample - self.start_sample)
        if self.text.isascii() or " " in self.text:
            cut = max(self.text.rfind(" ", 0, cut + 1), 0)
        return self.text[:cut]


@dataclass(frozen=True)
class Message:
    id: str
    role: Literal["system", "user", "assistant"]
    text: str | None  # for audio its transcript: None until that is known
    is_audio: bool = False
    status: ItemStatus = "completed"
    audio_samples: int = 0  # at the input rate for a user, the output rate for the assistant
    spans: tuple[Span, ...] = ()
    clip_id: str | None = None  # of a user's audio: unlike `id`, which a client may use again

    def truncated(self, sample: int) -> "Message":
        heard = [
            Span(text, span.start_sample, min(span.end_sample, sample))
            for span in self.spans
            if (text := span.heard_by(sample))
        ]
        text = "".join(span.text for span in heard)
        return replace(self, text=text, audio_samples=sample, spans=tuple(heard))


@dataclass(frozen=True)
class FunctionCall:
    id: str
    call_id: str
    name: str
    arguments: str
    status: ItemStatus = "completed"


@dataclass(frozen=True)
class FunctionOutput:
    id: str
    call_id: str
    output: str
    status: ItemStatus = "completed"


Item: TypeAlias = Message | FunctionCall | FunctionOutput


def count_characters(item: Item) -> int:
    match item:
        case Message():
            return len(item.text or "")
        case FunctionCall():
            return len(item.arguments)
        case FunctionOutput():
            return len(item.output)


class History:
    """Items in conversation order. Past its bounds it forgets the oldest."""

    def __init__(self) -> None:
        self._items: dict[str, Item] = {}

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._items

    def snapshot(self) -> tuple[Item, ...]:
        return tuple(self._items.values())

    def get(self, item_id: str, code: str = "item_not_found", param: str = "item_id") -> Item:
        if item_id not in self._items:
            raise Refused(code, f"The conversation has no item with id {item_id!r}.", param)
        return self._items[item_id]

    def with_clip(self, clip_id: str) -> Message | None:
        messages = (each for each in reversed(self._items.values()) if isinstance(each, Message))
        return next((each for each in messages if each.clip_id == clip_id), None)

    def previous_id(self, item_id: str) -> str | None:
        ids = list(self._items)
        index = ids.index(item_id) if item_id in self._items else 0
        return ids[index - 1] if index else None

    def check_insert(self, item: Item, after: str | None) -> None:
        if item.id in self._items:
            raise Refused(
                "item_create_duplicate_item_id",
                f"The conversation already has an item with id {item.id!r}.",
                "item.id",
            )
        if after is not None and after != ROOT:
            self.get(after, "previous_item_not_found", "previous_item_id")

    def insert(self, item: Item, after: str | None = None) -> None:
        """Put `item` behind the item `after`, or last when that is None."""
        items = list(self._items.values())
        ids = [ROOT, *self._items]
        items.insert(len(items) if after is None else ids.index(after), item)
        characters = sum(map(count_characters, items))
        while len(items) > 1 and (len(items) > MAX_ITEMS or characters > MAX_CHARACTERS):
            characters -= count_characters(items.pop(1 if items[0] is item else 0))
        self._items = {each.id: each for each in items}

    def update(self, item: Item) -> None:
        """Replace the item of the same id, unless it was deleted meanwhile."""
        if item.id in self._items:
            self._items[item.id] = item

    def delete(self, item_id: str) -> None:
        del self._items[self.get(item_id, "item_delete_invalid_item_id").id]
