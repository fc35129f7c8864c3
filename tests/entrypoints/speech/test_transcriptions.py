"""Recordings through the transcription route, heard by the real Whisper."""

import numpy as np
import openai
import pytest

from tests.support.audio_files import saved
from tests.support.cascade import shared_cascade, speech
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def transcribe():
    def create(data=None, **fields):
        file = "a.wav", data or saved(speech(QUESTION))
        return transcriptions.create(
            model="whisper-1", file=file, response_format="verbose_json", **fields
        )

    with serve(shared_cascade()) as served:
        transcriptions = openai.OpenAI(
            base_url=f"{served.url}/v1", api_key="x"
        ).audio.transcriptions
        yield create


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
