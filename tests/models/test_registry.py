"""Finding a model's family, serving one facet alone, and facets as parts of the cascade."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
from openai import OpenAI

from omni_duplex.core.errors import SetupError
from omni_duplex.models import ModelOptions, load_model
from tests.support.realtime import (
    audio_of,
    close_code,
    duplex_client,
    raw_client,
    sdk_client,
    transcript_of,
)
from tests.support.server import serve
from tests.support.speech_stream import stream
from tests.support.upstream import fake_upstream, words

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY, QUESTION = str(FIXTURES / "minicpmo-tiny"), FIXTURES / "questions/capital.wav"
WHISPER, PIPER = "openai/whisper-tiny", "en_US-ljspeech-medium"
ECHO = "tests.support.echo_family:EchoFamily"


@contextmanager
def serving(model, **options):
    with closing(load_model(ModelOptions(model, "cpu", **options))) as loaded, serve(loaded) as it:
        yield it


@pytest.fixture(scope="module")
def whisper():
    with serving(WHISPER) as served:
        yield served


@pytest.fixture(scope="module")
def piper():
    with serving(PIPER) as served:
        yield served


@pytest.fixture
def install_families(tmp_path, monkeypatch):
    """Installs a package's metadata, with these entry points."""

    def install(**points):
        (folder := tmp_path / "site/plugin-1.0.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
        lines = [f"{name} = {value}" for name, value in points.items()]
        (folder / "entry_points.txt").write_text("\n".join(["[omni_duplex.models]", *lines]))
        monkeypatch.syspath_prepend(folder.parent)

    return install


def sdk(served):
    return OpenAI(base_url=f"{served.url}/v1", api_key="unused", http_client=served.http)


def assert_lacks(error, model, task):
    assert (error["code"], error["message"]) == ("unsupported_model", f"{model} cannot {task}.")


def test_whisper_alone_transcribes(whisper):
    heard = sdk(whisper).audio.transcriptions.create(model="whisper-1", file=QUESTION)
    assert "capital of France" in heard.text


def test_a_piper_voice_alone_speaks(piper):
    request = {"model": "tts-1", "voice": "alloy", "input": "Hello.", "response_format": "pcm"}
    assert np.frombuffer(sdk(piper).audio.speech.create(**request).content, "<i2").max() > 3000
    with stream(piper, response_format="pcm") as client:
        client.say("Hello.")
        assert "binary" in {each["type"] for each in client.until("session.done")}


@pytest.mark.parametrize(("name", "facet"), [("whisper", "transcribes"), ("piper", "speaks")])
def test_the_status_routes_of_a_model_with_one_facet(request, name, facet):
    served = request.getfixturevalue(name)
    (model,) = served.http.get("/v1/models").json()["data"]
    facets = [
        each for each in ("converses", "speaks", "transcribes") if model["capabilities"][each]
    ]
    assert facets == [facet]
    assert served.http.get("/health").is_success and served.http.get("/metrics").is_success


@pytest.mark.parametrize(("name", "model"), [("whisper", WHISPER), ("piper", PIPER)])
@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {}),
        ("", {"OpenAI-Beta": "realtime=v1"}),
        ("duplex=1", {}),
        ("duplex=1&autostart=0", {}),
    ],
)
async def test_the_realtime_socket_says_that_the_model_cannot(request, name, model, query, headers):
    async with raw_client(request.getfixturevalue(name), query, additional_headers=headers) as it:
        assert_lacks(await it.error(), model, "hold conversations")
        assert await close_code(it) == 1008


def test_the_speech_routes_say_that_whisper_cannot(whisper):
    for reply in (
        whisper.http.post("/v1/audio/speech", json={"input": "Hello."}),
        whisper.http.get("/v1/audio/voices"),
    ):
        assert reply.status_code == 400
        assert_lacks(reply.json()["error"], WHISPER, "read text aloud")
    with stream(whisper) as client:
        assert f"{WHISPER} cannot read text aloud." in json.dumps(client.until("error"))
        assert client.close_code() == 1008


def test_the_transcription_route_says_that_a_voice_cannot(piper):
    reply = piper.http.post("/v1/audio/transcriptions", files={"file": QUESTION.read_bytes()})
    assert reply.status_code == 400
    assert_lacks(reply.json()["error"], PIPER, "transcribe")


def test_a_piper_voice_alone_never_imports_torch():
    script = """
import sys
from omni_duplex.entrypoints.cli import main
from tests.models.test_registry import PIPER, serving
with serving(PIPER) as served:
    served.http.post("/v1/audio/speech", json={"input": "Hello."}).raise_for_status()
    served.http.get("/metrics").raise_for_status()
assert "torch" not in sys.modules
"""
    subprocess.check_call([sys.executable, "-c", script], cwd=FIXTURES.parents[1])


@pytest.fixture
def cascade_with_minicpmos_voice():
    with fake_upstream() as upstream:
        options = {"tts": TINY, "stt": WHISPER, "llm_url": upstream.url, "max_sessions": 2}
        with serving("cascade", **options) as served:
            yield served, upstream


async def test_minicpmo_is_the_cascades_voice(cascade_with_minicpmos_voice):
    served, upstream = cascade_with_minicpmos_voice
    upstream.scripts.append(words("Paris."))
    async with sdk_client(served) as client:
        before = served.metric("omni_duplex_batch_size_count", stage="talker")
        await client.say("What is the capital of France?")
        events = await client.until("response.done")
    assert events[-1]["response"]["status"] == "completed", events[-1]
    assert transcript_of(events) == "Paris." and any(audio_of(events))
    assert served.metric("omni_duplex_batch_size_count", stage="talker") > before
    (model,) = served.http.get("/v1/models").json()["data"]
    assert model["capabilities"]["clones_voices"]
    assert not model["capabilities"]["sees_frames"]
    async with duplex_client(served) as client:  # it cannot take turns as its voice's model does
        assert client.log[-1]["session"]["turn_detection"]["type"] == "server_vad"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"stt": TINY}, "minicpmo-tiny has no speech to text"),
        ({"stt": PIPER}, f"{PIPER} has no speech to text"),
        ({"tts": WHISPER}, f"{WHISPER} has no text to speech"),
    ],
)
def test_a_part_without_the_facet_is_refused(parts, message):
    with pytest.raises(SetupError, match=message):
        load_model(ModelOptions(platform="cpu", **parts))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "llama"}, "'llama' model"), ({"version": 4.6}, r"version 4\.6")],
)
def test_a_model_of_no_family_costs_only_its_config(monkeypatch, tmp_path, changes, message):
    files = {str(path.relative_to(TINY)): path for path in Path(TINY).rglob("*.*")}
    config = json.loads(files["config.json"].read_text()) | changes
    fetched = set()

    def snapshot_download(name, allow_patterns, **_):
        for file, path in files.items():
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                fetched.add(file)
                (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / file).write_bytes(path.read_bytes())
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    monkeypatch.setattr("omni_duplex.engine.hub.snapshot_download", snapshot_download)
    with pytest.raises(SetupError) as refusal:
        load_model(ModelOptions("someone/model", "cpu"))
    assert fetched == {"config.json"}
    refusal.match(message)


def test_two_families_that_claim_one_model_are_both_named(install_families):
    install_families(first=ECHO, second=ECHO)
    with pytest.raises(SetupError, match="Several families claim echo: first, second"):
        load_model(ModelOptions("echo", "cpu"))


@pytest.mark.parametrize("broken", ["no_such_module:Family", "json:JSONDecoder", "json:loads"])
def test_a_broken_plugin_is_named_and_hides_no_other(install_families, caplog, broken):
    install_families(broken=broken, echo=ECHO)
    load_model(ModelOptions("echo", "cpu")).close()
    assert f"{broken} failed to load" in caplog.text


def test_a_family_gets_its_own_option(install_families):
    install_families(echo=ECHO)
    with closing(load_model(ModelOptions("echo", "cpu", family_options={"gain": "0.5"}))) as model:
        assert model.conversations.stage.run([np.ones(2, np.float32)])[0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("echo", {"gian": 1}, "The option gian: echo has only these: gain"),
        ("echo", {"gain": 2}, "The option gain: .* less than or equal to 1"),
        (PIPER, {"gain": 1}, "has only these: none"),
    ],
)
def test_an_unknown_or_bad_family_option_is_refused(install_families, model, given, message):
    install_families(echo=ECHO)
    with pytest.raises(SetupError, match=message):
        load_model(ModelOptions(model, "cpu", family_options=given))


def test_a_flag_that_the_family_has_no_use_for_is_warned_of(install_families, caplog):
    install_families(echo=ECHO)
    load_model(ModelOptions("echo", "cpu", max_sessions=2, host_cache=True)).close()
    assert caplog.messages == ["echo has no use for --host-cache."]
