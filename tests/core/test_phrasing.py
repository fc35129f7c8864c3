import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_duplex.core.phrasing import MAX_PHRASE_CHARACTERS, Haste, Phrases

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


def taken(text, haste, **options):
    phrases = Phrases()
    phrases.feed(text)
    return list(iter(lambda: phrases.take(haste, **options), ""))


def test_haste_sets_the_size_of_a_phrase():
    text = "Well, it is 1,000 km. You could go by tra"
    assert taken(text, Haste.SENTENCE) == ["Well, it is 1,000 km."]
    assert taken(text, Haste.CLAUSE) == ["Well,", " it is 1,000 km."]
    assert taken(text, Haste.WORDS) == ["Well,", " it is 1,000 km.", " You could go by"]
    assert taken(text, Haste.SENTENCE, is_complete=True)[1:] == [" You could go by tra"]


def test_too_few_words_wait_for_more():
    assert taken("It is ab", Haste.WORDS) == []


@pytest.mark.parametrize("text", ["word " * 300, "x" * 1500, "one, two, " * 150])
def test_text_that_runs_on_is_cut(text):
    phrases = taken(text, Haste.SENTENCE)
    assert len(phrases) >= 3
    assert max(map(len, phrases)) <= MAX_PHRASE_CHARACTERS


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.text('ab1 .,!\n"。*🙂', max_size=8), st.sampled_from(Haste))))
def test_phrases_join_to_the_text(steps):
    phrases, out = Phrases(), []
    for delta, haste in steps:
        phrases.feed(delta)
        out.append(phrases.take(haste))
    out += iter(lambda: phrases.take(Haste.SENTENCE, is_complete=True), "")
    assert "".join(out) == "".join(delta for delta, _ in steps)
