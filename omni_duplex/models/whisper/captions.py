"""From an aligned hypothesis to timed words, and from those to captions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise

import regex

from omni_duplex.core.model import Caption, WordTiming
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.hypothesis import Hypothesis
from omni_duplex.models.whisper.segments import Segment
from omni_duplex.models.whisper.tokens import Tokens

MAX_CAPTION_CHARACTERS = 84  # two lines of a subtitle
MAX_CAPTION_MS = 7000
MAX_PAUSE_MS = 1000  # within a caption
_SPOKEN = regex.compile(r"[\p{L}\p{M}\p{N}]")
# These scripts put no spaces between words, so each of their tokens is taken for a word.
_UNSPACED = regex.compile(r"(?!\p{M})[\p{Han}\p{Hira}\p{Kana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}]")
_EDGE_MARKS = regex.compile(r"^(?:(?![-#@]\w)[\s\p{P}])+|[\s\p{P}--[%#]]+$", regex.V1)
_SENTENCE_END = regex.compile(r"(?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|St))\p{Sentence_Terminal}\p{P}*$")
_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}\p{P}*$")


@dataclass(frozen=True)
class _Word:
    text: str  # with the space before it, and its punctuation
    ids: tuple[int, ...]
    start_ms: int
    end_ms: int


def make_captions(
    hypothesis: Hypothesis, tokens: Tokens, window: Sequence[Segment]
) -> tuple[Caption, ...]:
    """Their texts, joined, are the hypothesis's transcript."""
    words = list(_timed_words(hypothesis, tokens, window))
    return tuple(
        Caption(
            text="".join(word.text for word in line),
            words=tuple(
                WordTiming(_EDGE_MARKS.sub("", word.text), word.start_ms, word.end_ms)
                for word in line
            ),
            token_ids=tuple(id_ for word in line for id_ in word.ids),
            mean_log_probability=hypothesis.mean_log_probability,
            no_speech_probability=hypothesis.no_speech_probability,
            compression_ratio=hypothesis.compression_ratio,
        )
        for sentence in _sentences(words)
        for line in _split_to_fit(sentence)
    )


def _timed_words(
    hypothesis: Hypothesis, tokens: Tokens, window: Sequence[Segment]
) -> Iterator[_Word]:
    starts = [round(each * RATE_HZ) for each in hypothesis.starts_s]
    words = _pieces_by_word(hypothesis, tokens)
    for pieces in words:
        spoken = [at for text, at in pieces if _SPOKEN.search(text)] or [pieces[0][1]]
        # Punctuation, or the end token, takes up a word's last sound and the pause after it.
        end = starts[-1 if pieces is words[-1] else pieces[-1][1].stop]
        yield _Word(
            "".join(text for text, _ in pieces),
            tuple(hypothesis.ids[index] for _, at in pieces for index in at),
            *_in_recording_ms(starts[spoken[0].start], starts[spoken[-1].stop], end, window),
        )


def _pieces_by_word(hypothesis: Hypothesis, tokens: Tokens) -> list[list[tuple[str, range]]]:
    """Marks that stand alone go with the word before them, or else with the first."""
    runs: list[list[tuple[str, range]]] = []
    is_kept = iter(hypothesis.is_kept)
    for decoded, indexes in tokens.pieces(hypothesis.ids):
        if text := "".join(compress(decoded, is_kept)):
            if not runs or text[0].isspace() or _UNSPACED.match(text):
                runs.append([])
            runs[-1].append((text, indexes))
    starts = [at for at, run in enumerate(runs) if any(_SPOKEN.search(text) for text, _ in run)]
    edges = pairwise([0, *starts[1:], len(runs)])
    return [[piece for run in runs[start:end] for piece in run] for start, end in edges]


def _in_recording_ms(
    start: int, spoken_end: int, end: int, window: Sequence[Segment]
) -> tuple[int, int]:
    """A word's samples in the window, as times in the recording and without the pauses around it.

    It is kept within the speech that holds most of it up to `spoken_end`.
    """
    places, offset = [], 0
    for samples, start_sample, (speech_start, speech_end) in window:
        first, last = max(speech_start, start_sample), min(speech_end, start_sample + len(samples))
        shift = start_sample - offset
        overlap = min(spoken_end + shift, last) - max(start + shift, first)
        places.append((overlap, [min(max(each + shift, first), last) for each in (start, end)]))
        offset += len(samples)
    start, end = max(places)[1]
    return start * 1000 // RATE_HZ, end * 1000 // RATE_HZ


def _sentences(words: list[_Word]) -> Iterator[list[_Word]]:
    ends = [
        index
        for index, (word, following) in enumerate(pairwise(words), 1)
        if _SENTENCE_END.search(word.text) or following.start_ms - word.end_ms >= MAX_PAUSE_MS
    ]
    return (words[start:end] for start, end in pairwise([0, *ends, len(words)]))


def _split_to_fit(words: list[_Word]) -> list[list[_Word]]:
    """Halve it until it fits, at a clause's end if there is one in its middle half."""
    is_brief = words[-1].end_ms - words[0].start_ms <= MAX_CAPTION_MS
    characters = len("".join(word.text for word in words).strip())
    if len(words) == 1 or (is_brief and characters <= MAX_CAPTION_CHARACTERS):
        return [words]
    outer = max(len(words) // 4, 1)
    cut = min(
        range(outer, len(words) - outer + 1),
        key=lambda at: (not _CLAUSE_END.search(words[at - 1].text), abs(2 * at - len(words))),
    )
    return _split_to_fit(words[:cut]) + _split_to_fit(words[cut:])
