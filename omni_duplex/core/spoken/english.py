"""Spoken forms for English: the rules, most particular first. None sees another's digits."""

import regex

from omni_duplex.core.spoken import amounts, identifiers, names, times
from omni_duplex.core.spoken.lexicon import CODE_WORDS

_RULES = (
    *(identifiers.email, identifiers.web_address, names.abbreviation),
    *(names.compass_point, names.title_or_street, names.roman_numeral),
    *(times.weekday, times.iso_date, times.numeric_date, identifiers.code_by_shape),
    *(identifiers.vanity_number, identifiers.phone_number, times.month_and_year, times.fiscal_year),
    *(times.race_time, amounts.decimal_comma, amounts.slash, amounts.multitude),
    *(identifiers.version_or_host, times.short_date, times.day_first, times.month_first),
    *(times.time_of_day, names.label, identifiers.named_code, identifiers.service_code),
    *(identifiers.place, identifiers.record, amounts.dimension, amounts.inches_after_feet),
    *(amounts.before_number, amounts.minus, amounts.money, times.decade, amounts.height),
    *(amounts.measure, identifiers.mixed_code, amounts.ordinal, amounts.fraction),
    *(identifiers.long_number, times.year_range, amounts.operator, times.year, amounts.number),
    *(names.grade_or_blood_type, names.menu_path_or_hashtag, names.sign),
)
# Two plain words, with nothing just before them that a form could take its meaning from.
_BETWEEN_FORMS = regex.compile(
    rf"(?r)(?<![\d\p{{Sc}}]\S* \S+|\b(?i:{CODE_WORDS})\b\S*(?: \S+){{0,2}}|[<\[][^>\]\n]{{0,200}})"
    r"(?<=(?:\A|\s)[\p{L}\p{M}'’]+)(?<!\p{Lu}) (?=[^\P{L}\p{Lu}])"
)


def expand(sentence: str) -> str:
    """It has as many space-separated words as `sentence`; see `rules`."""
    for each in _RULES:
        sentence = each.apply(sentence)
    return sentence


def last_cut_between_forms(text: str) -> int:
    """The last space at which text that may go on can be cut without parting a form, or 0."""
    found = _BETWEEN_FORMS.search(text)
    return found.start() if found else 0
