"""What is said for what is written. All cases are model-written and model-labelled."""

import random
from pathlib import Path

import pytest

from omni_duplex.core.errors import Refused
from omni_duplex.core.phrasing import Haste, Phrases
from omni_duplex.core.splitter import MAX_UNIT_CHARACTERS
from omni_duplex.core.spoken import english, read
from omni_duplex.core.spoken.markup import Blocks
from omni_duplex.core.utterance import Utterance

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

LINES = (Path(__file__).parents[1] / "fixtures/spoken-forms.txt").read_text("utf-8").splitlines()
FORMS = [line.split(" => ") for line in LINES if line and not line.startswith("# ")]

DOCUMENT = """---
title: Secret. Really.
tags: [a, b]
---
Run this:
```python
print("One. Two.")

exit()
```
Then <!-- not. this. --> rest.
"""


def said(text, language="en-us", **options):
    return " ".join(passage.text for passage in read(text, language, **options).passages).strip()


def test_the_table_is_large():
    assert len(FORMS) >= 150


@pytest.mark.parametrize(("written", "spoken"), FORMS, ids=[each for each, _ in FORMS])
def test_written_forms(written, spoken):
    assert said(written) == spoken


def test_words_keep_what_was_written():
    (passage,) = read("Pay **$1.5 million** by 9:00 AM.", "en").passages
    assert " ".join(word.written for word in passage.words) == "Pay $1.5 million by 9:00 AM."
    assert passage.words[3].spoken == "by"


def test_other_languages_and_a_request_keep_the_phonemizers_reading():
    assert said("Es kostet 3,50 € für 1.000 g.", "de") == "Es kostet 3,50 € für 1.000 g."
    assert said("**Pay** $5.", spoken_forms=False) == "Pay $5."


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        (DOCUMENT, "Run this: Then rest."),
        (DOCUMENT.replace("\n", "\r\n"), "Run this: Then rest."),
        ("\ufeff" + DOCUMENT, "Run this: Then rest."),
        ("\x1b[1;31mRed\x1b[0m alert", "Red alert"),
        ("caf&eacute; &#65; &nbsp;bar", "café A bar"),
        ("*one*, **two**, ***three*** and _four_", "one, two, three and four"),
        ("**$5** or *6*", "five dollars or six"),
        ('<speak>Hi <emphasis level="strong">there</emphasis></speak>', "Hi there"),
        ('Type \\* or `*` or "*"', 'Type star or star or "star"'),
        ("Above\n---\nBelow", "Above Below"),
    ],
)
def test_only_markup_is_silent(text, spoken):
    assert said(text) == spoken


@pytest.mark.parametrize(
    ("tag", "pause_s"),
    [
        ('time="0.5s"/', 0.5),
        ("time='250ms'", 0.25),
        ('strength="strong"/', 0.75),
        ('time="99s"/', 10),
    ],
)
def test_a_break_pauses(tag, pause_s):
    passages = list(read(f"One <break {tag}> two.", "en").passages)
    assert [(each.text, each.pause_s) for each in passages] == [
        ("One", 0),
        ("", pause_s),
        ("two.", 0),
    ]


def test_what_a_voice_cannot_say_is_left_out_alone_and_named():
    text = "Do not pay Mr. 王 any money today. Goodbye 🎉."
    assert said(text) == "Do not pay Mister any money today. Goodbye ."
    assert read(text, "en").left_out == "王 🎉"
    with pytest.raises(Refused, match="Han script"):
        read("你好。", "en")


@pytest.mark.parametrize("granularity", ["sentence", "clause"])
def test_a_block_spans_the_units_of_a_stream(granularity):
    utterance, units = Utterance(granularity), []
    for character in DOCUMENT:
        utterance.add(character)
        units += utterance.step()
    utterance.complete()
    units += utterance.step()
    assert " ".join(said(unit.to_read) for unit in units) == "Run this: Then rest."


@pytest.mark.parametrize(
    "text", [DOCUMENT, *(f"Now we have {each} as you see" for each, _ in FORMS)]
)
def test_no_form_is_cut_between_phrases(text):
    phrases, taken = Phrases(), []
    for character in text:
        phrases.feed(character)
        taken.append(phrases.take(Haste.WORDS, min_words=1))
    taken += iter(lambda: phrases.take(Haste.WORDS, is_complete=True), "")
    blocks = Blocks()
    assert " ".join(said(blocks.outside(each)) for each in taken).split() == said(text).split()


def test_any_text_is_read_word_for_word_and_leaves_no_digit():
    chance = random.Random(0)
    pieces = [word for each, _ in FORMS for word in each.split()]
    odd = [*"0123456789$%-–/:.,'\"*#½²  ", "9" * 40, "/0", "0/", "٣", "th", "𝟗"]
    for _ in range(2000):
        parts = (chance.choice(chance.choice([pieces, odd])) for _ in range(chance.randint(1, 8)))
        text = "So " + chance.choice(["", " "]).join(parts)
        assert not any(map(str.isdecimal, said(text))), text


@pytest.mark.parametrize("piece", ["1", "1.", "$1-", "a.", "a@", "I ", "1/2 "])
def test_work_is_linear(piece, monkeypatch):
    """Each character goes through the rules once, in a sentence of bounded length."""
    lengths, expand = [], english.expand
    monkeypatch.setattr(
        "omni_duplex.core.spoken.expand", lambda text: lengths.append(len(text)) or expand(text)
    )
    said(piece * 2000)
    assert max(lengths) <= MAX_UNIT_CHARACTERS
    assert sum(lengths) <= len(piece) * 2000


@pytest.mark.parametrize("block", ["```sh\nls -l\n```", "\n```\nls```", "\n````md\n```\nls\n````"])
def test_a_carelessly_fenced_block_takes_no_prose_with_it(block):
    assert said(f"Run: {block}\nThen you are done.") == "Run: Then you are done."
