"""The formats, the stream and translations through OpenAI's SDK, on a model that hears a script."""

import threading
from contextlib import contextmanager

import openai
import pytest

from omni_duplex.audio.encoders import encode_file
from omni_duplex.core.model import Caption, Recognition, WordTiming
from tests.support.scripted import CaptioningModel, ScriptedModel, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

UPLOAD = {"model": "whisper-1", "file": ("a.wav", encode_file(tone(1, 24_000), "wav"))}


def part(text, language, start_ms, end_ms):
    caption = Caption(text, (WordTiming("word", start_ms, end_ms),), (7, 8), -0.25, 0.125, 1.5)
    return Recognition(text, language, (caption,))


FIRST, LAST = (
    part(" Hallo.", "de", 40, 1500),
    part(" R&D <b>\n\n--> on", "en", 3_599_999, 3_723_004),
)


@contextmanager
def audio_of(model):
    with serve(model) as served:
        yield openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0).audio


@pytest.fixture(scope="module")
def audio():
    with audio_of(CaptioningModel(FIRST, LAST)) as audio:
        yield audio


def test_subtitles_are_well_formed_whatever_the_text(audio):
    assert audio.transcriptions.create(**UPLOAD, response_format="srt") == (
        "1\n00:00:00,040 --> 00:00:01,500\nHallo.\n\n"
        "2\n00:59:59,999 --> 01:02:03,004\nR&D <b> -> on\n\n"
    )
    assert audio.transcriptions.create(**UPLOAD, response_format="vtt") == (
        "WEBVTT\n\n00:00:00.040 --> 00:00:01.500\nHallo.\n\n"
        "00:59:59.999 --> 01:02:03.004\nR&amp;D &lt;b&gt; --&gt; on\n\n"
    )


@pytest.mark.parametrize("asked", [[], ["segment"], ["word"], ["word", "segment"]])
def test_verbose_json_has_the_granularities_asked_for(audio, asked):
    heard = audio.transcriptions.create(
        **UPLOAD, response_format="verbose_json", timestamp_granularities=asked
    )
    type(heard).model_validate(heard.to_dict())  # the SDK itself checks nothing
    assert (heard.language, heard.duration) == ("english", 1)
    assert (heard.segments is not None) == (asked != ["word"])
    assert (heard.words is not None) == ("word" in asked)
    if heard.segments:
        assert heard.segments[1].to_dict() == {
            **{"id": 1, "seek": 0, "start": 3599.999, "end": 3723.004, "text": LAST.text},
            **{"tokens": [7, 8], "temperature": 0, "avg_logprob": -0.25},
            **{"compression_ratio": 1.5, "no_speech_prob": 0.125},
        }
    if heard.words:
        assert heard.words[0].to_dict() == {"word": "word", "start": 0.04, "end": 1.5}


def test_a_delta_arrives_before_the_rest_is_transcribed():
    may_go_on = threading.Event()
    with audio_of(CaptioningModel(FIRST, may_go_on, LAST)) as audio:
        events = audio.transcriptions.create(**UPLOAD, stream=True)
        first = next(events)
        may_go_on.set()
        second, done = events
        assert (first.type, first.delta) == ("transcript.text.delta", "Hallo.")
        assert done.type == "transcript.text.done"
        assert done.text == first.delta + second.delta == audio.transcriptions.create(**UPLOAD).text
        assert [each.code for each in done.languages] == ["de", "en"]


def test_a_stream_that_its_client_closes_stops_the_work():
    model = CaptioningModel(FIRST, threading.Event())
    with audio_of(model) as audio:
        with audio.transcriptions.create(**UPLOAD, stream=True) as events:
            next(events)
            assert model.running == 1
        wait_until(lambda: model.running == 0)


def test_a_failure_in_mid_stream_is_an_error_event():
    with audio_of(CaptioningModel(FIRST, RuntimeError("a secret of the server"))) as audio:
        events = audio.transcriptions.create(**UPLOAD, stream=True)
        next(events)
        with pytest.raises(openai.APIError, match=r"^Transcription failed; the server's log"):
            next(events)


def test_silence_has_empty_results():
    with audio_of(CaptioningModel()) as audio:
        create = audio.transcriptions.create
        (done,) = create(**UPLOAD, stream=True)
        assert (done.type, done.text, done.languages) == ("transcript.text.done", "", [])
        assert create(**UPLOAD, response_format="verbose_json").segments == []
        assert create(**UPLOAD, response_format="srt") == ""
        assert create(**UPLOAD, response_format="vtt") == "WEBVTT\n\n"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"stream": True, "file": ("a.wav", b"no audio")}, "file"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities[][0]"),
    ],
)
def test_bad_requests_name_the_field(audio, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        audio.transcriptions.create(**UPLOAD | fields)
    assert refused.value.param == param


def test_a_model_that_gives_only_text_says_what_it_cannot_do():
    with audio_of(ScriptedModel()) as audio:
        with pytest.raises(openai.BadRequestError, match="cannot translate"):
            audio.translations.create(**UPLOAD)
        with pytest.raises(openai.BadRequestError, match="cannot time its words"):
            audio.transcriptions.create(
                **UPLOAD, response_format="verbose_json", timestamp_granularities=["word"]
            )
