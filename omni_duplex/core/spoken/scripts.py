"""Which writing systems a voice can read."""

from functools import cache

import regex

# The phonemizer reads Latin letters in every language, and these scripts in the ones listed.
_LANGUAGES_BY_SCRIPT = {
    "Arabic": "ar fa ps sd ug ur",
    "Armenian": "hy hyw",
    "Bengali": "as bn",
    "Cyrillic": "ba be bg kk ky mk ru sr tt uk",
    "Devanagari": "hi kok mr ne",
    "Ethiopic": "am ti",
    "Georgian": "ka",
    "Greek": "el grc",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": "cmn hak yue zh",
    "Hangul": "ko",
    "Hebrew": "he",
    "Hiragana": "ja",
    "Kannada": "kn",
    "Katakana": "ja",
    "Malayalam": "ml",
    "Myanmar": "my",
    "Oriya": "or",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
}


@cache
def foreign_letters(language: str) -> regex.Pattern[str]:
    """Runs of the letters that the phonemizer of `language` would spell out by name."""
    family = language.split("-")[0].lower()
    scripts = [name for name, codes in _LANGUAGES_BY_SCRIPT.items() if family in codes.split()]
    known = "".join(rf"\p{{{name}}}" for name in ("Latin", "Common", *scripts))
    # A Greek letter by itself is a symbol, as in "π r²", and its name is how it is read.
    symbol = r"(?<!\p{Greek})\p{Greek}(?!\p{Greek})"
    letter = rf"[[\p{{L}}\p{{Nd}}]--[{known}]]"
    return regex.compile(rf"(?V1)(?!{symbol}){letter}[{letter}\p{{M}}ー]*")


def describe_script(letters: str) -> str:
    names = (name for name in _LANGUAGES_BY_SCRIPT if regex.match(rf"\p{{{name}}}", letters))
    return f"the {name} script" if (name := next(names, None)) else "the script"
