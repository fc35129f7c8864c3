"""Classes of punctuation, from Unicode's properties wherever those say enough."""

import regex

_LINE_BREAK = r"[\n\r\v\f\x85\p{Zl}\p{Zp}]"
# ASCII and other look-alikes that writers of these scripts type for their own marks.
_STAND_IN = r"(?<=\p{Armenian}):|(?<=\p{Greek});|(?<=፡)፡|(?<=\p{Devanagari} ?)\|"
_SENTENCE_MARK = rf"(?:[\p{{Sentence_Terminal}}…\N{{GREEK QUESTION MARK}}།]|{_STAND_IN})"
# A colon introduces what follows, and the Ethiopic one is a word space.
_CLAUSE_MARK = r"[[\p{Terminal_Punctuation}՝]--[:：﹕፡]]"
_INSIDE_A_WORD = r"[[:ascii:]][A-Za-z0-9]"  # as in 3.14 or a.b: passed without asking the rules
_EMOJI = r"\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\u200d\ufe0f"
BULLETS = "•◦‣⁃"
_ITEM = rf"(?<=\s)[{BULLETS}]|(?<=\s(?:\d\d?|[b-h]))\)"  # of a list that runs on in one line


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.VERSION1)


SENTENCE_STOP = _compile(rf"{_LINE_BREAK}|{_ITEM}|(?!{_INSIDE_A_WORD}){_SENTENCE_MARK}")
ANY_STOP = _compile(
    rf"{_LINE_BREAK}|{_ITEM}|(?!{_INSIDE_A_WORD})(?:{_SENTENCE_MARK}|{_CLAUSE_MARK})"
)

LINE_BREAK = _compile(_LINE_BREAK)
SENTENCE_MARK = _compile(_SENTENCE_MARK)
MARK_RUN = _compile(rf"(?:{_SENTENCE_MARK}|{_CLAUSE_MARK})+")
SPOKEN = _compile(r"[[\p{L}\p{N}]--\p{Extended_Pictographic}]")
UNSPACED_SCRIPT = _compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]")

# What may trail a mark. Before a space, any quote is a closing one, even German „this“.
TRAILER = _compile(
    rf"(?:[\p{{Pe}}\p{{Quotation_Mark}}\p{{Cf}}*_~`{_EMOJI}--\p{{Ps}}]|\[\d{{0,3}}\]?)*"
)
# Where no space need follow, the next unit's opening quote comes just as close.
SURE_TRAILER = _compile(rf"[\p{{Pe}}\p{{Pf}}\p{{Cf}}～{_EMOJI}]*")
QUOTE_OR_BRACKET = _compile(r"[\p{Pe}\p{Quotation_Mark}`]")

_PAIRED = _compile(rf'{_LINE_BREAK}|[\p{{Ps}}\p{{Pe}}“”«»‹›`"]|\*\*')
_OPENING = _compile(r"[\p{Ps}\p{Pi}\"`*]")
_MAX_DEPTH = 8
_CLOSES = {"„": "“”", "“": "”", "«": "»", "‹": "›", '"': '"”', "`": "`", "*": "*"}


def unclosed(already: str, text: str) -> str:
    """The quotes, brackets and bold marks (as `*`) open after `text`, innermost last."""
    for found in _PAIRED.findall(text):
        mark = found[0]
        if LINE_BREAK.match(mark):
            already = ""
        elif already and _closes(already[-1], mark):
            already = already[:-1]
        elif _OPENING.match(mark):
            already = (already + mark)[-_MAX_DEPTH:]
    return already


def _closes(opener: str, mark: str) -> bool:
    return mark in _CLOSES[opener] if opener in _CLOSES else not _OPENING.match(mark)
