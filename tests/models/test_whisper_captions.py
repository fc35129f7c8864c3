"""From tokens and their times to words and captions, with Whisper's real tokenizer."""

import pytest

from omni_duplex.core.pcm import silence
from omni_duplex.engine.hub import fetch
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.captions import make_captions
from omni_duplex.models.whisper.hypothesis import Hypothesis
from omni_duplex.models.whisper.segments import Segment
from omni_duplex.models.whisper.tokens import read_tokens

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

WHOLE = [Segment(silence(30 * RATE_HZ), 0, (0, 30 * RATE_HZ))]


@pytest.fixture(scope="module")
def captions():
    tokens = read_tokens(fetch("openai/whisper-tiny", ["*.json", "merges.txt"]), {})

    def make(text, window=WHOLE, token_s=0.1, end_probability=1):
        ids = tuple(tokens.encode(text))
        starts_s = tuple(token_s * index for index in (*range(len(ids) + 1), len(ids)))
        hypothesis = Hypothesis(text, ids, "en", end_probability, 4, -0.1, 0, starts_s=starts_s)
        made = make_captions(hypothesis, tokens, window)
        assert "".join(each.text for each in made) == hypothesis.transcript
        return made

    return make


def words(captions):
    return [(w.word, w.start_ms, w.end_ms) for caption in captions for w in caption.words]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' "Well, it\'s -5 - or 3.5%."', ["Well", "it's", "-5", "or", "3.5%"]),
        (" - Ça va ? Très bien !", ["Ça", "va", "Très", "bien"]),
        ("饕餮,好。", ["饕", "餮", "好"]),  # the first two take several tokens each
        (" ...", [""]),
    ],
)
def test_words_are_whole_and_without_their_punctuation(captions, text, expected):
    assert [word for word, *_ in words(captions(text))] == expected


def test_a_caption_is_a_sentence_or_a_part_that_fits(captions):
    clauses = (
        " When the storm had passed and the sea was calm again,",
        " we found that all of the nests had gone.",
    )
    texts = [" Ask Dr. Lee.", " Why?", *clauses]
    assert [each.text for each in captions("".join(texts))] == texts
    slow = captions(" one two three four", token_s=3)
    assert [each.text for each in slow] == [" one two", " three four"]


def test_times_are_the_recordings_and_leave_out_its_pauses(captions):
    window = [
        Segment(silence(2 * RATE_HZ), at * RATE_HZ, (int(start_s * RATE_HZ), (at + 2) * RATE_HZ))
        for at, start_s in ((10, 10.5), (60, 60.25))
    ]
    first, second = captions(" one two three", window, token_s=1)
    assert words([first]) == [("one", 10_500, 11_000), ("two", 11_000, 12_000)]
    assert words([second]) == [("three", 60_250, 61_000)]


def test_a_loop_that_is_cut_from_the_text_leaves_no_words(captions):
    made = captions(" Please" + " stop." * 9, end_probability=0)
    assert words(made) == [("Please", 0, 100), ("stop", 100, 1900)]
