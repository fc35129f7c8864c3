"""Where a streaming reply is cut for speech: the sooner it is needed, the smaller the phrase."""

from collections import deque
from enum import IntEnum
from typing import Literal

from omni_duplex.core.splitter import TextSplitter
from omni_duplex.core.spoken.english import last_cut_between_forms

MAX_PHRASE_CHARACTERS = 400  # text that runs on without a mark is cut here


class Haste(IntEnum):
    SENTENCE = 0  # sounds best
    CLAUSE = 1
    WORDS = 2  # anything is better than silence


class _Ends:
    """The offsets in a text at which a splitter's units end."""

    def __init__(self, granularity: Literal["sentence", "clause"]) -> None:
        self._splitter = TextSplitter(granularity)
        self._offsets: deque[int] = deque()
        self._searched = 0

    def feed(self, delta: str, text: str) -> None:
        for unit in map(str.strip, self._splitter.feed(delta)):
            if (start := text.find(unit, self._searched)) >= 0:
                self._searched = start + len(unit)
                self._offsets.append(self._searched)

    def first_after(self, offset: int) -> int | None:
        while self._offsets and self._offsets[0] <= offset:
            self._offsets.popleft()
        return self._offsets[0] if self._offsets else None


class Phrases:
    """The phrases taken, joined, are exactly the text fed."""

    def __init__(self) -> None:
        self._text = ""
        self._taken = 0
        self._sentences, self._clauses = _Ends("sentence"), _Ends("clause")
        self.stopped_mid_clause = False  # true of the phrase last taken

    def feed(self, delta: str) -> None:
        self._text += delta
        self._sentences.feed(delta, self._text)
        self._clauses.feed(delta, self._text)

    def take(self, haste: Haste, min_words: int = 3, is_complete: bool = False) -> str:
        """The next phrase, or "" if it is better to wait for more text."""
        limit = self._taken + MAX_PHRASE_CHARACTERS
        rest = len(self._text) if is_complete else None
        sentence = self._sentences.first_after(self._taken) or rest
        clause = self._clauses.first_after(self._taken) or rest
        overlong = len(self._text) > limit
        end = sentence if haste is Haste.SENTENCE else clause
        if overlong and (end is None or end > limit):
            end = clause if clause and clause <= limit else None
        self.stopped_mid_clause = end is None
        if end is None and (overlong or haste is Haste.WORDS):
            open_text = self._text[self._taken : limit]
            words = open_text[: last_cut_between_forms(open_text)]
            if overlong and not words:
                words = open_text.rpartition(" ")[0].rstrip()
            if len(words.split()) >= min_words:
                end = self._taken + len(words)
            elif overlong:
                end = limit
        start, self._taken = self._taken, end or self._taken
        return self._text[start : self._taken]
