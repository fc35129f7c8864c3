"""What of a text is read aloud."""

import unicodedata

import regex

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


def speakable(text: str) -> str:
    """`text` without Markdown marks and emoji, which the phonemizer would name aloud."""
    if not text.isascii():
        text = _EXCESS_MARKS.sub(r"\1", text)
        text = _STYLED_LETTERS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()
