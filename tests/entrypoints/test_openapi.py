"""`/openapi.json` against what the routes really do."""

from pathlib import Path

import jsonschema
import pytest

from omni_duplex.core.model import Caption, Recognition, WordTiming
from tests.support.scripted import TRANSCRIPT, CaptioningModel
from tests.support.server import serve
from tests.support.voices import VOICES

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SPEECH, TRANSCRIPTIONS = "/v1/audio/speech", "/v1/audio/transcriptions"
KEY = {"Authorization": "Bearer key"}
UPLOAD = {"file": (Path(__file__).parents[1] / "fixtures/questions/capital.wav").read_bytes()}
SAMPLE, NAMED = {"audio_sample": UPLOAD["file"]}, {"name": "scripted", "consent": "yes"}
FORMATS = "json", "text", "verbose_json", "srt", "vtt"
CAPTION = Caption(TRANSCRIPT, (WordTiming("What", 0, 500),), (7,), -0.1, 0.01, 1.2)
HEARD = Recognition(TRANSCRIPT, "en", (CAPTION,))
CALLS = {
    "/health": [{}],
    "/metrics": [{}],
    "/v1/models": [{}],
    "/v1/models/{name}": [{}],
    VOICES: [{"method": "get"}, {"method": "post", "files": SAMPLE, "data": NAMED}],
    f"{VOICES}/{{name}}": [{}],
    "/v1/realtime/client_secrets": [{"json": {"session": {"instructions": "Be brief."}}}],
    SPEECH: [
        {"json": {"input": "Hi.", **fields}}
        for fields in ({}, {"response_format": "opus"}, {"stream_format": "sse"})
    ],
    f"{SPEECH}/batch": [{"json": {"items": [{"input": "Hi."}, {"input": ""}]}}],
    TRANSCRIPTIONS: [
        *({"files": UPLOAD, "data": {"response_format": each}} for each in FORMATS),
        {"files": UPLOAD, "data": {"stream": "true"}},
    ],
    "/v1/audio/translations": [{"files": UPLOAD}],
}
OF_CALLS = {"/v1/realtime/calls", "/v1/live/sessions"}  # these need an offer: see test_webrtc.py


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model, folder = CaptioningModel(HEARD, clones_voices=True), tmp_path_factory.mktemp("voices")
    with serve(model, api_key="key", voices_dir=folder) as served:
        served.http.post(VOICES, files=SAMPLE, data=NAMED, headers=KEY)  # one to delete
        yield served.http


@pytest.fixture(scope="module")
def spec(http):
    return http.get("/openapi.json").json()


def test_it_lists_the_api_and_nothing_of_the_playground(http, spec):
    hang_ups = {f"{path}/{{session_id}}/hangup" for path in OF_CALLS}
    assert spec["paths"].keys() == CALLS.keys() | OF_CALLS | hang_ups
    assert "/v1/realtime" in spec["info"]["description"]
    assert f"{SPEECH}/stream" in spec["info"]["description"]
    assert "/openapi.json" in http.get("/docs").text


@pytest.mark.parametrize("path", CALLS)
def test_answers_and_refusals_are_as_described(http, spec, path):
    operations = spec["paths"][path]
    calls = [{"method": next(iter(operations))} | call for call in CALLS[path]]
    assert {call["method"] for call in calls} == operations.keys()
    for call in calls:
        operation = operations[call["method"]]
        assert "422" not in operation["responses"]
        for headers in (KEY, {}):
            reply = http.request(url=path.format(name="scripted"), headers=headers, **call)
            assert reply.status_code == (401 if "security" in operation and not headers else 200)
            described = operation["responses"]["200" if reply.is_success else "4XX"]
            media = described["content"][reply.headers["content-type"].split(";")[0]]
            if "json" in reply.headers["content-type"]:
                name = media["schema"]["$ref"].split("/")[-1]
                schema = spec["components"]["schemas"][name] | {"additionalProperties": False}
                jsonschema.validate(reply.json(), schema | {"components": spec["components"]})


def test_the_speech_route_takes_what_its_schema_takes(http, spec):
    body = spec["paths"][SPEECH]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(body["schema"])
    good = [{}, {"voice": {"id": "bright"}}, {"speed": 4}, {"instructions": "Ignored."}]
    bad = [{"input": None}, {"input": "a" * 4097}, {"speed": 5}, {"response_format": "ogg"}]
    for fields in good + bad:
        request = body["example"] | fields
        assert validator.is_valid(request) == (fields in good)
        assert http.post(SPEECH, json=request, headers=KEY).is_success == (fields in good)
