"""The voice for each phrase of a reply, on a server that has voices of several languages."""

import math
from collections.abc import Sequence
from dataclasses import replace

from omni_duplex.core.errors import SetupError
from omni_duplex.core.items import Item, Message
from omni_duplex.core.settings import Voice
from omni_duplex.core.splitter import has_speech
from omni_duplex.core.spoken.scripts import foreign_letters
from omni_duplex.models.voice_catalog import VoiceCatalog

_SAMPLE_CHARACTERS = 200  # of a text's start: all that is looked at
_RECENT_ITEMS = 8
# Before a reply has begun, the odds that it is in the language of each role's last turn.
_ODDS_BY_ROLE = {"assistant": 6, "user": 5}
_DEFAULT_ODDS = 2  # of the default voice's language, if no reply tells of another
_TELLING_ODDS = 2  # a text that favours no language by this much tells nothing
# The voice changes in mid-reply only if so many words, and this share of those that tell, ask it.
_CHANGE_WORDS, _CHANGE_SHARE = 4, 0.7


class LanguageIdentifier:
    """py3langid, restricted to the languages of the voices."""

    def __init__(self, catalog: VoiceCatalog) -> None:
        try:
            import py3langid
        except ImportError:
            raise SetupError(
                "Voices of several languages need an extra (missing: py3langid). "
                "Install it with: pip install 'omni-duplex[cascade]'"
            ) from None
        self.catalog = catalog
        self.codes = [code for code in catalog.by_language if code]
        self._rank = py3langid.rank
        # What it thinks of no text is its training set's bias. This call also loads its model.
        self._bias = self._ranked(b"")

    def scores(self, text: str) -> dict[str, float]:
        """Log odds. A language that the library lacks is told by its script alone."""
        sample = text[:_SAMPLE_CHARACTERS].encode(errors="ignore")
        ranked = {code: score - self._bias[code] for code, score in self._ranked(sample).items()}
        worst = min(ranked.values())
        # Naive Bayes counts overlapping n-grams as independent, so it is too sure of long texts.
        scale = math.sqrt(len(sample) or 1)
        return {code: ranked.get(code, worst) / scale for code in self.codes}

    def tell(self, text: str, among: Sequence[str]) -> str | None:
        scores = self.scores(text)
        first, second, *_ = sorted(among, key=scores.__getitem__, reverse=True)
        return first if scores[first] - scores[second] > math.log(_TELLING_ODDS) else None

    def _ranked(self, sample: bytes) -> dict[str, float]:
        ranked = self._rank(sample)  # the best first
        return {code: float(score - ranked[0][1]) for code, score in ranked}


class ReplyVoice:
    """The first phrase sets the language, helped by the turns before. Later ones may correct it."""

    def __init__(self, identifier: LanguageIdentifier, voice: Voice, items: Sequence[Item]) -> None:
        self._identifier = identifier
        self._voice = voice
        self._recent = [item for item in items[-_RECENT_ITEMS:] if isinstance(item, Message)]
        self._sample = ""
        self._language: str | None = None

    def for_phrase(self, phrase: str) -> Voice:
        identifier = self._identifier
        if self._language is None or len(self._sample) < _SAMPLE_CHARACTERS:
            self._sample = (self._sample + phrase)[:_SAMPLE_CHARACTERS]
            self._language = self._corrected(self._language) if self._language else self._first()
        language = self._language
        able = [c for c in identifier.codes if has_speech(foreign_letters(c).sub("", phrase))]
        if able and language not in able:  # a quotation in another script borrows a voice
            language = max(able, key=identifier.scores(phrase).__getitem__)
        return replace(self._voice, name=identifier.catalog.stand_in(self._voice.alias, language))

    def _first(self) -> str:
        identifier = self._identifier
        scores = identifier.scores(self._sample)
        for role, odds in _ODDS_BY_ROLE.items():
            texts = (each.text for each in reversed(self._recent) if each.role == role)
            told = (identifier.tell(text, identifier.codes) for text in texts if text)
            if language := next(filter(None, told), None):
                scores[language] += math.log(odds)
            elif role == "assistant":
                scores[identifier.codes[0]] += math.log(_DEFAULT_ODDS)
        return max(scores, key=scores.__getitem__)

    def _corrected(self, language: str) -> str:
        """Each word has one vote, since a single loanword can outweigh a whole sentence."""
        scores = self._identifier.scores(self._sample)
        if (rival := max(scores, key=scores.__getitem__)) == language:
            return language
        votes = [self._identifier.tell(word, (language, rival)) for word in self._sample.split()]
        won, lost = votes.count(rival), votes.count(language)
        return rival if won >= max(_CHANGE_WORDS, _CHANGE_SHARE * (won + lost)) else language
