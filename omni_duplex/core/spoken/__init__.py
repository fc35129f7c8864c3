"""From written text to what a voice says, word by word, so that timings can name what was written.

Markup is silent. What the voice's language cannot say is left out and reported. English gets its
spoken forms; other languages keep their phonemizer's reading. Each rule sees one sentence of
bounded length, so the work is linear.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import regex

from omni_duplex.core.errors import Refused
from omni_duplex.core.splitter import TextSplitter, has_speech
from omni_duplex.core.spoken.english import expand
from omni_duplex.core.spoken.markup import EMOJI, Segment, segments
from omni_duplex.core.spoken.scripts import describe_script, foreign_letters

__all__ = ["MAX_LEFT_OUT_CHARACTERS", "Passage", "Reading", "Word", "read"]

MAX_LEFT_OUT_CHARACTERS = 200
_FEED_CHARACTERS = 512
_PHONEME_BRACKETS = regex.compile(r"\[{2,}|\]{2,}")  # espeak-ng takes their content for phonemes
# A long "a.b.c.d..." overflows a buffer in espeak-ng, so its later dots become spaces.
_DOTTED_RUN = regex.compile(r" ?\.(?<=(?:\p{L}\p{M}{0,4} ?\.\s?){8}) ?")


class Word(NamedTuple):
    written: str  # without its markup
    spoken: str  # any number of words, even none


@dataclass(frozen=True)
class Passage:
    words: list[Word]
    pause_s: float = 0  # asked for by a <break> after it

    @property
    def text(self) -> str:
        """For the phonemizer."""
        text = " ".join(word.spoken for word in self.words if word.spoken)
        return " ".join(_DOTTED_RUN.sub(" ", _PHONEME_BRACKETS.sub(" ", text)).split())


class Reading(NamedTuple):
    left_out: str  # the start of it, if it is long
    passages: Iterator[Passage]


def read(
    text: str,
    language: str,
    *,
    spoken_forms: bool = True,
    granularity: Literal["sentence", "clause"] = "sentence",
) -> Reading:
    """Raises `Refused` if the text has words and `language` can say none of them."""
    parts, foreign = segments(text), foreign_letters(language)
    whole = "\n".join(part.text for part in parts)
    if (first := foreign.search(whole)) and not has_speech(foreign.sub("", whole)):
        sample = first[0][:12]
        message = f"This voice ({language}) cannot speak {describe_script(sample)} of {sample!r}."
        raise Refused("unsupported_script", message, "input")
    unsayable = regex.compile(f"(?V1){foreign.pattern.removeprefix('(?V1)')}|{EMOJI}")
    left_out = " ".join(unsayable.findall(whole))[:MAX_LEFT_OUT_CHARACTERS]
    has_forms = spoken_forms and language.lower().split("-")[0] == "en"

    def words_of(sentence: str) -> list[Word]:
        written = sentence.split()
        # The same number of words on each side: one that is left out stays as an empty one.
        sayable = " ".join(unsayable.sub("\t", word) for word in written)
        spoken = (expand(sayable) if has_forms else sayable).split(" ")
        return [Word(w, " ".join(s.split())) for w, s in zip(written, spoken, strict=True)]

    def passages() -> Iterator[Passage]:
        for part in parts:
            for sentence in _split(part, granularity):
                if has_speech((passage := Passage(words_of(sentence))).text):
                    yield passage
            if part.pause_s:
                yield Passage([], part.pause_s)

    return Reading(left_out, passages())


def _split(part: Segment, granularity: Literal["sentence", "clause"]) -> Iterator[str]:
    splitter = TextSplitter(granularity)
    for at in range(0, len(part.text), _FEED_CHARACTERS):
        yield from splitter.feed(part.text[at : at + _FEED_CHARACTERS])
    yield from splitter.flush()
