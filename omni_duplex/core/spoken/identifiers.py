"""What is read piece by piece: addresses, phone numbers and codes."""

import regex

from omni_duplex.core.spoken import numbers
from omni_duplex.core.spoken.lexicon import ADDRESS_SIGNS, CODE_WORDS
from omni_duplex.core.spoken.rules import END, START, Match, rule

_ENDINGS = (
    "com|org|net|edu|gov|mil|io|ai|dev|app|info|biz|co|us|uk|ca|de|fr|in|tv|me|ly"
    "|pdf|txt|csv|json|yaml|html|py|js|md|png|jpg|docx|xlsx|zip|mp3|wav"
)
_SPELLED = regex.compile(r"www|https?|ftp|io|ai|uk|us|edu|api|faq|[^aeiouy]+|\w", regex.IGNORECASE)
_PATH = r"""(?:[/:?#][^\s<>"]*(?<![\p{P}--/]))?"""
_NOT_CODES = regex.compile(r"\d+(?:st|nd|rd|th|s|[xX]\d*|[ap]m)", regex.IGNORECASE)


def spell(text: str) -> str:
    """Letters and digits one by one, with a pause for each separator."""
    groups = regex.findall(r"[\p{L}\d]+", text)
    return ", ".join(
        " ".join(numbers.digits(c) if c.isdecimal() else c.upper() for c in group)
        for group in groups
    )


def _piecewise(found: Match) -> str:
    def say(piece: str) -> str:
        if piece.isdecimal():
            return numbers.number(piece) if len(piece) <= 2 else numbers.digits(piece)
        if piece.isalpha():
            return spell(piece) if _SPELLED.fullmatch(piece) else piece
        return ADDRESS_SIGNS.get(piece, piece)

    return " ".join(map(say, regex.findall(r"\p{L}+|\d+|.", found[0].removeprefix("https://"))))


email = rule(r"(?<![\w.+%-])[\w.+%-]++@[\w-]+(?:\.[\w-]+)*")(_piecewise)
web_address = rule(
    rf"(?V1)(?<![\w.-])(?:(?:[a-z]+://|www\.)[\w-]++(?:\.[\w-]++)*|(?:[\w-]++\.)+(?:{_ENDINGS}){END})"
    + _PATH
)(_piecewise)


@rule(
    rf"(?<![\w.])(?P<v>v)?(?P<parts>\d++(?:\.\d++){{2,}}|(?<=v)\d++\.\d++)(?::(?P<port>\d++))?{END}"
)
def version_or_host(found: Match) -> str:
    parts = found["parts"].split(".")
    port = f" colon {numbers.digits(found['port'])}" if found["port"] else ""
    if len(parts) == 4 and not found["v"]:
        return " dot ".join(map(numbers.digits, parts)) + port
    return ("version " if found["v"] else "") + " point ".join(map(numbers.number, parts)) + port


@rule(
    rf"(?<![\w.,$-])(?:\+\d{{7,15}}|\+\d{{1,3}}(?:[ .-]\(?\d{{1,5}}\)?){{2,6}}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|0\d{1,4} \d{3,4} ?\d{3,4}"  # with a trunk prefix, as in Britain
    r"|\d{3}-\d{2}-\d{4}|\d{5}-\d{4}|\d{4}(?:[ -]\d{4}){3}"
    rf"|[2-9]\d\d(?<!00)-\d{{4}}|\d{{3}}-(?!\d\d00)\d{{4}}){END}(?![.,]\d)"
)
def phone_number(found: Match) -> str:
    text = regex.sub(r"^\+1(\d{3})(\d{3})(\d{4})$", r"+1 \1 \2 \3", found[0])
    spoken = spell(text).replace("eight zero zero,", "eight hundred,", text.startswith("1-800"))
    return f"plus {spoken}" if text.startswith("+") else spoken


@rule(
    rf"(?i)(?<={START}(?:{CODE_WORDS})\.?"
    r"(?: (?:is|are|was|in|with|at|on|us|me|no\.?|number)){0,2}:? ?)"
    r"(?P<hash>#)?(?P<code>\d{3,}+(?:[ -]\d{2,}+)*+)(?![\p{L}%]|[.,:/]\d| (?!is|was|has)\p{L}+s\b)"
)
def named_code(found: Match) -> str:
    is_named = found.string[: found.start()].lower().rstrip().endswith("number")
    return ("number " if found["hash"] and not is_named else "") + spell(found["code"])


@rule(
    rf"{START}(?:0x[\dA-Fa-f]++|[A-Z]{{2}}\d\d(?: [A-Z\d]{{4}}){{3,7}}(?: \d{{1,3}})?"  # or an IBAN
    r"|(?<=[xX*•]{2}[ -]?)\d{4}"  # what a mask leaves
    r"|(?<=\p{Ll},? [A-Z]{2} )(?<!\b(?:ID|AM|PM) )\d{5}(?! \p{Ll}+s\b)"  # a state's ZIP code
    rf"|(?<=\b(?i:call|dial|text) \d{{3}} or )\d{{3}}){END}(?![.,]\d)"
)
def code_by_shape(found: Match) -> str:
    return spell(found[0])


@rule(rf"{START}1-(8\d\d)-([A-Z][A-Z-]{{3,}}){END}")
def vanity_number(found: Match) -> str:
    prefix = "eight hundred" if found[1] == "800" else numbers.digits(found[1])
    return f"one, {prefix}, {found[2].lower().replace('-', ' ')}"


@rule(
    r"(?<=\b(?i:seats?|gate|row|apartment|unit|room|flat|suite)(?: \d+[A-Z],?| or| and){0,6} )"
    rf"(\d{{1,2}})([A-Z]){END}"
)
def place(found: Match) -> str:
    """Its letter is no unit."""
    return f"{numbers.number(found[1])} {found[2]}"


@rule(rf"(?<![\w.,-])\d\d?(?:-\d\d?){{2,3}}{END}(?!-| ?=)")
def record(found: Match) -> str:
    """A team's formation, or its wins, losses and ties."""
    return " ".join(map(numbers.number, found[0].split("-")))


@rule(r"(?<![\w*#])\*[\d*]*\d#?")
def service_code(found: Match) -> str:
    names = {"*": "star", "#": "pound"}
    return " ".join(names.get(each) or numbers.digits(each) for each in found[0])


@rule(rf"(?<![\w.,-])(?=[A-Z\d-]*\d)(?=[A-Z\d-]*[A-Z])[A-Z\d]++(?:-[A-Z\d]++)*+{END}")
def mixed_code(found: Match) -> str | None:
    """A name with one small number, such as COVID-19 or 4K, is left to be read as a word."""
    runs = regex.findall(r"\d+", found[0])
    if (len(runs) == 1 and len(runs[0]) <= 2) or _NOT_CODES.fullmatch(found[0]):
        return None
    return spell(found[0])


@rule(r"(?<![\d.,])(?!\d*000(?!\d))\d{6,}+(?![.,]\d)")
def long_number(found: Match) -> str:
    """A quantity this long is round, or has thousands marks."""
    return numbers.digits(found[0])
