"""The tiny checkpoints behind the routes."""

import base64
import json

import numpy as np
import pytest

from omni_duplex.models.qwen3_tts import passages
from tests.support import qwen3_tts as traces
from tests.support.qwen3_tts import (
    CLIP_FILE,
    CLIP_URL,
    FRAME_SAMPLES,
    RUNS,
    SHORT,
    SPEECH,
    arrays,
    every_run,
    everywhere,
    said,
)
from tests.support.speech_stream import of, stream
from tests.support.voices import upload

pytestmark = pytest.mark.tts

core, cpu = pytest.mark.core_model, pytest.mark.cpu


@everywhere
@every_run
def test_runs_over_both_routes(served, name, place):
    run, fields = RUNS[name], traces.fields_of(name) | {"response_format": "pcm"}
    server = served(run["checkpoint"])
    reply = server.http.post(SPEECH, json=fields).raise_for_status()
    assert reply.headers["X-Speech-Finish-Reason"] == run["finish_reason"]
    traces.assert_pcm(reply.content, name)

    text = fields.pop("input")
    with stream(server, stream_audio=True, **fields) as client:
        client.say(text)
        messages = client.until("session.done")
    assert of(messages, "audio.done", "finish_reason") == [run["finish_reason"]]
    chunks = of(messages, "binary", "data")
    assert len(chunks[0]) == len(chunks[1]) == 2 * FRAME_SAMPLES
    traces.assert_pcm(b"".join(chunks), name)


@core
@everywhere
def test_runs_as_items_of_a_batch(served, place):
    names = "clone_icl_short", "clone_icl_whole"
    items = [traces.fields_of(name) | {"ref_audio": None} for name in names]
    body = {"items": [*items, {"input": "Hi."}], "ref_audio": CLIP_URL, "response_format": "pcm"}
    *results, refused = served("base").http.post(f"{SPEECH}/batch", json=body).json()["results"]
    for name, result in zip(names, results, strict=True):
        traces.assert_pcm(base64.b64decode(result["audio_data"]), name)
    assert (refused["status"], refused["param"]) == ("error", "ref_text")


@core
@cpu
def test_vllm_omnis_requests_run_with_their_speaker_and_each_field_has_an_effect(served):
    custom, design, base = map(served, traces.CHECKPOINTS)
    vivian = {"voice": "Vivian", "language": "English", "task_type": "CustomVoice"}
    plain = said(custom, **vivian)
    assert plain == said(custom, speaker="vivian", language="en-GB")
    changes = {"voice": "Ryan"}, {"language": "zh"}, {"instructions": "Whisper."}, {"seed": 2}
    assert plain not in [said(custom, **vivian | each) for each in changes]
    designed = {"voice": "Vivian", "task_type": "VoiceDesign"}
    assert len({said(design, instructions=each, **designed) for each in ("Low.", "High.")}) == 2
    cloned = {"voice": "Vivian", "task_type": "Base", "ref_audio": CLIP_URL}
    assert len({said(base, ref_text=each, **cloned) for each in ("One.", "Two.")}) == 2


@core
@cpu
def test_an_embedding_stands_in_for_its_clip(served):
    fields = traces.fields_of("clone_xvector_stepwise") | {"ref_audio": None}
    embedding = arrays("reference")["speaker_embedding"].tolist()
    pcm = said(served("base"), **fields, speaker_embedding=embedding, max_new_tokens=None)
    traces.assert_pcm(pcm, "clone_xvector_stepwise")


@core
@cpu
def test_a_named_voice_speaks_as_what_it_was_uploaded_with(served):
    server, embedding = served("base"), arrays("reference")["speaker_embedding"].tolist()
    ref_text = RUNS["clone_icl_short"]["request"]["ref_text"]
    upload(server, "Ann", CLIP_FILE, ref_text=ref_text).raise_for_status()
    fields = traces.fields_of("clone_icl_short") | {"ref_audio": None, "ref_text": None}
    pcm = said(server, **fields, voice="Ann", max_new_tokens=None)
    traces.assert_pcm(pcm, "clone_icl_short")

    by_x_vector = np.frombuffer(said(server, speaker_embedding=embedding), np.int16)
    for clip, more in (CLIP_FILE, {}), (None, {"speaker_embedding": json.dumps(embedding)}):
        upload(server, "Ann", clip, **more).raise_for_status()
        heard = np.frombuffer(said(server, voice="Ann"), np.int16)
        np.testing.assert_allclose(heard, by_x_vector, atol=2)
    assert "takes 32 numbers" in upload(server, "Bo", speaker_embedding="[1]").text


@core
@cpu
def test_the_seed_reaches_every_unit(served):
    server = served("custom-voice")
    with stream(server, **SHORT, split_granularity="sentence") as client:
        client.say("Hello there. Hello there.")
        assert of(client.until("session.done"), "binary", "data") == [said(server)] * 2


@core
@cpu
def test_speech_that_runs_away_ends_at_a_budget_tied_to_its_text(served, monkeypatch):
    monkeypatch.setattr(passages, "_GRACE_FRAMES", 0)
    monkeypatch.setattr(passages, "_FRAMES_PER_TOKEN", 1)
    for text in "12", "123":  # a token for each digit
        fields = {"input": text, "stream": True, **traces.GREEDY}
        last = served("custom-voice").http.post(SPEECH, json=fields).text.split("data: ")[-1]
        done = json.loads(last)
        assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "length")
        assert done["usage"]["output_tokens"] == 2 * len(text)  # of 40 ms


@core
@cpu
@pytest.mark.parametrize(
    ("checkpoint", "fields", "param"),
    [
        ("custom-voice", {"voice": "nobody"}, "voice"),
        ("custom-voice", {"language": "nl"}, "language"),
        ("custom-voice", {"task_type": "Base"}, "task_type"),
        ("custom-voice", {"ref_audio": CLIP_URL}, "ref_audio"),
        ("custom-voice", {"instructions": "a" * 501}, "instructions"),
        ("custom-voice", {"instructions": "half \ud83d"}, "instructions"),
        ("custom-voice", {"extra_params": {"top_p": 0}}, "extra_params.top_p"),
        ("custom-voice", {"script": {"frames": 3}}, "script"),
        ("custom-voice", {"stream_text": True, "non_streaming_mode": True}, "non_streaming_mode"),
        ("voice-design", {}, "instructions"),
        ("base", {}, "ref_audio"),
        ("base", {"ref_audio": CLIP_URL}, "ref_text"),
        ("base", {"ref_audio": CLIP_URL, "instructions": "Low."}, "instructions"),
        ("base", {"speaker_embedding": [0.5]}, "speaker_embedding"),
        ("base", {"speaker_embedding": [float("nan")] * 32}, "speaker_embedding[0]"),
        ("base", {"speaker_embedding": [0] * 32, "ref_audio": CLIP_URL}, "speaker_embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_what_a_checkpoint_cannot_do_is_refused_by_name(served, checkpoint, fields, param):
    server = served(checkpoint)
    reply = server.http.post(SPEECH, content=json.dumps(SHORT | fields))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    with stream(server, **fields) as client:
        assert of(client.until("error"), "error", "param") == [param]


@core
@cpu
def test_a_long_text_is_cut_between_sentences_and_loses_nothing():
    def encode(text):
        return list(text.encode())

    sentence, unbroken = "This one has five words.", "a" * 400
    text = f'{sentence} **{sentence}** <break time="1s"/> {f"{sentence} " * 7}{unbroken}'
    first, pause_s, *rest = passages.passages_and_pauses(text, encode)
    assert (bytes(first.ids).decode(), pause_s) == (f"{sentence} {sentence}", 1)
    rest = [each.ids for each in rest]
    assert bytes(rest[0]).decode() == " ".join([sentence] * 6)
    assert max(map(len, rest)) <= passages.MAX_PASSAGE_TOKENS
    assert b"".join(map(bytes, rest[1:])).decode() == f"{sentence} {unbroken}"
