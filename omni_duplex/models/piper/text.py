"""What of a text is read aloud, and whether a voice can read it."""

import unicodedata

import regex

from omni_duplex.core.errors import Refused

_TAGS = "a|b|i|u|p|br|hr|em|strong|code|pre|sub|sup|ul|ol|li|div|span|h[1-6]"
_EMOJI = (
    r"\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}"
    r"\N{COMBINING ENCLOSING KEYCAP}"
)
_REWRITES = [
    (regex.compile(pattern, regex.MULTILINE | regex.VERSION1), replacement)
    for pattern, replacement in (
        (r"\r\n?", "\n"),
        (r"[[\p{Cf}\p{Variation_Selector}]--\N{ZERO WIDTH NON-JOINER}]", ""),
        (rf"[[\s\p{{Cc}}\p{{Cs}}\p{{Co}}\ufffd{_EMOJI}]--\n]+", " "),
        (r"^ ?(?:```|~~~)[\w+#-]* ?$|^[-=*_|: ]{3,}+$", ""),  # fences, rules, table heads
        (r"^ ?(?:> ?)*+(?:#{1,6} |[-*+•◦] (?:\[[ xX]\] )?)?", ""),
        (r"!?\[([^\[\]\n]*+)\]\((?:[^()\n]|\([^()\n]*+\))*+\)", r"\1"),
        (rf"</?(?:{_TAGS})(?: [^<>\n=]*+=[^<>\n]*+| ?/)?>", " "),
        (r"(?<=\d)( ?)\*\1(?=\d)", " × "),
        (r"\\(?=\p{P})|[*`]|~~|(?<![\p{L}\p{N}_])_++|(?<!_)_++(?![\p{L}\p{N}])", ""),
        (r"^ ?\||\| ?$|_+", " "),
        (r" ?\|", ","),
        (r"\[{2,}|\]{2,}", " "),  # Piper would take what these enclose for raw phonemes
        (r"  +", " "),
        # A long "a.b.c.d..." overflows a buffer in espeak-ng, so its later dots become spaces.
        (r" ?\.(?<=(?:\p{L}\p{M}{0,4} ?\.\s?){8}) ?", " "),
    )
]
# Normalising is quadratic in a run of combining marks. Unicode's stream-safe form allows 30.
_EXCESS_MARKS = regex.compile(r"([\p{M}\p{Grapheme_Extend}]{30})[\p{M}\p{Grapheme_Extend}]+")
_STYLED_LETTERS = regex.compile(r"[\p{L}\p{M}\p{Block=Halfwidth_and_Fullwidth_Forms}]+")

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


def speakable(text: str) -> str:
    """`text` without Markdown marks and emoji, which the phonemizer would name aloud."""
    if not text.isascii():
        text = _EXCESS_MARKS.sub(r"\1", text)
        text = _STYLED_LETTERS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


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
