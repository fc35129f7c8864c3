"""Speech on its way to a listener whose player is the server: under Live, and over WebRTC.

It leaves a packet at a time, so the server knows what was heard, and can take back the rest.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from omni_duplex.core import events
from omni_duplex.core.items import Span
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence

_WORD = re.compile(r"\s*(?:[\u2e80-\ud7ff]|[^\s\u2e80-\ud7ff]+)|\s+")  # or one CJK character


@dataclass
class Packet:
    samples: Samples  # silence wherever there was nothing to play
    words: list[Span] = field(default_factory=list)  # that begin in it, timed from its start
    began: list[str] = field(default_factory=list)  # responses whose first sound is in it
    drained: list[str] = field(default_factory=list)  # and those that have now been played whole
    has_speech: bool = False


class Cut(NamedTuple):
    response_id: str
    item_id: str
    played_ms: int


@dataclass
class _Item:
    id: str
    response_id: str
    waits_samples: int  # before it starts
    chunks: deque[Samples] = field(default_factory=deque)
    words: deque[Span] = field(default_factory=deque)
    played_samples: int = 0
    is_complete: bool = False


class Playout:
    """A model that speaks in step with the clock needs `delay_s`, or each late chunk is a gap."""

    def __init__(self, delay_s: float = 0) -> None:
        self.buffered_samples = 0
        self._delay_samples = round(delay_s * OUTPUT_RATE_HZ)
        self._items: dict[str, _Item] = {}  # in the order of playing
        self._open_responses: set[str] = set()
        self._audible_responses: list[str] = []

    @property
    def is_playing(self) -> bool:
        return bool(self._items or self._audible_responses)

    def has_item(self, item_id: str) -> bool:
        return item_id in self._items

    def add(self, told: Sequence[events.Event]) -> None:
        for event in told:
            match event:
                case events.ResponseCreated(response):
                    self._open_responses.add(response.id)
                case events.AudioDelta(place, samples) if len(samples):
                    self._item_at(place).chunks.append(samples)
                    self.buffered_samples += len(samples)
                case events.TextDelta(place, is_transcript=True):
                    self._item_at(place).words.extend(_words_of(event.spans))
                case events.OutputDone(place) if place.item_id in self._items:
                    self._items[place.item_id].is_complete = True
                case events.ResponseDone(response):
                    self._open_responses.discard(response.id)

    def take(self, sample_count: int) -> Packet:
        packet, filled = Packet(silence(sample_count)), 0
        for item in list(self._items.values()):
            filled = self._play(item, packet, filled)
            if item.chunks or not item.is_complete:
                break
            packet.words += (Span(word.text, filled, filled) for word in item.words)
            del self._items[item.id]
        pending = self._open_responses | {item.response_id for item in self._items.values()}
        packet.drained = [each for each in self._audible_responses if each not in pending]
        self._audible_responses = [each for each in self._audible_responses if each in pending]
        return packet

    def clear(self) -> tuple[list[str], list[Cut]]:
        """Drop what is unplayed. Returns the responses that it silences, and where items end."""
        cuts = [
            Cut(item.response_id, item.id, item.played_samples * 1000 // OUTPUT_RATE_HZ)
            for item in self._items.values()
        ]
        silenced = dict.fromkeys([*self._audible_responses, *(cut.response_id for cut in cuts)])
        self._items, self._audible_responses, self.buffered_samples = {}, [], 0
        return list(silenced), cuts

    def _item_at(self, place: events.Place) -> _Item:
        if place.item_id not in self._items:
            self._items[place.item_id] = _Item(
                place.item_id, place.response_id, self._delay_samples
            )
        return self._items[place.item_id]

    def _play(self, item: _Item, packet: Packet, filled: int) -> int:
        room = len(packet.samples)
        if item.chunks and item.waits_samples > 0 and not item.is_complete:
            item.waits_samples -= room
            return filled
        shift = filled - item.played_samples  # from the item's positions to the packet's
        while item.chunks and filled < room:
            chunk = item.chunks.popleft()
            piece, rest = chunk[: room - filled], chunk[room - filled :]
            if len(rest):
                item.chunks.appendleft(rest)
            packet.samples[filled : filled + len(piece)] = piece
            packet.has_speech = True
            filled += len(piece)
            item.played_samples += len(piece)
            self.buffered_samples -= len(piece)
        if item.played_samples and item.response_id not in self._audible_responses:
            self._audible_responses.append(item.response_id)
            packet.began.append(item.response_id)
        while item.words and item.words[0].start_sample < item.played_samples:
            word = item.words.popleft()
            packet.words.append(Span(word.text, word.start_sample + shift, word.end_sample + shift))
        return filled


def _words_of(spans: Sequence[Span]) -> Iterator[Span]:
    """Within a span, speech is taken to be evenly paced."""
    for span in spans:
        per_character = (span.end_sample - span.start_sample) / max(len(span.text), 1)
        for word in _WORD.finditer(span.text):
            start, end = (span.start_sample + round(at * per_character) for at in word.span())
            yield Span(word[0], start, end)
