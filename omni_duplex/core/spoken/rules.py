"""A rule rewrites one kind of written form, and keeps the number of space-separated words.

Tabs join the spoken words that stand for one written word. So after any number of rules, the n-th
word of the result is still what is said for the n-th word of the text.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import regex

Match: TypeAlias = regex.Match[str]
_Say: TypeAlias = Callable[[Match], str | None]  # None leaves the text to later rules

START, END = r"(?<![\p{L}\p{N}])", r"(?![\p{L}\p{N}])"
_GROUPED = r"(?:\d{1,3}(?:,\d{3})++|\d\d?(?:,\d\d){1,3},\d{3})(?!\d)"  # or in lakhs and crores
NUMBER = rf"(?<![\d.])(?:(?:{_GROUPED}|\d++)(?:\.\d++)?|(?<!\w)\.\d++)"
DASH = r"(?: ?[–—] ?|-| - )"
_LETTER_A = regex.compile(r"\bA\b")  # espeak-ng would say the article
_CLOSERS = regex.compile(r"[\p{Pe}\p{Quotation_Mark}]*\Z")


def any_of(forms: Iterable[str]) -> str:
    longest_first = sorted(forms, key=len, reverse=True)
    return f"(?:{'|'.join(map(regex.escape, longest_first))})"


class Rule(NamedTuple):
    pattern: regex.Pattern[str]
    say: _Say

    def apply(self, text: str) -> str:
        return self.pattern.sub(self._rewrite, text)

    def _rewrite(self, found: Match) -> str:
        if (spoken := self.say(found)) is None:
            return found[0]
        text, start, end = found.string, found.start(), found.end()
        words, count = _LETTER_A.sub("eigh", spoken).split(), found[0].count(" ") + 1
        cuts = [-(-index * len(words) // count) for index in range(count + 1)]
        said = " ".join("\t".join(words[cuts[at] : cuts[at + 1]]) for at in range(count))
        if found[0].endswith(".") and _CLOSERS.match(text, end):
            said += "."  # an abbreviation's full stop also ends the sentence
        before = "\t" if text[start - 1 : start].isalnum() else ""
        return before + said + ("\t" if text[end : end + 1].isalnum() else "")


def rule(pattern: str) -> Callable[[_Say], Rule]:
    return lambda say: Rule(regex.compile(pattern), say)
