"""Dates, times of day, years and decades."""

import regex

from omni_duplex.core.spoken import numbers
from omni_duplex.core.spoken.lexicon import DAYS, MONTH_NAMES, MONTHS
from omni_duplex.core.spoken.rules import DASH, END, START, Match, any_of, rule

_MONTH = rf"(?P<month>{any_of(MONTHS)})(?:(?<!May|June|July|\w{{5}})\.)?"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_TH = "(?:st|nd|rd|th)?"
_YEAR = r"(?:1[1-9]|20|(?<=\b(?:year|[Ii]n|by)\s)10)\d\d"
_HALF = r"(?: ?[AaPp](?:\.[Mm]\.?|[Mm])|(?<=:\d\d)[ap])(?!\p{L})"
_HOUR = r"(?:2[0-4]|[01]?\d)"
_CLOCK = rf"{_HOUR}(?::[0-5]\d){{1,2}}"
_TIME = rf"(?:(?:{_CLOCK}|{_HOUR}(?:\.[0-5]\d)?){_HALF}|{_CLOCK})"
_BEFORE_YEARS = (
    "in|since|of|by|from|until|till|to|and|year|circa|around|before|after|between|early|late"
)
_COUNTS = regex.compile(r"(?<=\b[Ii]n )\S+ \d+ (?:people|\p{Ll}{3,}s)\b")  # "in May 20 people came"


def _date(month: int, day: int, year: str) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    said = numbers.year(int(year)) if len(year) == 4 else numbers.pair(int(year))
    return f"{MONTH_NAMES[month - 1]} {numbers.ordinal(day)}, {said}"


def _time(text: str) -> str:
    hour, minute, *second = [*map(int, regex.findall(r"\d+", text)), 0][:3]
    half = regex.search(r"[AaPp]", text)
    words = [numbers.cardinal(hour)]
    if minute:
        words.append(numbers.pair(minute))
    elif ":" in text and not half:
        words.append("o'clock" if 1 <= hour <= 12 else "hundred")
    if any(second):
        words.append(f"and {numbers.cardinal(second[0])} second{'s' * (second[0] != 1)}")
    return " ".join([*words, *([f"{half[0].upper()} M"] if half else [])])


@rule(
    rf"{START}(?P<year>{_YEAR})([-/])(?P<month>\d\d)\2(?P<day>\d\d)"
    rf"(?:T(?P<time>{_CLOCK})(Z)?)?{END}"
)
def iso_date(found: Match) -> str | None:
    date = _date(int(found["month"]), int(found["day"]), found["year"])
    zone = " U T C" if found[0].endswith("Z") else ""
    return f"{date} at {_time(found['time'])}{zone}" if date and found["time"] else date


@rule(rf"(?<![\w./-])(\d\d?)(?:/(\d\d?)/({_YEAR}|\d\d)|[.-](\d\d?)[.-]({_YEAR})){END}")
def numeric_date(found: Match) -> str | None:
    """The month comes first, unless that cannot be or the marks are dots."""
    first, second, year = int(found[1]), int(found[2] or found[4]), found[3] or found[5]
    is_day_first = first > 12 or ("." in found[0] and second <= 12)
    return _date(second, first, year) if is_day_first else _date(first, second, year)


@rule(
    r"(?<![\w./-])(1[0-2]|0?[1-9])/(?:((?:19|20)\d\d)|(?<=\b(?i:exp\w*).{0,12}\d\d/)([2-4]\d))"
    r"(?![\w/])"
)
def month_and_year(found: Match) -> str:
    """A card's "08/27" could be a day as well, so it is read as printed."""
    if found[2]:
        return f"{MONTH_NAMES[int(found[1]) - 1]} {numbers.year(int(found[2]))}"
    return f"{numbers.pair(int(found[1]))}, {numbers.pair(int(found[3]))}"


@rule(rf"{START}FY ?((?:19|20)\d\d){END}")
def fiscal_year(found: Match) -> str:
    return f"F Y {numbers.year(int(found[1]))}"


@rule(r"(?<![\w.,:])(\d\d?):([0-5]\d)\.(\d{1,3})(?![\w:]|\.\d)")
def race_time(found: Match) -> str:
    minutes, seconds = numbers.number(found[1]), numbers.pair(int(found[2]))
    return f"{minutes} {seconds} point {numbers.digits(found[3])}"


@rule(r"(?<=\b(?:[Oo]n|[Dd]ue|until|[Ee]xpires|dated) )(1[0-2]|0?[1-9])/(\d\d?)(?![\w/]| of\b)")
def short_date(found: Match) -> str | None:
    day = int(found[2])
    return f"{MONTH_NAMES[int(found[1]) - 1]} {numbers.ordinal(day)}" if 1 <= day <= 31 else None


@rule(
    rf"{START}{_MONTH} (?:(?P<day>{_DAY}){_TH}(?:{DASH}(?P<last>{_DAY}){_TH})?"
    rf"(?:,? (?P<year>{_YEAR}))?|(?P<year>{_YEAR})){END}(?![:%]|[.,]\d)"
)
def month_first(found: Match) -> str | None:
    if found[0][-1].isdigit() and not found["year"] and _COUNTS.match(found.string, found.start()):
        return None
    days = " to ".join(numbers.ordinal(int(each)) for each in found.group("day", "last") if each)
    year = numbers.year(int(found["year"])) if found["year"] else ""
    return f"{MONTHS[found['month']]} {', '.join(filter(None, (days, year)))}"


@rule(
    rf"(?<![\w.,:])(?P<day>{_DAY}){_TH}(?: of |[ -]){_MONTH}"
    rf"(?:(?:,? |-)(?P<year>{_YEAR}))?{END}(?! \d\d?\b)"
)
def day_first(found: Match) -> str:
    article = "" if found.string[: found.start()].lower().endswith("the ") else "the "
    year = f", {numbers.year(int(found['year']))}" if found["year"] else ""
    return f"{article}{numbers.ordinal(int(found['day']))} of {MONTHS[found['month']]}{year}"


@rule(
    rf"{START}(?P<day>{any_of(DAYS)})(?:\.?{DASH}(?P<last>{any_of(DAYS)}){END}"
    rf"|\.?(?=,? (?:\d|{any_of(MONTHS)}\b)))"
)
def weekday(found: Match) -> str:
    return " to ".join(DAYS[each] for each in found.group("day", "last") if each)


@rule(
    rf"(?<![\w.,:])(?:(?P<from>{_TIME}|{_HOUR}){DASH}(?P<to>{_TIME})|(?P<to>{_TIME}))(?![\w]|[:.]\d)"
)
def time_of_day(found: Match) -> str:
    return " to ".join(_time(each) for each in found.group("from", "to") if each)


@rule(
    rf"(?<![\w.,])(?:(?P<year>(?:1\d|20)\d0)|['’](?P<tens>[1-9]0)"
    r"|(?<=\b(?:the|his|her|their|my|your|our|early|late|mid|low|high)[ -])(?P<tens>[1-9]0))"
    rf"['’]?s{END}"
)
def decade(found: Match) -> str:
    said = (
        numbers.year(int(found["year"])) if found["year"] else numbers.cardinal(int(found["tens"]))
    )
    return numbers.plural(said)


@rule(rf"(?<![\w.,$])({_YEAR}){DASH}({_YEAR}|\d\d){END}(?![.,]\d| \p{{Ll}}+s\b)")
def year_range(found: Match) -> str:
    last = numbers.year(int(found[2])) if len(found[2]) == 4 else numbers.pair(int(found[2]))
    return f"{numbers.year(int(found[1]))} to {last}"


@rule(
    rf"(?<![\w.,])(?:(?<=\b(?i:{_BEFORE_YEARS}) ){_YEAR}(?! \p{{Ll}}{{3,}}s\b| people)"
    rf"|{_YEAR}(?! (?!was|is|has)\p{{Ll}}+s\b| people)){END}(?![.,]\d)"
)
def year(found: Match) -> str:
    """Unless it counts something."""
    return numbers.year(int(found[0]))
