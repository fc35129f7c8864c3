"""Abbreviations, Roman numerals and signs."""

import regex

from omni_duplex.core.spoken import lexicon, numbers
from omni_duplex.core.spoken.rules import START, Match, any_of, rule

_NUMERAL = r"(?=[IVXLCM])M{0,3}(?:CM|CD|D?C{0,3})(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
_NAME = r"(?:\p{Lu}\p{Ll}+|\d+(?:st|nd|rd|th))"
# What a title follows, where a street would follow its own name.
_INTRODUCES = regex.compile(
    r"(?r)(?:\A\W*\p{L}+|\b(?:Dear|Hello|Hi|Thanks|Ask|Call|See|Meet|Visit|Tell|With|And|But)) \Z"
)
_ADDRESS = regex.compile(rf"(?r)\d\w* (?:\S+ )?(?:{_NAME} ){{1,3}}\Z")
_AFTER_NAME = regex.compile(rf"(?r){_NAME},? \Z")
_BEFORE_NAME = regex.compile(r" (?!(?:Apt|Ste|Suite|Unit|[NS][EW]?)\b)\p{Lu}")


@rule(rf"{START}{any_of(lexicon.ABBREVIATIONS)}(?:(?<=/)(?= )|(?<!/)(?![\p{{L}}\p{{N}}/]))")
def abbreviation(found: Match) -> str:
    return lexicon.ABBREVIATIONS[found[0]]


@rule(
    rf"{START}(?P<short>{any_of(lexicon.LABELS)})"
    r"(?:\.|(?<=[№§])|(?<![Nn]o|\bp|ca|fig)(?= ))(?= ?#?\d)"
)
def label(found: Match) -> str:
    return lexicon.LABELS[found["short"]]


@rule(rf"(?<=\d )(?P<short>{any_of(lexicon.COMPASS)})\.?(?= {_NAME} {any_of(lexicon.STREETS)}\b)")
def compass_point(found: Match) -> str:
    return lexicon.COMPASS[found["short"]]


@rule(rf"{START}(?P<short>{any_of(lexicon.TITLES | lexicon.STREETS)})(?:\.|(?![\w'’-]))")
def title_or_street(found: Match) -> str | None:
    """Dr. and St. are titles before a name, and streets after one."""
    short, text, start = found["short"], found.string, found.start()
    is_street = short in lexicon.STREETS and bool(_AFTER_NAME.search(text, 0, start))
    is_title = short in lexicon.TITLES and _BEFORE_NAME.match(text, found.end())
    if short in ("Mr", "Mrs"):
        return lexicon.TITLES[short]
    if is_street and is_title:
        is_street = bool(_ADDRESS.search(text, 0, start)) or (
            short == "St" and not _INTRODUCES.search(text, 0, start)
        )
    if is_street:
        return lexicon.STREETS[short]
    return lexicon.TITLES[short] if is_title else None


@rule(
    rf"(?<=\b(?P<name>\p{{L}}+)\.? )(?P<numeral>{_NUMERAL})(?![\w'’-])"
    rf"|{START}(?P<numeral>{_NUMERAL})(?= century)"
)
def roman_numeral(found: Match) -> str | None:
    name, numeral = found["name"], found["numeral"]
    value = numbers.roman(numeral)
    if name is None or found.string.startswith(" century", found.end()):
        return numbers.ordinal(value)
    if len(numeral) == 1 and (numeral not in "IVX" or not name.istitle()):
        return None
    # "I" is the pronoun if a verb may follow it.
    if (
        numeral == "I"
        and name != "War"
        and regex.match(
            r" (?!was|is|and|ended|began|of|in|reigned|ruled|died|lasted|covers)\p{Ll}",
            found.string,
            pos=found.end(),
        )
    ):
        return None
    if regex.fullmatch(lexicon.ROMAN_LABELS, name.title()):
        return numbers.cardinal(value)
    if regex.fullmatch(lexicon.MONARCHS, name) or (name.istitle() and numeral in ("II", "III")):
        return f"the {numbers.ordinal(value)}"
    is_unmistakable = (
        len(numeral) > 1 and set(numeral) <= set("IVX") and numeral not in ("IV", "XXX")
    )
    return numbers.cardinal(value) if is_unmistakable else None


@rule(rf"{START}(?P<letter>AB|[A-FO])(?P<sign>[-−+])(?=[.,;:!?)]|\Z| (?!and|or|to)\p{{L}})")
def grade_or_blood_type(found: Match) -> str:
    is_blood = found["letter"] in ("AB", "O") or "blood" in found.string.lower()
    plus, minus = ("positive", "negative") if is_blood else ("plus", "minus")
    return f"{' '.join(found['letter'])} {plus if found['sign'] == '+' else minus}"


@rule(r"(?<=\p{Lu}\p{Ll}+ )>(?= \p{Lu}\p{Ll})|(?<!\S)#(?=\p{L}{3})")
def menu_path_or_hashtag(found: Match) -> str:
    return "then" if found[0] == ">" else "hashtag"


@rule(f"(?P<sign>{any_of(lexicon.SIGNS)})+")
def sign(found: Match) -> str:
    return " ".join(lexicon.SIGNS[each] for each in found.captures("sign"))
