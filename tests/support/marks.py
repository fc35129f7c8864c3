"""The marks that say how deep a test goes and what it runs on. The names are vllm-omni's."""

import pytest

LEVELS = ("core_model", "advanced_model", "full_model")
CARDS = {"cuda": ("H100", "H800", "B200"), "npu": ("A3",)}
PLATFORM_OF = {card: platform for platform, cards in CARDS.items() for card in cards}
COUNTS = {"cards_1": 1, "cards_2": 2}

DESCRIPTIONS = {
    "core_model": "runs on every pull request",
    "advanced_model": "runs on every merge",
    "full_model": "runs nightly",
    "cpu": "needs no card",
    **{platform: f"runs on the {platform} platform" for platform in CARDS},
    **{card: f"may run on this {platform} card" for card, platform in PLATFORM_OF.items()},
    **{name: f"needs {count} of the cards" for name, count in COUNTS.items()},
    "omni": "covers an omni model from end to end",
    "tts": "covers text to speech from end to end",
}


def hardware_marks(*, res, num_cards=1):
    """The marks of a test that may run on any card of `res`, such as {"cuda": ["H100", "B200"]}."""
    if not res:
        raise ValueError("res names no platform")
    if f"cards_{num_cards}" not in COUNTS:
        raise ValueError(f"num_cards is one of {list(COUNTS.values())}, not {num_cards!r}")
    names = [f"cards_{num_cards}"]
    for platform, given in res.items():
        if platform not in CARDS:
            raise ValueError(f"a key of res is one of {list(CARDS)}, not {platform!r}")
        cards = [given] if isinstance(given, str) else list(given)
        if not cards or not set(cards) <= set(CARDS[platform]):
            raise ValueError(f"{platform} cards are among {CARDS[platform]}, not {given!r}")
        names += [platform, *cards]
    return [getattr(pytest.mark, name) for name in names]


def fault_in(names):
    """What is wrong with a test that has these marks, or None."""
    platforms = names & CARDS.keys()
    if not names.intersection(LEVELS):
        return f"has no level mark ({', '.join(LEVELS)})"
    if "cpu" in names:
        has_hardware = platforms or names & {*PLATFORM_OF, *COUNTS}
        return "is marked both cpu and for a card; parametrise it instead" if has_hardware else None
    if not platforms:
        return "has no platform mark (cpu, or hardware_marks)"
    with_cards = {PLATFORM_OF[card] for card in names & PLATFORM_OF.keys()}
    if with_cards != platforms or len(names & COUNTS.keys()) != 1:
        return "needs a card for each platform and one card count; use hardware_marks"
    return None
