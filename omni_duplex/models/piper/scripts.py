"""Which writing systems a voice can read."""

import regex

from omni_duplex.core.errors import Refused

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


def check_script(text: str, language: str) -> None:
    """Refuse letters that the phonemizer of `language` would spell out by name."""
    family = language.split("-")[0].lower()
    scripts = [name for name, codes in _LANGUAGES_BY_SCRIPT.items() if family in codes.split()]
    known = "".join(rf"\p{{{name}}}" for name in ("Latin", "Common", *scripts))
    # A Greek letter by itself is a symbol, as in "π r²", and its name is how it is read.
    symbol = r"(?<!\p{Greek})\p{Greek}(?!\p{Greek})"
    foreign = regex.search(rf"(?V1)(?!{symbol})[[\p{{L}}\p{{Nd}}]--[{known}]]{{1,12}}", text)
    if foreign:
        named = (name for name in _LANGUAGES_BY_SCRIPT if regex.match(rf"\p{{{name}}}", foreign[0]))
        script = f"the {name} script" if (name := next(named, None)) else "the script"
        message = f"This voice ({language}) cannot speak {script} of {foreign[0]!r}."
        raise Refused("unsupported_script", message, "input")
