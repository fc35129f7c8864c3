"""wav2vec2 hears the default voice say written forms. The cases are model-written and -labelled.

It has no digits or signs and spells out what it hears, so unlike Whisper it cannot turn a wrong
reading back into the right written form.
"""

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

from omni_duplex import Omni
from omni_duplex.audio.resample import resample
from omni_duplex.models.cascade.options import DEFAULT_TTS

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]

LISTENER = "facebook/wav2vec2-base-960h"
LISTENER_RATE_HZ = 16_000
HOMOPHONES = {"to": "two", "for": "four"}
FORMS = {
    "Your balance is -$20.00 today.": "minus twenty dollars",
    "It costs $42.50 in all.": "forty two dollars and fifty cents",
    "They raised $1.5 million last year.": "one point five million dollars",
    "The ticket is £30 for you.": "thirty pounds",
    "Press * to go back.": "star to go back",
    "The answer is < 5 for now.": "less than five",
    "It was Henry VIII who came.": "henry the eighth",
    "Add 3/4 of the milk.": "three quarters of",
    "Wait 5–10 days for it.": "five to ten",
    "It is due on 2025-03-14 at noon.": "march fourteenth twenty twenty five",
    "We leave on Jan. 5 at noon.": "january fifth",
    "We open at 9:00 every day.": "nine o'clock",
    "She sang in the 1980s with him.": "nineteen eighties",
    "It is 72°F outside.": "seventy two degrees fahrenheit",
    "He drove at 65 mph all day.": "sixty five miles per hour",
    "It is 12 ft long.": "twelve feet",
    "Please call 415-555-2368 now.": "four one five five five five two three six eight",
    "Your code is 482913 today.": "four eight two nine one three",
    "Write to john_smith@example.com today.": "john underscore smith at example",
    "He fought in World War II as a boy.": "world war two",
    "She lives on Elm Dr. near the park.": "elm drive",
}


@pytest.fixture(scope="module")
def hear():
    processor = Wav2Vec2Processor.from_pretrained(LISTENER)
    listener = Wav2Vec2ForCTC.from_pretrained(LISTENER)

    def hear(text, **options):
        speech = omni.speak(text, seed=1, **options)
        samples = resample(speech.samples, speech.rate_hz, LISTENER_RATE_HZ)
        samples = np.pad(samples, LISTENER_RATE_HZ // 4)
        inputs = processor(samples, sampling_rate=LISTENER_RATE_HZ, return_tensors="pt")
        with torch.inference_mode():
            logits = listener(**inputs).logits  # [1, frames, letters]
        return processor.decode(logits[0].argmax(-1)).lower()

    with Omni(DEFAULT_TTS) as omni:
        yield hear


def has(heard, words):
    """Letter for letter and in one run. Only homophones and spaces ("under score") are free."""

    def letters(text):
        return "".join(HOMOPHONES.get(word, word) for word in text.split())

    return letters(words) in letters(heard)


@pytest.mark.parametrize(("written", "words"), FORMS.items(), ids=FORMS.values())
def test_the_words_that_carry_the_meaning_are_heard(hear, written, words):
    heard = hear(written)
    assert has(heard, words), heard


@pytest.mark.parametrize(("written", "words"), FORMS.items(), ids=FORMS.values())
def test_they_are_not_heard_without_spoken_forms(hear, written, words):
    heard = hear(written, spoken_forms=False)
    assert not has(heard, words), heard
