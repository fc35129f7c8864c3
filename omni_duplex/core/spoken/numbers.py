"""English numbers in words. `inflect` spells them; these choose how."""

import unicodedata
from functools import lru_cache
from typing import Any

_MAX_CARDINAL_DIGITS = 15  # nobody follows more, and they are read one by one


def _engine() -> Any:
    """A new one for each use, since it keeps a call's state and voices run on several threads."""
    import inflect  # its import takes a second, which a voice's warm-up pays

    return inflect.engine()


@lru_cache(4096)
def cardinal(value: int) -> str:
    return str(_engine().number_to_words(value, andword="")).replace(",", "")


def ordinal(value: int) -> str:
    return str(_engine().ordinal(cardinal(value)))


def plural(words: str) -> str:
    """Of number words: "nineteen eighties"."""
    return (
        f"{words[:-1]}ies" if words.endswith("y") else words + ("es" if words[-1] == "x" else "s")
    )


def digits(text: str) -> str:
    return " ".join(cardinal(int(each)) for each in text if each.isdecimal())


def number(text: str) -> str:
    """Digits with optional thousands marks and decimals."""
    whole, point, decimals = text.replace(",", "").partition(".")
    is_code = len(whole) > _MAX_CARDINAL_DIGITS or (len(whole) > 1 and whole.startswith("0"))
    words = digits(whole) if is_code or not whole else cardinal(int(whole))
    return f"{words} point {digits(decimals)}".strip() if point else words


def pair(value: int) -> str:
    """The last two digits of a year or a time."""
    return f"oh {cardinal(value)}" if value < 10 else cardinal(value)


def year(value: int) -> str:
    century, rest = divmod(value, 100)
    if century % 10 == 0 and rest < 10:
        return cardinal(value)
    return f"{cardinal(century)} {pair(rest) if rest else 'hundred'}"


def fraction(top: int, bottom: int, article: bool = False) -> str:
    """With `article` it follows a whole number: "and a half"."""
    name = {2: "half", 4: "quarter"}.get(bottom) or ordinal(bottom).removeprefix("one ")
    if top != 1:
        return f"{cardinal(top)} {'halves' if bottom == 2 else f'{name}s'}"
    return f"{('an' if name[0] == 'e' else 'a') if article else 'one'} {name}"


def vulgar_fraction(character: str) -> tuple[int, int]:
    top, bottom = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return int(top), int(bottom)


def roman(numeral: str) -> int:
    values = [{"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}[c] for c in numeral]
    pairs = zip(values, [*values[1:], 0], strict=True)
    return sum(-value if value < following else value for value, following in pairs)
