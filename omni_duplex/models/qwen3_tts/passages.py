"""A text as passages of tokens that are each spoken in one go, and the pauses between them."""

from collections.abc import Iterator
from dataclasses import dataclass

from omni_duplex.core.splitter import TextSplitter, has_speech
from omni_duplex.core.spoken.markup import segments
from omni_duplex.models.qwen3_tts.tokens import Encode

MAX_PASSAGE_TOKENS = 160  # about 40 s; the voice drifts in speech that lasts minutes
_FRAMES_PER_TOKEN = 12  # four times the usual pace
_GRACE_FRAMES = 36


@dataclass
class Passage:
    ids: list[int]
    is_complete: bool = True  # until then `ids` may grow

    @property
    def budget_frames(self) -> int:
        """Speech that goes on longer than this has run away from its text."""
        token_count = len(self.ids) if self.is_complete else MAX_PASSAGE_TOKENS
        return _GRACE_FRAMES + _FRAMES_PER_TOKEN * token_count

    def has(self, token_count: int) -> bool:
        """Whether it is known what stands in that many places."""
        return self.is_complete or len(self.ids) >= token_count


def passages_and_pauses(text: str, encode: Encode) -> list[Passage | float]:
    """Pauses are in seconds. The model reads digits and signs itself, so only markup is removed."""
    parts: list[Passage | float] = []
    for segment in segments(text, keeps_wide_marks=True):
        if has_speech(segment.text):
            parts += map(Passage, _passages(segment.text, encode))
        if segment.pause_s:
            parts.append(segment.pause_s)
    return parts


def _passages(text: str, encode: Encode) -> Iterator[list[int]]:
    """Cut between sentences, and in one only where it is too long by itself."""
    if len(ids := encode(text)) <= MAX_PASSAGE_TOKENS:
        yield ids
        return
    start = end = 0
    for cut in _cuts(text, 0, len(text), encode):
        if len(encode(text[start:cut].strip())) > MAX_PASSAGE_TOKENS:
            yield encode(text[start:end].strip())
            start = end
        end = cut
    yield encode(text[start:].strip())


def _cuts(text: str, start: int, end: int, encode: Encode) -> Iterator[int]:
    """The ends of pieces of `text[start:end]` that each fit a passage."""
    whole = text[start:end]
    if len(encode(whole.strip())) <= MAX_PASSAGE_TOKENS:
        yield end
        return
    for splitter in TextSplitter("sentence"), TextSplitter("clause"):
        inner, at = [], start
        for unit in (splitter.feed(whole) + splitter.flush())[:-1]:
            at = text.index(unit, at) + len(unit)
            inner.append(at)
        if inner:
            break
    else:  # in half, at a space if one is near
        middle = (start + end) // 2
        inner = [max(text.rfind(" ", (start + middle) // 2 + 1, middle), 0) or middle]
    for piece_start, piece_end in zip([start, *inner], [*inner, end], strict=True):
        yield from _cuts(text, piece_start, piece_end, encode)
