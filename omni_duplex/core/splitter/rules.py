"""Whether one mark ends a unit."""

from dataclasses import dataclass

import regex

from omni_duplex.core.splitter import lexicon, marks

LOOK_BACK = 64
LOOK_AHEAD = 64

_LAST_WORD = regex.compile(r"(?r)(?:[\p{L}\p{M}\p{N}.]|(?<=\p{L})['’]|(?<=\b[Nn])°)*\Z")
_ELISION = regex.compile(r"\p{L}+['’](?=\p{Lu})")  # as in "l'Avv."
_NEXT_WORD = regex.compile(r"[^\p{L}\p{N}\n\r]*([\p{L}\p{M}\p{N}]*)")
_LIST_LABEL = (
    r"[\s#>*_+(•◦‣⁃-]*(?:(?:Step )?\d{1,3}(?:\.\d{1,2})*|[A-Za-z]|[IVX]{2,5}|[ivx]{2,5})[*_]*\Z"
)
_LIST_LINE = regex.compile(rf"(?r)[\n\r]{_LIST_LABEL}")
_LOW_NUMBER = regex.compile(rf"[*_]*(?:1?\d|[a-h])|[{marks.BULLETS}] ?\d{{1,3}}")
_FIRST_LABEL = regex.compile(r"(?P<label>\d\d?|[a-g])(?P<mark>\.\)|[.)])\s+\S+\s")
_LIST_AFTER_COLON = regex.compile(r"(?r)[:：]\s+[*_]*1\Z")
_DOTTED = regex.compile(r"(?:\p{L}{1,2}\.)+\p{L}{1,2}")
# Unlisted abbreviations give themselves away: "tbsp" has no vowel, "Goethestr" is a street.
_CONSONANT = "[b-df-hj-np-tv-xz]"
_CLIPPED = regex.compile(rf"(?![Hh]?[Mm]+\Z)(?i:{_CONSONANT}){_CONSONANT}+|.+str")
_URL = regex.compile(r"(?r)(?://|www\.)\S*\Z")


class Undecided(Exception):
    """The answer depends on text that has not come yet."""


@dataclass(slots=True)
class Mark:
    before: str  # at most LOOK_BACK characters
    unit: str  # from the open unit's start up to the mark
    onward: str  # the mark and what has come after it, at most LOOK_AHEAD characters
    is_final: bool
    unclosed_before_unit: str

    def judge(self, clauses: bool) -> tuple[int, bool]:
        """How many characters the mark takes with its run and closers, and if a unit ends there.

        A list's next item ends the unit before it, so the count is then zero or less.
        """
        if marks.LINE_BREAK.match(self.onward):
            return 1, self._has_speech()
        if self.onward[0] in marks.BULLETS:
            return (0, True) if self._has_speech() else (1, False)
        if label := self._next_label():
            return -len(label), True
        if self.onward[0] == ")":
            return 1, False
        around, at = self.before + self.onward, len(self.before)
        run = _matched(marks.MARK_RUN, around, at)
        ends_sentence = marks.SENTENCE_MARK.match(around, at + len(run) - 1) is not None
        needs_space = run.isascii() and not self._follows_unspaced_script()
        end = self._past_closers(self._past_quoted_dots(run), needs_space)
        following = self._character(end)
        if not following:  # the text ends here, or a run fills the window
            return max(end - 2, 1), False
        if not following.isspace() and (needs_space or self._is_embedded(run, following)):
            return len(run), False
        if not self._has_speech():
            return end, False
        if ends_sentence:
            return end, self._ends_sentence(run, end)
        return end, clauses and not self._is_inside_date(end)

    def _has_speech(self) -> bool:
        return marks.SPOKEN.search(self.unit) is not None

    def _next_label(self) -> str:
        """The "2" of "1. Mix it 2. Bake it", if the mark is that of this unit's own label."""
        if not (first := _FIRST_LABEL.match(self.unit)):
            return ""
        label, mark = first.group("label", "mark")
        label = str(int(label) + 1) if label.isdigit() else chr(ord(label) + 1)
        head = self.unit.removesuffix(f" {label}")
        if head == self.unit or len(head) < first.end() - 1:
            return ""
        previous = _last_word(head)
        if previous in lexicon.BEFORE_COUNTS or previous in lexicon.LABELS:
            return ""
        if marks.unclosed("", head):  # as in "(see note 2)"
            return ""
        is_label = all(self._character(at) == each for at, each in enumerate(f"{mark} "))
        return label if is_label else ""

    def _past_quoted_dots(self, run: str) -> int:
        """A quotation may end in ". . . .", and there the unit waits for the next word anyway."""
        end = len(run)
        if run == "." and self._unclosed(end).strip("*"):
            while self._character(end) + self._character_after_space(end) == " .":
                end += 2
        return end

    def _follows_unspaced_script(self) -> bool:
        return bool(marks.UNSPACED_SCRIPT.match(self.before[-1:]) and not _URL.search(self.before))

    def _past_closers(self, end: int, needs_space: bool) -> int:
        trailer = marks.TRAILER if needs_space else marks.SURE_TRAILER
        while True:
            end += len(_matched(trailer, self.onward, end))
            following = self._character(end)
            if not following or not (following.isspace() or following in '"“*'):
                return end
            innermost = self._unclosed(end)[-1:]
            if innermost in ("«", "‹") and self._character(end + 1) in ("»", "›"):
                end += 2  # French sets a space inside its quotes
            elif innermost + following in ('""', "„“", "**"):
                end += 1 + (following == "*" == self._character(end + 1))
            else:
                return end

    def _is_embedded(self, run: str, following: str) -> bool:
        """Whether a mark that needs no space is still inside a number, a name or a longer run."""
        if marks.MARK_RUN.match(following):
            return True
        if run.isascii():
            return run == "." and following.isascii()
        return run in "．，،" and self.before[-1:].isdigit() and following.isdigit()

    def _ends_sentence(self, run: str, end: int) -> bool:
        is_closed = marks.QUOTE_OR_BRACKET.search(self.onward, len(run), end) is not None
        if is_closed and self._continues_after_quote(end):
            return False
        if self.onward.startswith((".)", "...]", "…]")) and (
            self.before.endswith("[") or self._is_list_label()
        ):
            return False
        if "《" in self._unclosed(end):  # a title
            return False
        if run == "." and not is_closed:
            verdict = self._full_stop_verdict(end)
            if verdict is not None:
                return verdict
        is_ellipsis = run.endswith(("..", "…")) or (run == "." and self.before.endswith(" "))
        if is_ellipsis and self._character(end) + self._character_after_space(end) == " .":
            return False
        is_quoted = run.isascii() and bool(self._unclosed(end).strip("*"))
        if is_closed or is_ellipsis or is_quoted or self._may_end_a_name(run):
            return not self._next_initial(end).islower()
        return True

    def _may_end_a_name(self, run: str) -> bool:
        """As in "at Yahoo! in" and "on Jeopardy! last night"."""
        word = _last_word(self.before)
        return run in "!?" and len(run) == 1 and word.istitle() and self._uses_capitals(word)

    def _uses_capitals(self, last_word: str) -> bool:
        """Only then does lower case after a mark show that the sentence goes on."""
        return self.unit.removesuffix(last_word) != self.unit.removesuffix(last_word).lower()

    def _continues_after_quote(self, end: int) -> bool:
        first = self._next_initial(end)
        return any(
            first == particle[0] and (len(particle) == 1 or self._next_word(end, 2) == particle)
            for particle in lexicon.AFTER_QUOTES
        )

    def _full_stop_verdict(self, end: int) -> bool | None:
        """None after an ordinary word."""
        if self._is_list_label():
            return False
        word = _last_word(self.before)
        word = word.removeprefix(_matched(_ELISION, word, 0))
        head = self.before[: len(self.before) - len(word)]
        previous = _last_word(head[:-1]) if head[-1:].isspace() else ""
        if word == "Dr" and previous.istitle() and not self.unit.startswith(previous):
            return self._starts_sentence(end)  # it may be a street, as in "on Elm Dr."
        if word in lexicon.NEVER_LAST or previous + word in lexicon.NEVER_LAST:  # as "z. B."
            return False
        if word[-1:].isdigit():
            return self._ends_after_number(word, previous, end)
        if word.lower() in lexicon.CLOCK and self._next_is(lexicon.AFTER_CLOCK, end):
            return False
        if word in lexicon.SHORT_WEEKDAYS and self._next_is(lexicon.SHORT_MONTHS, end):
            return False
        is_letter = len(word) == 1 and word.lower() != word.upper()
        is_no_initial = is_letter and (
            previous in lexicon.LABELS
            or head.endswith(("°", "&", "/"))
            or (word == "I" and previous.islower())
        )
        if word in lexicon.BEFORE_NAMES and not is_no_initial:
            return self._starts_sentence(end)
        is_symbol = is_no_initial or (is_letter and word.islower())
        if is_symbol or word in lexicon.BEFORE_NUMBERS or _CLIPPED.fullmatch(word):
            first = self._next_initial(end)
            return not (first.islower() or first.isdigit())
        if is_letter or _DOTTED.fullmatch(word):
            return self._starts_sentence(end)
        return self._cldr_verdict(word, end)

    def _cldr_verdict(self, word: str, end: int) -> bool | None:
        if word in lexicon.CLDR_BEFORE_NAMES:
            return self._starts_sentence(end)
        if word.lower() not in lexicon.CLDR_SHORT_FOLDED:
            return None
        if not (self._uses_capitals(word) or (word in lexicon.CLDR_SHORT and not word.isascii())):
            return None
        first = self._next_initial(end)
        return not (first.islower() or (first.isdigit() and word in lexicon.CLDR_SHORT))

    def _is_list_label(self) -> bool:
        return bool(
            _LIST_LINE.search(self.before)
            or _LOW_NUMBER.fullmatch(self.unit)  # a list that runs on in one line
            or _LIST_AFTER_COLON.search(self.before)
        )

    def _ends_after_number(self, number: str, previous: str, end: int) -> bool:
        if self._next_initial(end).islower():
            return False
        if not number.isdigit() or len(number) > 3:
            return True
        if previous in lexicon.BEFORE_ORDINALS and not self.before.endswith(f"I am {number}"):
            return self._starts_sentence(end)
        return not self._next_is(lexicon.AFTER_ORDINALS, end)

    def _is_inside_date(self, end: int) -> bool:
        """As in "May 5, 2020" and "Tue, May 5"."""
        day = _last_word(self.before)
        if day in lexicon.SHORT_WEEKDAYS:
            return True
        if not (day.isdigit() and len(day) <= 2 and self._next_initial(end) in ("1", "2")):
            return False
        year = self._next_word(end, 5)
        return year.isdigit() and len(year) == 4

    def _starts_sentence(self, end: int) -> bool:
        if not self._next_is(lexicon.STARTERS, end):
            return False
        word = self._next_word(end, LOOK_AHEAD)
        is_initial = len(word) == 1 and self._character(self.onward.index(word, end) + 1) == "."
        return not is_initial

    def _unclosed(self, end: int) -> str:
        return marks.unclosed(self.unclosed_before_unit, self.unit + self.onward[:end])

    # Every look ahead goes through the methods below, which refuse to answer too early.

    def _character(self, at: int) -> str:
        if at >= len(self.onward) and not self.is_final and len(self.onward) < LOOK_AHEAD:
            raise Undecided
        return self.onward[at : at + 1]

    def _character_after_space(self, at: int) -> str:
        return self._character(at + 1) if self._character(at) == " " else ""

    def _next_word(self, end: int, enough: int) -> str:
        """The first `enough` characters of the next word on this line."""
        found = _NEXT_WORD.match(self.onward, end)
        assert found
        if len(found[1]) < enough:
            self._character(found.end())
        return found[1][:enough]

    def _next_initial(self, end: int) -> str:
        return self._next_word(end, 1)

    def _next_is(self, words: lexicon.Words, end: int) -> bool:
        known = 1
        while words.could_become(word := self._next_word(end, known)) and len(word) == known:
            known += 1
        return word in words


def _matched(pattern: regex.Pattern[str], text: str, at: int) -> str:
    found = pattern.match(text, at)
    return found[0] if found else ""


def _last_word(text: str) -> str:
    found = _LAST_WORD.search(text)
    return found[0] if found else ""
