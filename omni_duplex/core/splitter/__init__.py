"""Cuts text into units for speech while it still arrives.

A cursor moves once over the text and stops at each mark. The rules see a bounded window around
that mark, and either decide or ask for more text. They never decide on a window that more text
could change, so the units do not depend on how the text was chunked.
"""

from typing import Literal, TypeAlias, get_args

import regex

from omni_duplex.core.splitter.marks import ANY_STOP, SENTENCE_STOP, SPOKEN, unclosed
from omni_duplex.core.splitter.rules import LOOK_AHEAD, LOOK_BACK, Mark, Undecided

__all__ = ["MAX_UNIT_CHARACTERS", "Granularity", "TextSplitter", "has_speech"]

Granularity: TypeAlias = Literal["none", "sentence", "clause"]

MAX_UNIT_CHARACTERS = 500

_BLANKS = regex.compile(r"[\s\ufeff]*")
_LAST_PAUSE = regex.compile(r"(?r)\p{Terminal_Punctuation}\s|[，、；]")
_LAST_SPACE = regex.compile(r"(?r)\s")
_GRAPHEME = regex.compile(r"\X")


def has_speech(text: str) -> bool:
    """Whether `text` is more than space, punctuation and emoji."""
    return SPOKEN.search(text) is not None


class TextSplitter:
    """Units are trimmed, and hold every other character in order.

    A piece with nothing to speak joins the next unit, or is dropped at the end of the text.
    Only one too long to join anything comes out alone; `has_speech` tells it apart.
    `none` makes one unit of all the text, however long.
    """

    def __init__(self, granularity: Granularity) -> None:
        if granularity not in get_args(Granularity):
            raise ValueError(f"granularity must be none, sentence or clause, not {granularity!r}")
        self._granularity = granularity
        self._stops = ANY_STOP if granularity == "clause" else SENTENCE_STOP
        self._begin()

    def _begin(self) -> None:
        self._whole: list[str] = []
        self._text = "\n"  # some look-back, then the open unit; a text begins on a new line
        self._start = 1
        self._cursor = 1  # every mark before it has been judged
        self._unclosed = ""  # quotes and brackets that earlier units of this line left open

    def feed(self, text: str) -> list[str]:
        """The units that `text` completes."""
        if self._granularity == "none":
            self._whole.append(text)
            return []
        self._text += text
        units = self._scan(is_final=False)
        forgotten = max(self._start - LOOK_BACK, 0)
        self._text = self._text[forgotten:]
        self._start -= forgotten
        self._cursor -= forgotten
        return units

    def flush(self) -> list[str]:
        """End the text. The next `feed` begins another."""
        units = self._scan(is_final=True)
        rest = ("".join(self._whole) + self._text[self._start :]).strip()
        self._begin()
        return [*units, rest] if has_speech(rest) else units

    def _scan(self, is_final: bool) -> list[str]:
        units = []
        while (end := self._next_cut(is_final)) is not None:
            unit = self._text[self._start : end]
            self._unclosed = unclosed(self._unclosed, unit)
            self._start = self._cursor = end
            if unit := unit.strip():
                units.append(unit)
        return units

    def _next_cut(self, is_final: bool) -> int | None:
        text = self._text
        blanks = _BLANKS.match(text, self._start)
        if blanks and blanks[0]:
            self._unclosed = unclosed(self._unclosed, blanks[0])
            self._start = self._cursor = blanks.end()
        limit = self._start + MAX_UNIT_CHARACTERS
        while stop := self._stops.search(text, min(self._cursor, limit), limit):
            at = self._cursor = stop.start()
            mark = Mark(
                before=text[max(at - LOOK_BACK, 0) : at],
                unit=text[self._start : at],
                onward=text[at : at + LOOK_AHEAD],
                is_final=is_final,
                unclosed_before_unit=self._unclosed,
            )
            try:
                length, cuts = mark.judge(clauses=self._granularity == "clause")
            except Undecided:
                return None
            self._cursor += length
            if cuts and self._cursor <= limit:
                return self._cursor
        if len(text) > limit:
            return self._forced_cut(limit)
        self._cursor = len(text)
        return None

    def _forced_cut(self, limit: int) -> int:
        """The best place up to `limit`: a late pause, else between words, else between letters."""
        text = self._text
        spoken = SPOKEN.search(text, self._start, limit)
        earliest = spoken.end() if spoken else self._start + 1
        if pause := _LAST_PAUSE.search(text, max(earliest, (self._start + limit) // 2), limit):
            return pause.end()
        if space := _LAST_SPACE.search(text, earliest, limit + 1):
            return space.start()
        # A slice, since the pattern would count flags back to the start of the whole text.
        *_, last = _GRAPHEME.finditer(text[self._start : limit + 1])
        return max(self._start + last.start(), limit - LOOK_BACK)
