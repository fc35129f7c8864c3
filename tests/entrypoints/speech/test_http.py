"""HTTP speech and transcription, through the OpenAI SDK where it can send the request."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import numpy as np
import openai
import pytest

from omni_duplex.audio.encoders import encode_file
from omni_duplex.audio.files import decode_file
from omni_duplex.core.settings import Sampling, Transcription
from omni_duplex.entrypoints.limits import Limits
from tests.support.scripted import TRANSCRIPT, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

HELLO = {"model": "tts-1", "voice": "alloy", "input": "Hello there."}
WORD_BYTES = 4800


def sdk(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0).audio


def said(served, seed=1, **fields):
    return sdk(served).speech.create(**HELLO | fields, extra_body={"seed": seed})


def post(served, timeout=60, **fields):
    body = json.dumps(HELLO | {"response_format": "pcm"} | fields)
    return httpx.post(f"{served.url}/v1/audio/speech", content=body, timeout=timeout)


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line for line in response.text.split("\n") if line]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def loudness(samples):
    return np.abs(samples[: len(samples) // 1200 * 1200]).reshape(-1, 1200).mean(axis=1)


@pytest.mark.parametrize("file_format", ["mp3", "wav", "flac", "opus", "aac"])
def test_every_format_holds_the_same_speech(piper, file_format):
    pcm = np.frombuffer(said(piper, response_format="pcm").content, "<i2") / 32768
    for delivery in ({}, {"stream_format": "audio"}):
        reply = said(piper, response_format=file_format, **delivery)
        assert reply.response.headers["content-type"].startswith("audio/")
        samples = decode_file(reply.content, 24_000, 10, "file")
        assert 0 <= len(samples) - len(pcm) < 2400
        assert loudness(samples).sum() == pytest.approx(loudness(pcm).sum(), rel=0.1)


@pytest.mark.parametrize("file_format", ["mp3", "wav", "flac", "opus", "aac"])
def test_every_format_comes_at_8_khz_too(probed, file_format):
    for delivery in ({}, {"stream_format": "audio"}):
        fields = {"input": "a " * 10, "response_format": file_format, "sample_rate": 8000}
        data = post(probed, **fields | delivery).content
        with av.open(io.BytesIO(data)) as file:  # Opus always decodes at 48 kHz
            assert file.streams.audio[0].rate == (48_000 if file_format == "opus" else 8000)
        samples = decode_file(data, 24_000, 10, "file")
        assert 0 <= len(samples) - 24_000 < 7200
        assert np.abs(samples).sum() == pytest.approx(np.abs(tone(1, 24_000)).sum(), rel=0.1)


def test_wav_states_its_length_unless_a_stream_is_asked_for(piper):
    whole = said(piper, response_format="wav").content
    with wave.open(io.BytesIO(whole)) as file:
        assert 2 * file.getnframes() == len(whole) - 44
    streaming = sdk(piper).speech.with_streaming_response
    with streaming.create(**HELLO, response_format="wav", extra_body={"seed": 1}) as reply:
        assert reply.headers["transfer-encoding"] == "chunked"
        assert reply.read()[44:] == whole[44:]


def test_mp3_over_sse_joins_into_the_chunked_file(piper):
    chunked = said(piper).response
    assert chunked.headers["transfer-encoding"] == "chunked"
    *deltas, done = events(said(piper, stream_format="sse").response)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == chunked.content
    usage = done["usage"]
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "stop")
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"] > 12


def test_one_request_and_seed_give_one_file_under_concurrency(piper):
    alone = said(piper, response_format="opus").content
    with ThreadPoolExecutor(5) as pool:
        files = pool.map(lambda seed: said(piper, seed, response_format="opus"), [1, 2, 1, 3, 1])
    assert [file.content == alone for file in files] == [True, False, True, False, True]


def test_speed_shortens_the_audio(piper):
    plain, fast = (len(post(piper, seed=1, speed=speed).content) for speed in (1, 2))
    assert fast == pytest.approx(plain / 2, rel=0.08)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": ""}, "input"),
        ({"input": " \n"}, "input"),
        ({"input": "... 🎉\ud83c"}, "input"),
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": "a" * 4097}, "input"),
        ({"input": "你好。再见。"}, "input"),
        ({"input": "你好。", "stream_format": "sse"}, "input"),
        ({"voice": ""}, "voice"),
        ({"voice": "nobody"}, "voice"),
        ({"voice": {"name": "alloy"}}, "voice"),
        ({"speed": 4.1}, "speed"),
        ({"speed": float("nan")}, "speed"),
        ({"seed": 2**64}, "seed"),
        ({"response_format": "midi"}, "response_format"),
        ({"stream_format": "morse"}, "stream_format"),
        ({"ref_audio": "voice.wav"}, "ref_audio"),
        ({"sample_rate": 16_000}, "sample_rate"),
        ({"speaker_embedding": [0.5]}, "speaker_embedding"),
    ],
)
def test_bad_requests_get_400_and_name_the_field(piper, fields, param):
    reply = post(piper, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_gets_400(probed, body):
    assert httpx.post(f"{probed.url}/v1/audio/speech", content=body).status_code == 400


def test_every_listed_voice_is_accepted(probed, probe):
    voices = httpx.get(f"{probed.url}/v1/audio/voices").json()["voices"]
    assert all(post(probed, voice={"id": voice}).status_code == 200 for voice in voices)
    assert [request.voice.name for request in probe.requests[:3]] == ["plain", "bright", None]


def test_cloning_and_sampling_fields_reach_the_model(probed, probe, piper, ref_audio):
    fields = {"ref_audio": ref_audio, "task_type": "Base", "ref_text": "x", "max_new_tokens": 9}
    reply = post(probed, seed=-3, extra_body={"talker_temperature": 0}, **fields)
    (request,) = probe.requests
    assert request.sampling == Sampling(talker_temperature=0, seed=-3)
    assert request.max_new_tokens == 9
    assert len(request.voice.reference.samples_16k) > 8000
    assert reply.headers["x-voice-cloned"] == "true"
    assert post(piper, **fields).headers["x-voice-cloned"] == "false"


def test_a_full_model_gives_429(probed):
    reply = post(probed, input="full", stream=True)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")


def test_speech_that_is_cut_short_says_so_however_it_is_sent(probed):
    whole = post(probed, input="I ramble")
    assert whole.headers["x-speech-finish-reason"] == "length"
    assert len(whole.content) == 2 * WORD_BYTES
    assert events(post(probed, input="I ramble", stream=True))[-1]["finish_reason"] == "length"
    with pytest.raises(httpx.RemoteProtocolError):
        post(probed, input="I ramble", stream_format="audio")
    asked = post(probed, input="I ramble", stream_format="audio", max_new_tokens=5)
    assert asked.content == whole.content


def test_a_failure_midway_never_passes_for_the_end(probed):
    whole = post(probed, input="I crash")
    assert whole.status_code == 500
    assert "secret" not in whole.text
    assert events(post(probed, input="I crash", stream=True))[-1]["type"] == "speech.audio.error"
    with pytest.raises(httpx.RemoteProtocolError):
        post(probed, input="I crash", stream_format="audio")
    assert post(probed).status_code == 200


def test_a_whole_file_is_bounded(probe):
    probe.is_endless = True
    with serve(probe, Limits(max_audio_s=2)) as served:
        reply = post(served)
    assert reply.headers["x-speech-finish-reason"] == "length"
    assert len(reply.content) == 21 * WORD_BYTES


def test_audio_comes_before_the_end_and_a_client_that_leaves_stops_its_work(probed, probe):
    streaming = sdk(probed).speech.with_streaming_response
    with streaming.create(**HELLO | {"input": "I hang"}, response_format="pcm") as reply:
        chunks = reply.iter_bytes()
        assert next(chunks)
        assert probe.running == 1
    wait_until(lambda: probe.running == 0)
    with pytest.raises(httpx.ReadTimeout):
        post(probed, input="stuck", timeout=0.3)
    wait_until(lambda: len(probe.requests) == 2 and probe.running == 0)
    wait_until(lambda: probed.metric("omni_duplex_http_requests_active") == 0)


def test_a_client_that_stops_reading_loses_its_slot(probe):
    probe.is_endless = True
    with serve(probe, Limits(send_timeout_s=0.3)) as served:
        streaming = sdk(served).speech.with_streaming_response
        with streaming.create(**HELLO, response_format="pcm"):
            wait_until(lambda: probe.running == 0)
            wait_until(lambda: served.metric("omni_duplex_http_requests_active") == 0)


def transcribe(served, data, **fields):
    return sdk(served).transcriptions.create(model="whisper-1", file=("a.wav", data), **fields)


def test_transcriptions_ignore_the_files_name_and_take_long_audio(probed, probe):
    short, long = (encode_file(tone(seconds, 24_000), "flac") for seconds in (1, 130))
    assert transcribe(probed, short, language="en", prompt="Hi").text == TRANSCRIPT
    assert transcribe(probed, long, response_format="text") == TRANSCRIPT
    assert transcribe(probed, short, response_format="verbose_json").duration == 1
    assert probe.transcribed[:2] == [
        (16_000, Transcription("en", "Hi")),
        (130 * 16_000, Transcription()),
    ]


@pytest.mark.parametrize(
    ("data", "fields", "param"),
    [
        (b"", {}, "file"),
        (b"no audio", {}, "file"),
        (encode_file(tone(3, 24_000), "flac"), {}, "file"),
        (b"x", {"response_format": "srt"}, "response_format"),
        (b"x", {"stream": True}, "stream"),
    ],
    ids=["empty", "not audio", "too long", "srt", "stream"],
)
def test_bad_transcription_requests_name_the_field(probe, data, fields, param):
    with serve(probe, Limits(max_audio_s=2)) as served, pytest.raises(openai.BadRequestError) as no:
        transcribe(served, data, **fields)
    assert no.value.param == param
