"""POST /v1/audio/speech/batch, on a model without weights."""

import base64
import io
import wave

import httpx
import pytest

from omni_duplex.entrypoints.limits import Limits
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

BATCH = "/v1/audio/speech/batch"
WORD_BYTES = 4800


def results(served, *items, **defaults):
    reply = served.http.post(BATCH, json={"items": items, **defaults}).raise_for_status().json()
    statuses = [each["status"] for each in reply["results"]]
    assert [each["index"] for each in reply["results"]] == list(range(reply["total"]))
    assert (reply["succeeded"], reply["failed"]) == tuple(map(statuses.count, ("success", "error")))
    return reply["results"]


def test_items_override_the_batchs_fields(probed, probe):
    second = {"input": "Two words", "speaker": "plain", "seed": None, "response_format": "pcm"}
    wav, pcm = results(probed, {"input": "One"}, second, voice="bright", extra_body={"seed": 7})
    asked = {each.text.text: (each.voice.name, each.sampling.seed) for each in probe.requests}
    assert asked == {"One": ("bright", 7), "Two words": ("plain", 7)}
    with wave.open(io.BytesIO(base64.b64decode(wav["audio_data"]))) as file:
        assert (wav["media_type"], 2 * file.getnframes()) == ("audio/wav", WORD_BYTES)
    assert len(base64.b64decode(pcm["audio_data"])) == 2 * WORD_BYTES
    assert pcm["usage"] == {"input_tokens": 9, "output_tokens": 5, "total_tokens": 14}


def test_each_item_has_its_own_outcome(probed):
    items = [{"input": text} for text in ("Fine", "I ramble", "I crash", "full", " ")]
    items += [{"input": "Hi", "voice": "nobody"}, {"input": "Hi", "stream": True}, {}]
    outcomes = results(probed, *items)
    assert [each["finish_reason"] for each in outcomes[:2]] == ["stop", "length"]
    assert [(each["code"], each.get("param")) for each in outcomes[2:]] == [
        ("server_error", None),
        ("resource_exhausted", None),
        ("invalid_value", "input"),
        ("invalid_value", "voice"),
        ("invalid_value", "stream"),
        ("missing_required_parameter", "input"),
    ]
    assert not any("audio_data" in each or "secret" in each["error"] for each in outcomes[2:])


@pytest.mark.parametrize("items", [None, [], ["Hi"], [{"input": "Hi"}] * 33])
def test_a_batch_needs_one_to_32_objects(probed, items):
    reply = probed.http.post(BATCH, json={"items": items})
    assert reply.status_code == 400
    assert reply.json()["error"]["param"].startswith("items")


def test_all_items_share_one_bound_on_audio(probe):
    probe.is_endless = True
    with serve(probe, Limits(max_audio_s=2)) as served:
        outcomes = results(served, *[{"input": "Hi"}] * 10, response_format="pcm")
    assert [each["finish_reason"] for each in outcomes[:8]] == ["length"] * 8
    assert [each["code"] for each in outcomes[8:]] == ["audio_too_long"] * 2
    audio_bytes = sum(len(base64.b64decode(each["audio_data"])) for each in outcomes[:8])
    assert 20 < audio_bytes / WORD_BYTES <= 20 + 8


def test_eight_items_run_at_once_and_a_client_that_leaves_stops_them(probed, probe):
    with pytest.raises(httpx.ReadTimeout):
        probed.http.post(BATCH, json={"items": [{"input": "stuck"}] * 20}, timeout=0.5)
    wait_until(lambda: probed.metric("omni_duplex_http_requests_active") == 0)
    assert (len(probe.requests), probe.running) == (8, 0)
