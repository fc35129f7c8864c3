"""Recordings through the transcription route, heard by the real Whisper."""

import numpy as np
import openai
import pytest

from tests.support.audio_files import saved
from tests.support.cascade import shared_cascade, speech
from tests.support.server import serve
from tests.support.whisper import FIXTURES

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def audio():
    with serve(shared_cascade()) as served:
        yield openai.OpenAI(base_url=f"{served.url}/v1", api_key="x").audio


@pytest.fixture
def transcribe(audio):
    def create(data=None, **fields):
        file = "a.wav", data or saved(speech(QUESTION))
        return audio.transcriptions.create(
            model="whisper-1", file=file, response_format="verbose_json", **fields
        )

    return create


def test_stereo_of_opposite_polarity_gives_its_words(transcribe):
    channels = np.stack([speech(QUESTION), -speech(QUESTION)], axis=1)
    assert transcribe(saved(channels, layout="stereo")).text == QUESTION


@pytest.mark.parametrize(
    ("fields", "language"),
    [({}, "english"), ({"language": "en-US"}, "en-US"), ({"languages": ["de", "en"]}, "english")],
)
def test_the_language_is_the_one_given_or_else_the_one_detected(transcribe, fields, language):
    heard = transcribe(**fields)
    assert (heard.text, heard.language) == (QUESTION, language)


def test_silence_has_no_language(transcribe):
    heard = transcribe(saved(np.zeros(16_000, np.float32)))
    assert (heard.text, heard.language) == ("", "")


def test_languages_limit_what_is_detected(transcribe):
    assert transcribe(languages=["de"]) == transcribe(language="de")
    assert transcribe(languages=["de", "fr"]).language in ("german", "french")
    with pytest.raises(openai.BadRequestError, match="klingon"):
        transcribe(languages=["en", "klingon"])


def test_words_and_segments_are_timed_across_a_long_pause(transcribe):
    first, second = speech("Good morning.", pause_s=40), speech(QUESTION)
    heard = transcribe(
        saved(np.concatenate([first, second])), timestamp_granularities=["word", "segment"]
    )
    assert [each.text for each in heard.segments] == [" Good morning.", f" {QUESTION}"]
    assert [each.word for each in heard.words] == ["Good", "morning", *QUESTION[:-1].split()]
    for segment, clip, offset in zip(heard.segments, (first, second), (0, len(first)), strict=True):
        audible_s = (offset + np.flatnonzero(np.abs(clip) > 0.02)[[0, -1]]) / 16_000
        assert [segment.start, segment.end] == pytest.approx(audible_s, abs=0.3)


def test_spanish_is_detected_and_translated(audio, transcribe):
    file = FIXTURES / "questions/spanish.flac"
    heard = transcribe(file.read_bytes())
    assert heard.language == "spanish" and "hermana" in heard.text
    english = audio.translations.create(
        model="whisper-1", file=file, response_format="verbose_json"
    )
    assert english.language == "english" and "sister" in english.text
    assert "".join(each.text for each in english.segments).strip() == english.text


def test_a_stream_gives_the_words_or_a_status_for_its_refusal(audio):
    request = {"model": "whisper-1", "file": ("a.wav", saved(speech(QUESTION))), "stream": True}
    delta, done = audio.transcriptions.create(**request)
    assert (delta.delta, done.text, done.languages[0].code) == (QUESTION, QUESTION, "en")
    with pytest.raises(openai.BadRequestError, match="klingon"):
        audio.transcriptions.create(**request, language="klingon")
