"""Spoken forms, markup and what is left out, through the speech routes, in the real voice."""

import base64
import json
from urllib.parse import unquote

import numpy as np
import pytest

from tests.support.minicpmo import tiny_model
from tests.support.server import serve
from tests.support.speech_stream import of, stream

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

BYTES_PER_S = 48_000
SEEDED_PCM = {"response_format": "pcm", "seed": 1}
FOREIGN = "Do not pay Mr. 王 any money today. Goodbye."
SAYABLE = "Do not pay Mister any money today. Goodbye."
PRICE = "It costs $42.50 today."
PRICE_IN_WORDS = "It costs forty-two dollars and fifty cents today."


@pytest.fixture
def minicpmo():
    with serve(tiny_model()) as served:
        yield served


def post(served, text, **fields):
    return served.http.post("/v1/audio/speech", json={"input": text, **SEEDED_PCM, **fields})


def over_http(served, text, **fields):
    return post(served, text, **fields).raise_for_status().content


def messages_for(served, text, **config):
    with stream(served, **SEEDED_PCM, **config) as client:
        client.say(text)
        return client.until("session.done")


def over_socket(served, text, **config):
    return b"".join(of(messages_for(served, text, **config), "binary", "data"))


def timestamps(served, text):
    messages = messages_for(served, text, word_timestamps=True, stream_audio=True)
    return of(messages, "audio.chunk", "timestamps")[-1]


def sse_events(served, text):
    lines = post(served, text, stream_format="sse").iter_lines()
    return [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]


def warned(event):
    return [(each["code"], each["text"]) for each in event.get("warnings", [])]


@pytest.mark.parametrize("delivery", [{}, {"stream_format": "audio"}], ids=["whole", "streamed"])
def test_a_header_names_what_was_left_out_and_the_rest_is_spoken(piper, delivery):
    foreign, sayable = (post(piper, text, **delivery) for text in (FOREIGN, SAYABLE))
    assert unquote(foreign.headers["X-Speech-Left-Out"]) == "王"
    assert "X-Speech-Left-Out" not in sayable.headers
    assert foreign.content == sayable.content
    assert np.frombuffer(foreign.content, "<i2").std() > 500


def test_the_last_server_sent_event_names_what_was_left_out(piper):
    *deltas, done = sse_events(piper, FOREIGN)
    assert (done["type"], warned(done)) == ("speech.audio.done", [("text_not_spoken", "王")])
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == over_http(piper, SAYABLE)
    assert "warnings" not in sse_events(piper, "Goodbye.")[-1]


def test_only_the_unit_that_lost_something_has_a_warning(piper):
    messages = messages_for(piper, FOREIGN, split_granularity="sentence")
    ends = [each for each in messages if each["type"] == "audio.done"]
    assert [(each["error"], warned(each)) for each in ends] == [
        (False, [("text_not_spoken", "王")]),
        (False, []),
    ]
    assert " ".join(map(str.strip, of(messages, "audio.start", "sentence_text"))) == FOREIGN
    audio = b"".join(of(messages, "binary", "data"))
    assert audio == over_socket(piper, SAYABLE, split_granularity="sentence")


@pytest.mark.parametrize("speak", [over_http, over_socket])
def test_a_request_can_turn_spoken_forms_off(piper, speak):
    in_words = speak(piper, PRICE_IN_WORDS)
    assert speak(piper, PRICE) == in_words
    as_espeak_reads_it = speak(piper, PRICE, spoken_forms=False)
    assert as_espeak_reads_it != in_words
    assert speak(piper, f"**{PRICE}**", spoken_forms=False) == as_espeak_reads_it


def test_a_written_word_is_timed_over_all_the_words_that_speak_it(piper):
    written, spoken = timestamps(piper, PRICE), timestamps(piper, PRICE_IN_WORDS)
    assert [each["word"] for each in written] == PRICE.split()
    price = {"word": "$42.50", "start_ms": spoken[2]["start_ms"], "end_ms": spoken[-2]["end_ms"]}
    assert written == [*spoken[:2], price, spoken[-1]]


@pytest.mark.parametrize("model", ["piper", "minicpmo"])
def test_a_break_lengthens_the_audio_by_its_time(request, model):
    served = request.getfixturevalue(model)
    short, long = (
        over_http(served, f'Hi. <break time="{time}"/> Go.') for time in ("250ms", "1.5s")
    )
    assert (len(long) - len(short)) / BYTES_PER_S == pytest.approx(1.25, abs=0.001)
    assert bytes(int(1.4 * BYTES_PER_S)) in long.strip(b"\0")


@pytest.mark.parametrize(
    "text", ["```python\nprint(1)\n```", "<!-- a note -->", "---\ntitle: A\n---\n", "<br>&nbsp;"]
)
def test_text_that_is_only_markup_is_refused(piper, text):
    response = post(piper, text)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input")
