"""Text to the symbols that Kokoro was trained on: espeak-ng's IPA, respelled as its authors did.

They gave each diphthong and affricate one symbol. The phonemizer does not mark which letters form
one phoneme, so a pair is joined in the languages that have it as one.
"""

import regex

from omni_duplex.runtime.phonemizer import Phonemizer

_JOINED = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "oʊ": "O", "əʊ": "Q", "ɔɪ": "Y", "tʃ": "ʧ", "dʒ": "ʤ"}
_ANY = _JOINED | {"c\u0327": "ç"}  # the phonemizer decomposes letters
_ENGLISH = _JOINED | {
    "ʔˌ?n\u0329": "tn",
    r"(\S)\u0329": r"ᵊ\1",  # a syllabic consonant
    r"(?<=[^\sˈˌaeiouæɐɑɒɔɛɜɪʊʌAIOQWY])əl(?![ˈˌaeiouæɐɑɒɔəɛɜɪʊʌᵻAIOQWY])": "ᵊl",
    "eə": "ɛː",
    "e": "A",
    "ʲ(?=[oəOQ])": "j",
    "[ʲ\u0303]": "",
    "x|c\u0327": "k",
    "ɚ": "əɹ",
    "ɐ": "ə",
    "o": "ɔ",
    "r": "ɹ",
    "ɬ": "l",
    "ɾ": "T",
    "ʔ": "t",
}
# By language: espeak-ng's name for it, and patterns to replace, in order.
_SPELLINGS = {
    "en-US": ("en-us", _ENGLISH | {"ɜːɹ?": "ɜɹ", "ɪə": "iə", "ː": ""}),
    "en-GB": ("en", _ENGLISH | {"iə": "ɪə"}),
    "es": ("es", _ANY),
    "fr": ("fr", _ANY),
    "hi": ("hi", _ANY | {r"r\.": "ɽ"}),  # espeak-ng's own name for that flap, not a full stop
    "it": ("it", _ANY | {"ts": "ʦ", "dz": "ʣ", "ss": "S"}),
    "pt-BR": ("pt-br", _ANY),
}
# The phonemizer drops these marks, and at some also the space, so they are put back.
_LOST_MARK = regex.compile(r"([।॥]+|…+|\.{3,}|—+|[¿¡])")
_MARK_SYMBOLS = {"।": ".", "॥": ".", "…": "…", ".": "…", "—": "—", "¿": "", "¡": ""}


def to_phonemes(text: str, language: str, phonemizer: Phonemizer) -> str:
    espeak_name, spellings = _SPELLINGS[language]
    parts = _LOST_MARK.split(text)  # text, mark, text, ..., text
    marks = [_MARK_SYMBOLS[mark[0]] for mark in parts[1::2]]
    said = phonemizer.phonemize(parts[::2], espeak_name)
    phonemes = " ".join("".join(each) + mark for each, mark in zip(said, [*marks, ""], strict=True))
    for pattern, symbol in spellings.items():
        phonemes = regex.sub(pattern, symbol, phonemes)
    return " ".join(phonemes.split())
