"""Named voices, on a model without weights. The families' own tests hear them."""

import hashlib
import json
import os
from pathlib import Path

import openai
import pytest

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints import named_voices
from omni_duplex.entrypoints.deployment import load_deployment
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.voices import MAX_SAMPLE_BYTES
from tests.support.live import live_client
from tests.support.realtime import sdk_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve
from tests.support.speech_stream import stream
from tests.support.voices import VOICES, upload

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTIONS = Path(__file__).parents[2] / "fixtures" / "questions"
FIRST, SECOND = ((QUESTIONS / f"{name}.wav").read_bytes() for name in ("capital", "colour"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "voices"


@pytest.fixture
def served(probe, folder):
    with serve(probe, voices_dir=folder) as served:
        yield served


def speak(served, voice, **fields):
    return served.http.post("/v1/audio/speech", json={"input": "Hi", "voice": voice, **fields})


def is_clone(voice, clip):
    return voice.reference.digest == hashlib.sha256(clip).hexdigest()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["param"]


def test_a_voice_in_vllm_omnis_shape(served):
    texts = {"consent": 'Zoë said "yes"\non 3 May', "ref_text": "Hi.", "speaker_description": "Low"}
    created = upload(served, "Zoë B.", FIRST, **texts).json()
    assert created["success"]
    facts = {"name": "Zoë B.", "file_size": len(FIRST), "mime_type": "audio/wav"}
    assert created["voice"].items() >= (texts | facts | {"embedding_source": "audio"}).items()
    listed = served.http.get(VOICES).json()
    assert listed["uploaded_voices"] == [created["voice"]]
    assert listed["voices"][:4] == ["plain", "bright", "Zoë B.", "alloy"]
    assert served.http.delete(f"{VOICES}/ZOË B.").json()["success"]
    assert refusal(served.http.delete(f"{VOICES}/Zoë B.")) == (404, "voice_not_found", "name")
    assert served.http.get(VOICES).json()["uploaded_voices"] == []


def test_a_voice_through_openais_sdk(served, probe):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as sdk:
        voice = sdk.audio.voices.create(name="Ann", consent="cons_1", audio_sample=FIRST)
        type(voice).model_validate(voice.to_dict(), strict=True)
        sdk.audio.speech.create(model="tts-1", input="Hi", voice={"id": voice.id})
        assert is_clone(probe.requests[0].voice, FIRST)
        assert sdk.audio.voices.delete(voice.id).deleted
        with pytest.raises(openai.BadRequestError, match="Invalid type"):
            sdk.audio.voices.create(name="Bo", type="prompt", prompt="A low voice.")


def test_every_speech_route_takes_the_name(served, probe, ref_audio):
    upload(served, "Ann", FIRST, ref_text="Hello.")
    assert speak(served, "ann", speed=2).headers["X-Voice-Cloned"] == "true"
    served.http.post("/v1/audio/speech/batch", json={"items": [{"input": "Hi", "voice": "Ann"}]})
    with stream(served, speaker="ANN") as client:
        client.say("Hi")
        client.until("session.done")
    speak(served, "Ann", ref_audio=ref_audio)
    *named, overridden = (request.voice for request in probe.requests)
    assert [(is_clone(v, FIRST), v.reference.transcript) for v in named] == [(True, "Hello.")] * 3
    assert named[0].speed == 2
    assert not is_clone(overridden, FIRST) and overridden.reference.transcript is None


async def test_sessions_responses_and_secrets_take_the_name(served, probe):
    def output(voice):
        return {"audio": {"output": {"voice": voice}}}

    upload(served, "Ann", FIRST)
    upload(served, "Bo", SECOND)
    async with sdk_client(served) as client:
        assert (await client.update(**output({"id": "Ann"})))["audio"]["output"]["voice"] == "Ann"
        for response in output("Bo"), {}, output("plain"):
            await client.say("Hi", **response)
            await client.until("response.done")
    own, kept, built_in = (request.settings.voice for request in probe.opened[0].requests)
    assert is_clone(own, SECOND) and is_clone(kept, FIRST) and built_in.reference is None

    made = served.http.post("/v1/realtime/client_secrets", json={"session": output("Bo")})
    async with sdk_client(served, api_key=made.json()["value"]):
        assert is_clone(probe.opened[1].settings.voice, SECOND)
    async with live_client(served) as client:
        await client.start(**output("Ann"))
        assert is_clone(probe.opened[2].settings.voice, FIRST)


def test_another_server_sees_each_change_at_once(served, folder):
    upload(served, "Ann", FIRST)
    other = ScriptedModel(clones_voices=True)
    voices, say = [], other.speak
    other.speak = lambda request, ticket: voices.append(request.voice) or say(request, ticket)
    with serve(other, voices_dir=folder) as replica:
        speak(replica, "Ann")
        (file,) = folder.iterdir()
        before = file.stat()
        upload(served, "ann", SECOND)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        speak(replica, "Ann")
        assert is_clone(voices[0], FIRST) and is_clone(voices[1], SECOND)
        served.http.delete(f"{VOICES}/Ann")
        assert refusal(speak(replica, "Ann")) == (400, "invalid_value", "voice")


def test_a_bad_upload_is_refused_by_field_and_changes_nothing(served, folder):
    for name in "../up", "a/b", ".", "a\0", "a\n", "a ", "a" * 65, "Plain", "alloy", "default":
        assert refusal(upload(served, name, FIRST)) == (400, "invalid_value", "name"), name
    for clip, fields, expected in [
        (FIRST, {"consent": ""}, (400, "missing_required_parameter", "consent")),
        (None, {}, (400, "missing_required_parameter", "audio_sample")),
        (b"not audio", {}, (400, "invalid_audio", "audio_sample")),
        (bytes(MAX_SAMPLE_BYTES + 1), {}, (413, "request_too_large", "audio_sample")),
        (FIRST, {"speaker_embedding": "[1]"}, (400, "invalid_value", "speaker_embedding")),
        (None, {"speaker_embedding": "[NaN]"}, (400, "invalid_value", "speaker_embedding")),
        (None, {"speaker_embedding": "[1]"}, (400, "invalid_value", "speaker_embedding")),
    ]:
        assert refusal(upload(served, "Ann", clip, **fields)) == expected
    assert list(folder.parent.rglob("*")) == [folder]


def test_a_name_is_never_a_path(served, folder):
    upload(served, "Ann", FIRST)
    (file,) = folder.iterdir()
    for name in file.name, file.stem, str(file), f"../voices/{file.stem}":
        assert speak(served, name).status_code == 400
        assert served.http.delete(f"{VOICES}/{name.replace('/', '%2F')}").status_code == 404
    assert file.exists()


def test_the_count_is_bounded_but_a_voice_can_still_be_replaced(served, monkeypatch):
    monkeypatch.setattr(named_voices, "MAX_VOICES", 1)
    assert upload(served, "Ann", FIRST).is_success
    assert refusal(upload(served, "Bo", FIRST)) == (400, "too_many_voices", None)
    assert upload(served, "Ann", SECOND).is_success


def test_a_write_that_fails_leaves_the_voice_as_it_was(served, probe, folder, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    upload(served, "Ann", FIRST)
    monkeypatch.setattr(os, "fsync", fail)
    assert refusal(upload(served, "Ann", SECOND)) == (500, "server_error", None)
    speak(served, "Ann")
    assert is_clone(probe.requests[0].voice, FIRST)
    assert len(list(folder.iterdir())) == 1


def test_version_1_is_read_and_a_later_one_is_not_guessed_at(served, folder, ref_audio, caplog):
    record = {"consent": "c", "created_at": 1, "file_size": 1, "mime_type": "audio/wav"}
    for name, version in ("ann", 1), ("bo", 2):
        head = {"version": version, "name": name, "embedding_source": "audio", **record}
        file = folder / f"{hashlib.sha256(name.encode()).hexdigest()}.voice"
        file.write_text(f"{json.dumps(head)}\n{ref_audio}")
    assert [each["name"] for each in served.http.get(VOICES).json()["uploaded_voices"]] == ["ann"]
    assert speak(served, "ann").is_success
    assert refusal(speak(served, "bo")) == (500, "server_error", None)
    assert "has version 2; this release reads version 1" in caplog.text
    assert served.http.delete(f"{VOICES}/bo").is_success


def test_uploads_need_a_folder_and_a_model_that_clones(probed, probe, folder, caplog):
    assert "--voices-dir" in upload(probed, "Ann", FIRST).json()["error"]["message"]
    with serve(ScriptedModel(), voices_dir=folder) as served:
        assert refusal(upload(served, "Ann", FIRST)) == (400, "unsupported_model", "model")
    assert "no use for --voices-dir" in caplog.text
    folder.touch()
    with pytest.raises(SetupError, match="Cannot use --voices-dir"):
        Service(probe, voices_dir=folder)
    with pytest.raises(SetupError, match="--voices-dir: Input should be a folder"):
        load_deployment(flags={"voices_dir": ""})
