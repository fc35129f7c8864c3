"""Markup, which is the only silent part of a text: Markdown, HTML, SSML and terminal codes."""

import html
import unicodedata
from typing import NamedTuple

import regex

from omni_duplex.core.splitter import has_speech

MAX_BREAK_S = 10.0
_BREAK_S_BY_STRENGTH = {"none": 0, "x-weak": 0.1, "weak": 0.25, "strong": 0.75, "x-strong": 1.25}
_MEDIUM_BREAK_S = 0.5

# Pictures, and code points that stand for no character. © ® and ™ are pictographic, and have names.
EMOJI = (
    r"[[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u20e3\p{Co}\ufffd]"
    r"--[©®™]]+"
)


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.MULTILINE | regex.VERSION1)


# A sentence that only names an opener ("Add a <script> tag") opens no block.
_BLOCK_START = _compile(
    r"^[ \t]{0,8}(?P<fence>`{3,8}|~{3,8})[^`\n]{0,200}$|(?<=[\s:])(?P<fence>```)\w{0,20}\r?$"
    r"|(?<!`|\b(?i:an?|the|use|with|write|type) )"
    r"(?:<!--|<(?P<tag>script|style)\b[^<>]{0,200}>(?! (?:tags?|elements?|blocks?|and|or)\b))"
)
_FRONT_MATTER_START = _compile(r"\A\s{0,8}---[ \t\r]*\n(?=[a-z_][\w-]*:)")
_FRONT_MATTER_END = _compile(r"^(?:---|\.\.\.)[ \t\r]*$")


class Blocks:
    """Code blocks, comments and front matter. A block may span the units of one text."""

    def __init__(self) -> None:
        self._end: regex.Pattern[str] | None = None  # of the block that is open
        self._is_at_start = True

    def outside(self, unit: str) -> str:
        kept, at = [], 0
        if self._is_at_start and (
            start := _FRONT_MATTER_START.match(unit := unit.lstrip("\ufeff"))
        ):
            self._end, at = _FRONT_MATTER_END, start.end()
        self._is_at_start &= not unit.strip()
        while found := (self._end or _BLOCK_START).search(unit, at):
            if self._end is None:
                kept.append(unit[at : found.start()])
                fence, tag = found["fence"], found["tag"]
                closer = rf"{fence}[`~]{{0,8}}[ \t\r]*$" if fence else tag and f"</{tag}>"
                self._end = _compile(closer or "-->")
            else:
                self._end = None
            at = found.end()
        return " ".join(kept if self._end else [*kept, unit[at:]])


_TAGS = (
    "a|b|i|u|s|p|br|hr|em|strong|del|mark|small|kbd|code|pre|sub|sup|ul|ol|li|div|span|h[1-6]|img"
    "|table|thead|tbody|tr|td|th|blockquote|details|summary|speak|emphasis|prosody|say-as|voice"
)
_AFTER_WORD = r"(?<=[\p{L}\p{M}\p{N}\p{Pe}\p{Terminal_Punctuation}%][\p{Quotation_Mark}_]{0,3})"
_REWRITES = [
    (_compile(pattern), replacement)
    for pattern, replacement in (
        (r"\r\n?", "\n"),
        (r"\x1b(?:\[[0-?]{0,64}[ -/]{0,8}[@-~]|\][^\x07\x1b]{0,2048}(?:\x07|\x1b\\)|[(-+].)", ""),
        (r"[[\p{Cf}\p{Variation_Selector}]--\N{ZERO WIDTH NON-JOINER}]", ""),
        (r"[[\s\p{Cc}\p{Cs}]--\n]+", " "),
        (r"^[-=*_|: ]{3,}+$", ""),  # rules and table heads
        (r"^ ?(?:> ?(?![\d\p{Sc}=]| [\d\p{Sc}]))*+(?:#{1,6} |[-*+•◦‣⁃] (?:\[[ xX]\] )?)?", ""),
        (r"^\[[^\[\]\n]{1,100}\]: \S+$|\[\^\w{1,20}\]", ""),  # link targets and footnote marks
        (r"!?\[([^\[\]\n]*+)\]\((?:[^()\n]|\([^()\n]*+\))*+\)", r"\1"),
        (r"<((?:https?://|[\w.+-]{1,64}@)[^<>\s]{1,2048})>", r"\1"),
        (r"`</?(\w{1,20})>`", r"\1"),
        (rf"</?(?:{_TAGS})(?: [^<>\n=]*+=[^<>\n]*+| ?/)?>", " "),
        (r"(?<!\w)<(?!break\b)(\p{L}[\p{L} _-]{0,40})(?<! )>", r"\1"),  # a placeholder
        (r"(?<=\d)( ?)\*\1(?=\d)", " × "),
        (r"`|~~", ""),
        # Emphasis hugs its words. A star that stands free, or begins a code like *67, is a sign.
        (r"(?<![\p{L}\p{N}*\\])\*(?=[\d\p{Sc}][^*\n]{0,200}[^\s*]\*|\d\*)", ""),
        (
            r"(?<![\p{L}\p{N}*\\])(?:\*{1,3}(?=[\p{Quotation_Mark}\p{Ps}_]?\p{L})|\*{2,3}(?=[^\s*]))",
            "",
        ),
        (rf"{_AFTER_WORD}\*{{1,3}}+(?!\p{{N}})", ""),
        (r"(?<![\p{L}\p{N}_\\])_{1,3}+(?=[^\s_])|(?<=[^\s_\\])_{1,3}+(?![\p{L}\p{N}])", ""),
        (r"\\(?=[*_`#\[\]()|~<>.!+-])", ""),
    )
]
_LONE_STAR = _compile(r"(?<=\p{L})\*(?=\p{L})|(?<=\b\p{Lu})\*")  # as in "A*", if it pairs with none
_TABLE_ROW = _compile(r"^ ?\|(.*)$")
_ENTITY = _compile(r"&(?:[A-Za-z]\w{1,31}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")
_BREAK = _compile(r"<break\b([^<>]{0,200})>(?:</break>)?")
_BREAK_TIME = _compile(r"""time=["']?(\d{1,6}(?:\.\d{1,6})?|\.\d{1,6}) ?(ms|s)""")
_BREAK_STRENGTH = _compile(r"""strength=["']?([a-z-]+)""")
# Normalising is quadratic in a run of combining marks. Unicode's stream-safe form allows 30.
_EXCESS_MARKS = _compile(r"([\p{M}\p{Grapheme_Extend}]{30})[\p{M}\p{Grapheme_Extend}]+")
_STYLED_LETTERS = _compile(r"[\p{L}\p{M}\p{Block=Halfwidth_and_Fullwidth_Forms}]+")
_LETTERS = _compile(r"[\p{L}\p{M}]+")


class Segment(NamedTuple):
    text: str
    pause_s: float  # after it


def segments(text: str, *, keeps_wide_marks: bool = False) -> list[Segment]:
    """The text without its markup, cut at each <break>."""
    text = Blocks().outside(text)
    if text.count("*") == 1:
        text = _LONE_STAR.sub(r"\\*", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _TABLE_ROW.sub(
        lambda row: ", ".join(map(str.strip, row[1].strip("| ").split("|"))), text
    )
    pieces = _BREAK.split(text)
    pauses_s = [*map(_break_s, pieces[1::2]), 0]
    styled = _LETTERS if keeps_wide_marks else _STYLED_LETTERS
    return list(map(Segment, (_plain(piece, styled) for piece in pieces[::2]), pauses_s))


def without_markup(text: str) -> str:
    return " ".join(segment.text for segment in segments(text))


def pictures(text: str) -> str:
    return " ".join(_compile(EMOJI).findall(text))


def has_sound(text: str) -> bool:
    """Whether it has a word or a pause beside its markup."""
    return any(has_speech(segment.text) or segment.pause_s for segment in segments(text))


def _plain(text: str, styled: regex.Pattern[str]) -> str:
    text = _ENTITY.sub(lambda found: html.unescape(found[0]), text)
    if not text.isascii():
        text = _EXCESS_MARKS.sub(r"\1", text)
        text = styled.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return regex.sub(r"[^\S\n]+", " ", text).strip()


def _break_s(attributes: str) -> float:
    if time := _BREAK_TIME.search(attributes):
        return min(float(time[1]) / (1000 if time[2] == "ms" else 1), MAX_BREAK_S)
    strength = _BREAK_STRENGTH.search(attributes)
    return _BREAK_S_BY_STRENGTH.get(strength[1] if strength else "", _MEDIUM_BREAK_S)
