"""Money, measures, fractions, ranges and plain numbers."""

import regex

from omni_duplex.core.spoken import numbers
from omni_duplex.core.spoken.lexicon import CURRENCIES, SCALES, UNITS
from omni_duplex.core.spoken.rules import DASH, END, NUMBER, START, Match, any_of, rule

_VULGAR = "[¼-¾⅐-⅞]"
_FRACTION = rf"(?:(?:\d++[ -])?\d{{1,3}}/\d{{1,3}}+(?![/.]\d)|(?:\d++ ?)?{_VULGAR})"
_QUANTITY = rf"(?:(?<![\d./]){_FRACTION}|{NUMBER})"
_CURRENCY = any_of(CURRENCIES)
_SIGN = any_of(each for each in CURRENCIES if not each[-1].isalpha() and "." not in each)
_SCALE = rf"(?:{any_of(SCALES)}| {any_of(each for each in SCALES if len(each) > 2)}){END}"
_UNIT = any_of(UNITS)
_PER = rf"(?:/(?P<per>{_UNIT}|\p{{Ll}}{{3,}}){END})?"
_NOT_NOUNS = "a|an|and|or|to|for|in|on|at|of|off|per|each|is|was|from|with|by|more|less|if|but|the"
_AFTER_ARTICLE = regex.compile(r"(?ri)\b(?:an?|this|that)\s\Z")
_BEFORE_NOUN = regex.compile(rf" (?!(?:{_NOT_NOUNS})\b)\p{{Ll}}")
_LATER_AMOUNT = regex.compile(rf" (?:and|to) {_SIGN}(\d{{1,3}}(?:\.\d+)?){_SCALE}")
_COUNTED = regex.compile(r" (?:people|(?!was|is|has|across|plus|less)\p{Ll}+s)\b")
_AFTER_HOURS = regex.compile(r"(?r)\d ?h(?:rs?)? ?\Z")


def _noun(forms: str, is_one: bool) -> str:
    singular, _, plural = forms.partition("/")
    return singular if is_one else plural or f"{singular}s"


def _is_adjective(found: Match) -> bool:
    """As in "a $5 bill", whose unit is singular."""
    text = found.string
    return bool(
        _AFTER_ARTICLE.search(text, 0, found.start()) and _BEFORE_NOUN.match(text, found.end())
    )


def _per(found: Match) -> str:
    return f" per {_noun(UNITS.get(found['per'], found['per']), True)}" if found["per"] else ""


def _quantity(text: str) -> str:
    parts = regex.fullmatch(rf"(?:(\d+)[ -]?)??(?:(\d+)/(\d+)|({_VULGAR}))", text)
    if not parts:
        return numbers.number(text)
    whole = f"{numbers.number(parts[1])} and " if parts[1] else ""
    top, bottom = numbers.vulgar_fraction(parts[4]) if parts[4] else map(int, parts.group(2, 3))
    if top < bottom and (top == 1 or bottom in (3, 4, 5, 6, 8, 16, 32) or whole):
        return whole + numbers.fraction(top, bottom, article=bool(whole))
    relation = "out of" if top <= bottom and bottom in (5, 10, 20, 100) else "over"
    return f"{whole}{numbers.cardinal(top)} {relation} {numbers.cardinal(bottom)}"


@rule(
    rf"(?<![\d,.])(?:\d{{1,3}}(?:\.\d{{3}})++,\d\d?|(?<={_SIGN})\d++,\d\d"
    rf"|\d++,\d\d?(?= ?(?:{_UNIT}|{_CURRENCY}){END}))(?!\d|,\d)"
)
def decimal_comma(found: Match) -> str:
    """Into English marks, for the rules that follow."""
    return found[0].replace(".", "").replace(",", ".")


@rule(rf"(?<![\w%)\p{{Sc}}]|\d )[-−–](?={_SIGN}?\.?\d)|(?<=\d )−(?=\d)|(?<=: )[-−](?= {_SIGN}\d)")
def minus(_: Match) -> str:
    return "minus"


def _money(amount: str, scale: str | None, currency: str, is_adjective: bool = False) -> str:
    unit, hundredth = CURRENCIES[currency].split(",")
    whole, _, decimals = amount.replace(",", "").partition(".")
    if scale or (decimals and (len(decimals) > 2 or not hundredth)):
        scaled = f"{numbers.number(amount)} {SCALES[scale.strip()] if scale else ''}"
        return f"{scaled} {_noun(unit, is_adjective)}"
    parts, cents = [], int(decimals.ljust(2, "0"))
    if whole.strip("0") or not cents:
        parts.append(f"{numbers.number(whole or '0')} {_noun(unit, is_adjective or whole == '1')}")
    if cents:
        parts.append(f"{numbers.cardinal(cents)} {_noun(hundredth, is_adjective or cents == 1)}")
    return " and ".join(parts)


def _shares_later_scale(found: Match) -> bool:
    """As the first amount of "between $1.5 and $2 million" does."""
    later = _LATER_AMOUNT.match(found.string, found.end())
    opens = found.string[: found.start()].lower().endswith(("between ", "from "))
    return bool(later and opens and float(found["amount"].replace(",", "")) < float(later[1]))


@rule(
    rf"(?:(?:{START}|(?={_SIGN}))(?P<currency>{_CURRENCY}) ?(?P<minus>[-−])?"
    rf"(?:(?P<from>{NUMBER})(?P<from_scale>{_SCALE})?{DASH}(?P=currency)?)?"
    rf"(?P<amount>{NUMBER})(?P<scale>{_SCALE})?(?: (?:dollars|euros|pounds|USD){END})?"
    rf"|(?:(?P<from>{NUMBER}){DASH})?(?P<amount>{NUMBER})(?P<scale>{_SCALE})? ?"
    rf"(?P<currency>{_CURRENCY}){END}(?! ?\d)){_PER}"
)
def money(found: Match) -> str:
    currency, low, low_scale = found.group("currency", "from", "from_scale")
    if not (low or found["scale"] or found["minus"]) and _shares_later_scale(found):
        return numbers.number(found["amount"])
    spoken = _money(found["amount"], found["scale"], currency, _is_adjective(found))
    if low and ("." in low and not found["scale"]):
        spoken = f"{_money(low, low_scale, currency)} to {spoken}"
    elif low:
        spoken = (
            f"{numbers.number(low)} {SCALES[low_scale.strip()] if low_scale else ''} to {spoken}"
        )
    return ("minus " if found["minus"] else "") + spoken + _per(found)


@rule(rf"""{START}(\d\d?)['’′] ?(\d\d?)(?:["”″]|'')?(?!\w)""")
def height(found: Match) -> str:
    return f"{numbers.number(found[1])} foot {numbers.number(found[2])}"


@rule(
    rf"(?:{START}|(?<=\t))(?:(?P<from>{_QUANTITY})[%°]?{DASH}(?!\d\d?/))?(?P<amount>{_QUANTITY})"
    rf"(?P<gap>[ \t-]?)(?P<unit>{_UNIT})(?P<power>[²³])?(?:(?<=\p{{L}})\.(?= \p{{Ll}}|\ \d))?"
    rf"(?![\p{{L}}\d'’]|-\p{{L}}(?<=\b\p{{L}}-\p{{L}})){_PER}"
)
def measure(found: Match) -> str | None:
    unit, amount, text = found["unit"], found["amount"], found.string
    is_quote = unit == '"' and (found["gap"] or text.count('"', 0, found.start()) % 2)
    is_word = unit == "in." and not _BEFORE_NOUN.match(text, found.end())
    is_street = unit == "W" and regex.match(r"\.? [\p{Lu}\d]", text, pos=found.end())
    if is_quote or is_word or is_street:
        return None
    if unit == "m" and _AFTER_HOURS.search(text, 0, found.start()):
        unit = "min"
    elif unit == "m" and not found["gap"] and _COUNTED.match(text, found.end()):
        return f"{_quantity(amount)} million"
    is_part = bool(regex.fullmatch(rf"\d+/\d+|{_VULGAR}", amount))
    is_one = is_part or found["gap"] == "-" or _is_adjective(found) or amount == "1"
    low = f"{_quantity(found['from'])} to " if found["from"] else ""
    power = {"²": "square ", "³": "cubic "}.get(found["power"], "")
    name = _noun(UNITS[unit], is_one and not (low and amount == "1"))
    if is_part and not low and not _quantity(amount).startswith("one ") and unit[0].isalpha():
        name = f"of {'an' if name.startswith(('in', 'ou', 'hour')) else 'a'} {name}"
    return f"{low}{_quantity(amount)} {power}{name}{_per(found)}"


@rule(rf"(?<=\d ?(?:ft|feet|foot)\.? \d\d? ?)in{END}")
def inches_after_feet(_: Match) -> str:
    return "inches"


@rule(r"(?<![\w.,])(100|1,?000)['’]?s(?= of\b)")
def multitude(found: Match) -> str:
    return "hundreds" if found[1] == "100" else "thousands"


@rule(
    r"(?<=\b(?i:(?P<counted>step|page|part|question|slide|attempt)) \d{1,3})/(?=\d)"
    rf"|(?<=\d\.\d)/(?=(?:5|10){END})|(?<=\d)(?P<often>x/)(?=day|week|month|year)"
)
def slash(found: Match) -> str:
    return "of" if found["counted"] else "times a" if found["often"] else "out of"


@rule(r"(?<=\d)(?: ?x ?|×)(?=\.?\d)")
def dimension(found: Match) -> str:
    return "times" if "=" in found.string[found.end() : found.end() + 16] else "by"


@rule(rf"(?<![\w.])(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?i:st|nd|rd|th){END}")
def ordinal(found: Match) -> str:
    return numbers.ordinal(int(found[1].replace(",", "")))


@rule(rf"(?<![\d./]){_FRACTION}")
def fraction(found: Match) -> str:
    return _quantity(found[0])


_BETWEEN_NUMBERS = {"**": "to the power of", "^": "to the power of", "/": "divided by", ":": "to"}


@rule(rf"(?<=\d)(?:{DASH}| ?(?:\*\*|\^) ?| / |:)(?=\.?\d|minus\t)")
def operator(found: Match) -> str:
    sign, is_equation = found[0].strip(), "=" in found.string[found.end() : found.end() + 16]
    return _BETWEEN_NUMBERS.get(sign, "minus" if is_equation else "to")


@rule(r"[~≈#](?= ?[\d\p{Sc}])")
def before_number(found: Match) -> str:
    return "number" if found[0] == "#" else "about"


@rule(rf"(?P<amount>{NUMBER}|\d++)(?:(?P<suffix>[kKMBx]|bn){END})?")
def number(found: Match) -> str:
    amount, suffix = numbers.number(found["amount"]), found["suffix"]
    if not suffix:
        return amount
    # 4K and seat 12B are names.
    is_name = suffix in "KB" and len(found["amount"]) <= (1 if suffix == "K" else 2)
    return f"{amount} {suffix if is_name else SCALES.get(suffix, 'times')}"
