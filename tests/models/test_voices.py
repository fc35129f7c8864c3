"""Several voices on one server, with real Piper voices and Kokoro. The texts are model-written.

Where only the choice of a voice matters, Kokoro has made-up styles and a tone for its audio.
"""

import asyncio
import json
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import aclosing, closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from omni_duplex import Omni
from omni_duplex.core.errors import Exhausted, Refused, SetupError
from omni_duplex.core.items import Message
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.settings import ReadAloud, Voice
from omni_duplex.entrypoints.cli import main
from omni_duplex.entrypoints.deployment import load_deployment
from omni_duplex.models import ModelOptions, load_model, registry, voice_set
from omni_duplex.models.cascade.language import LanguageIdentifier, ReplyVoice
from omni_duplex.models.conformance import CHECKS
from omni_duplex.models.kokoro.network import Network
from omni_duplex.models.kokoro.voices import Voices
from omni_duplex.models.piper import PiperFamily
from omni_duplex.models.voice_catalog import OPENAI_VOICES, VoiceCatalog
from tests.models.test_kokoro import checkpoint
from tests.support.priority import urgent
from tests.support.realtime import sdk_client
from tests.support.server import serve
from tests.support.speech_stream import dial, of, stream
from tests.support.upstream import fake_upstream, words

pytestmark = pytest.mark.cpu
core, advanced = pytest.mark.core_model, pytest.mark.advanced_model

JOHN, CORI, LJ = "en_US-john-medium", "en_GB-cori-high", "en_US-ljspeech-medium"
NAMESAKES = ["af_alloy", "am_echo", "bm_fable", "am_onyx", "af_nova"]
KOKORO_VOICES = ["af_heart", *NAMESAKES, "ef_dora", "em_alex", "ff_siwis", "hf_alpha", "jf_alpha"]
TINY = Path(__file__).parents[1] / "fixtures/minicpmo-tiny"


@pytest.fixture(scope="module")
def kokoro(tmp_path_factory):
    return str(checkpoint(tmp_path_factory.mktemp("kokoro"), KOKORO_VOICES))


@pytest.fixture
def heard(monkeypatch):
    """The Kokoro voice of each clause that is spoken."""
    names, style = [], Voices.style
    monkeypatch.setattr(Voices, "style", lambda s, name, n: names.append(name) or style(s, name, n))
    monkeypatch.setattr(Network, "render", lambda *_: np.cos(np.arange(2400, dtype=np.float32)))
    return names


@pytest.fixture
def loads(monkeypatch):
    """Each Piper voice that is loaded, and whether that was on the test's own thread."""
    calls, load, own = [], PiperFamily.load, threading.current_thread()

    def recorded(self, options, *rest):
        calls.append((Path(options.model).stem, threading.current_thread() is own))
        return load(self, options, *rest)

    monkeypatch.setattr(PiperFamily, "load", recorded)
    return calls


def piper_copy(folder, name, weights=None, **settings):
    source, path = registry.download(ModelOptions(JOHN)), folder / f"{name}.onnx"
    path.write_bytes(weights) if weights else path.symlink_to(source)
    original = json.loads(Path(f"{source}.json").read_bytes())
    Path(f"{path}.json").write_text(json.dumps(original | settings))
    return str(path)


@pytest.fixture(scope="module")
def served(kokoro, tmp_path_factory):
    broken = piper_copy(tmp_path_factory.mktemp("piper"), "broken", b"no network")
    options = ModelOptions(kokoro, tts=(JOHN, broken))
    with closing(load_model(options)) as model, serve(model) as served:
        yield served


def post(served, **fields):
    body = {"input": "Hello.", "response_format": "pcm", **fields}
    return served.http.post("/v1/audio/speech", json=body)


def speak(model, name):
    return model.text_to_speech.speak(SpeechRequest(ReadAloud("Hello."), Voice(name)), urgent())


async def audio(model, name):
    return np.concatenate([chunk.samples async for chunk in speak(model, name)])


@core
def test_the_list_keeps_its_shape_and_adds_languages(served):
    listed = served.http.get("/v1/audio/voices").json()
    voices, languages = listed["voices"], listed["languages"]
    assert voices[0] == "af_heart" and voices[-15:] == [JOHN, "broken", *OPENAI_VOICES]
    assert listed["uploaded_voices"] == [] and list(languages) == voices
    assert [languages[name] for name in (JOHN, "ff_siwis", "fable")] == ["en-US", "fr", "en-GB"]


@core
@pytest.mark.parametrize(
    ("fields", "voice"),
    [
        ({}, "af_heart"),
        ({"voice": "default", "language": "Auto"}, "af_heart"),
        ({"voice": "EM_alex", "language": "fr"}, "em_alex"),
        *[({"language": each}, "ff_siwis") for each in ("fr", "fr-CA", "FR_fr", "French")],
        ({"language": "en-GB"}, "bm_fable"),
        ({"voice": "alloy", "language": "es"}, "ef_dora"),
        ({"voice": "ash", "extra_body": {"language": "Spanish"}}, "em_alex"),
        *[({"voice": name[3:]}, name) for name in NAMESAKES],
    ],
)
def test_voice_and_language_choose(served, heard, fields, voice):
    response = post(served, **fields)
    assert response.status_code == 200 and "X-Speech-Language-Not-Spoken" not in response.headers
    with stream(served, **fields) as client:
        client.say("Hello.")
        assert "warnings" not in client.until("audio.done")[-1]
    assert heard == [voice, voice]


@core
def test_openais_names_differ_where_they_can():
    names = [*NAMESAKES, *(f"speaker{n}" for n in range(8))]
    catalog = VoiceCatalog(dict.fromkeys(names, "en-US") | {"ff_siwis": "fr"})
    assert {catalog.choose(Voice(name)).name or names[0] for name in OPENAI_VOICES} == set(names)
    alone = VoiceCatalog({JOHN: "en-US"})
    assert {alone.choose(Voice(name)) for name in OPENAI_VOICES} == {Voice()}


@core
def test_a_language_without_a_voice_is_a_warning(served, heard):
    response = post(served, language="Klingon\r\n", stream_format="sse")
    assert response.headers["X-Speech-Language-Not-Spoken"] == "Klingon%0D%0A"
    (warning,) = json.loads(response.text.rsplit("data: ", 1)[1])["warnings"]
    assert warning["code"] == "language_not_spoken" and "af_heart" in warning["message"]
    with stream(served, language="de") as client:
        client.say("Hello.")
        (warnings,) = of(client.until("session.done"), "audio.done", "warnings")
    assert [each["code"] for each in warnings] == ["language_not_spoken"]
    assert heard == ["af_heart"] * 2


@core
@pytest.mark.parametrize(("voice", "language"), [("jf_alpha", "Japanese"), ("zm_yunxi", "Chinese")])
def test_kokoros_other_voices_are_refused_with_the_reason(served, voice, language):
    assert f"{language} voices need" in post(served, voice=voice).json()["error"]["message"]
    with dial(served) as client:
        client.send("session.config", voice=voice)
        assert "misaki" in client.until("error")[-1]["message"]


@core
def test_a_voice_that_cannot_load_fails_its_own_request(served, heard):
    for _ in range(2):
        response = post(served, voice="broken")
        assert response.status_code == 500
        assert "The voice broken could not be loaded" in response.json()["error"]["message"]
    assert post(served).status_code == 200


@core
async def test_a_voice_loads_once_and_off_the_loop_even_if_its_first_caller_leaves(
    kokoro, heard, loads
):
    with closing(load_model(ModelOptions(kokoro, tts=(JOHN, LJ)))) as model:
        assert loads == []
        first, *others = [asyncio.create_task(audio(model, JOHN)) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        assert all(np.abs(each).max() > 0.1 for each in await asyncio.gather(*others))
    assert loads == [(JOHN, False)]


@advanced
async def test_the_least_recently_used_idle_voice_makes_room(tmp_path, loads, monkeypatch):
    monkeypatch.setattr(voice_set, "_ROOM_PATIENCE_S", 0.1)
    others, children = (
        tuple(piper_copy(tmp_path, name) for name in "abc"),
        psutil.Process().children,
    )
    before = set(children())
    with closing(load_model(ModelOptions(JOHN, tts=others, voice_memory_mb=500))) as model:
        for name in "abaca":  # there is room for two
            await audio(model, name)
        assert [name for name, _ in loads] == [JOHN, "a", "b", "c"]
        async with aclosing(speak(model, "c")) as older, aclosing(speak(model, "a")) as newer:
            await anext(older), await anext(newer)
            with pytest.raises(Exhausted, match="voice b"):
                await audio(model, "b")
            await newer.aclose()
            await audio(model, "b")
            assert [chunk async for chunk in older]
        await audio(model, JOHN), await audio(model, "c")
        assert [name for name, _ in loads] == [JOHN, "a", "b", "c", "b"]
        assert len(set(children()) - before) == 3  # a phonemizer for each loaded voice
    assert set(children()) <= before


@core
def test_a_bad_voice_stops_the_start(tmp_path):
    unreadable = piper_copy(tmp_path, "unreadable", espeak=None)
    for tts, message in (
        ((JOHN, "missing.onnx"), "neither a file nor a voice name"),
        ((JOHN, unreadable), "unreadable.onnx is not a Piper voice"),
        ((JOHN, JOHN), "named twice"),
    ):
        with pytest.raises(SetupError, match=message):
            load_model(ModelOptions(tts=tts))


@advanced
def test_voices_of_one_name_are_told_apart_or_refused(tmp_path, kokoro, heard):
    pair = [piper_copy(tmp_path, name, speaker_id_map={"Ann": 0}) for name in "ab"]
    with closing(load_model(ModelOptions(kokoro, tts=tuple(pair)))) as model:
        assert model.voices[-2:] == ("Ann", "b:Ann")
        assert len(asyncio.run(audio(model, "b:Ann")))
    with pytest.raises(SetupError, match=f"Two voices are named {JOHN}"):
        load_model(ModelOptions(kokoro, tts=(JOHN, piper_copy(tmp_path, JOHN))))
    with pytest.raises(SetupError, match="more than --voice-memory-mb"):
        load_model(ModelOptions(kokoro, tts=JOHN, voice_memory_mb=100))


@core
@pytest.mark.parametrize(("text", "tts"), [("a", "a"), ("[a]", "a"), ("[a, b]", ("a", "b"))])
def test_the_key_is_a_name_or_a_list_and_survives_rays_round_trip(tmp_path, text, tts):
    (file := tmp_path / "deploy.yaml").write_text(f"version: 1\ntts: {text}")
    settings = json.loads(json.dumps(load_deployment(file).model_dump(exclude_none=True)))
    assert load_deployment(flags=settings).model_options.tts == tts
    assert load_deployment(file, {"tts": ["c", "d"]}).tts == ("c", "d")
    for bad in [], ["a", ""], [["a"]]:
        with pytest.raises(SetupError, match="--tts: Input should be a model's name"):
            load_deployment(flags={"tts": bad})


@core
def test_download_fetches_every_voice(kokoro, monkeypatch):
    fetched = []
    monkeypatch.setattr(PiperFamily, "fetch", lambda _, options: fetched.append(options.model))
    assert main(["download", kokoro, "--tts", JOHN, "--tts", CORI]) == 0
    assert fetched == [JOHN, CORI]


@advanced
def test_omni_and_speak_take_several_voices_and_a_language(kokoro, heard, tmp_path, capsys):
    with Omni(tts=[JOHN, Path(kokoro)]) as omni:
        assert omni.speak("Bonjour.", language="French").unmet_language is None
        assert heard[-1] == "ff_siwis"
        with pytest.warns(RuntimeWarning, match=f"speaks 'de', so the voice is {JOHN}"):
            omni.speak("Hallo.", language="de")
        with pytest.raises(Refused, match="misaki"):
            omni.speak("Hello.", voice="jf_alpha")
    command = ["speak", "Hola.", "--tts", kokoro, "--tts", JOHN, "-o", str(tmp_path / "a.wav")]
    assert main([*command, "--language", "es"]) == 0 and heard[-1] == "ef_dora"
    assert main([*command, "--language", "de"]) == 0
    assert "No voice here speaks 'de'" in capsys.readouterr().err


@advanced
def test_a_set_of_real_voices_conforms():
    with closing(load_model(ModelOptions(JOHN, tts=CORI))) as model:
        assert model.capabilities.times_words
        assert sum(check(model) for check in CHECKS.values()) >= 3


@advanced
def test_a_set_of_three_families_conforms_and_clones_with_the_one_that_can(kokoro, heard):
    options = ModelOptions(JOHN, platform="cpu", tts=(kokoro, str(TINY)), max_sessions=1)
    with closing(load_model(options)) as model:
        assert model.voices[-1] == "minicpmo-tiny:default"
        assert sum(check(model) for check in CHECKS.values()) >= 3
        with serve(model) as served:
            clip = b64encode((TINY / "assets/HT_ref_audio.wav").read_bytes()).decode()
            before = served.metric("omni_duplex_batch_size_count", stage="talker")
            response = post(served, ref_audio=f"data:audio/wav;base64,{clip}", max_new_tokens=20)
            assert response.headers["X-Voice-Cloned"] == "true"
            assert served.metric("omni_duplex_batch_size_count", stage="talker") > before


FRENCH, ENGLISH = "Je suis là pour vous aider.", "I am here to help you with that."


@core
@pytest.mark.parametrize(
    ("turns", "phrases", "voices"),
    [
        ({}, [FRENCH, " OK."], "fr fr"),
        ({}, ["OK."], "en"),
        ({}, ["Buenos días,", " ¿cómo estás hoy?"], "es es"),
        ({}, ["नमस्ते।", " OK."], "hi hi"),
        ({"user": "Quelle est la capitale de la France ?"}, ["Paris."], "fr"),
        ({"assistant": FRENCH, "user": "Tell me more about that."}, ["OK."], "fr"),
        ({"assistant": FRENCH}, [ENGLISH], "en"),
        ({"assistant": ENGLISH, "user": "What should I eat?"}, ["Excellent question!"], "en"),
        ({}, ["Sure.", " C'est la vie,", " as they say."], "en en en"),
        ({}, ["Well,", " I love crème brûlée.", " Déjà vu!"], "en en en"),
        ({}, [FRENCH, " Le week-end,", " shopping."], "fr fr fr"),
        ({}, ["OK,", " je suis là pour vous aider avec cette question."], "en fr"),
        ({}, ["In Hindi they say:", " नमस्ते।", " That means hello."], "en hi en"),
    ],
)
def test_the_language_of_a_reply(turns, phrases, voices):
    identifier = LanguageIdentifier(VoiceCatalog({code: code for code in ("en", "fr", "es", "hi")}))
    items = [Message(role, role, text) for role, text in turns.items()]
    voice = ReplyVoice(identifier, Voice(), items)
    assert [voice.for_phrase(phrase).name for phrase in phrases] == voices.split()


@advanced
async def test_a_call_is_answered_in_a_voice_for_the_replys_language(kokoro, heard, tmp_path):
    async def voices_of(reply, **response):
        heard.clear()
        upstream.scripts.append(words(reply))
        await client.say("42", **response)
        return (await client.next("response.done"))["response"], set(heard)

    def output(voice):
        return {"audio": {"output": {"voice": voice}}}

    tts = kokoro, piper_copy(tmp_path, "broken", b"no network")
    with fake_upstream() as upstream:
        options = ModelOptions(platform="cpu", tts=tts, llm_url=upstream.url, max_sessions=1)
        with closing(load_model(options)) as model, serve(model) as served:
            async with sdk_client(served) as client:
                assert (await voices_of(FRENCH))[1] == {"ff_siwis"}
                assert (await voices_of("OK."))[1] == {"ff_siwis"}
                await client.update(**output("echo"))
                assert (await voices_of(ENGLISH))[1] == {"am_echo"}
                assert (await voices_of(FRENCH))[1] == {"ff_siwis"}
                assert (await voices_of(FRENCH, **output("af_nova")))[1] == {"af_nova"}
                failed, _ = await voices_of(ENGLISH, **output("broken"))
                assert "voice broken" in failed["status_details"]["error"]["message"]
                await client.update(extra_body={"language": "Hindi"})
                assert (await voices_of(FRENCH))[1] == {"hf_alpha"}
                session = await client.update(extra_body={"language": "de"})
                response, voices = await voices_of(ENGLISH)
                assert voices == {"am_echo"} and response["warnings"] == session["warnings"]
                assert session["warnings"][0]["code"] == "language_not_spoken"
                await client.send("session.update", session=output("jf_alpha"))
                assert "misaki" in (await client.error())["message"]


@advanced
def test_voices_of_one_language_need_no_identifier():
    script = f"""
import sys
from omni_duplex.models import ModelOptions, load_model
from tests.support.upstream import fake_upstream
with fake_upstream() as upstream:
    load_model(ModelOptions(platform="cpu", tts={JOHN, CORI}, llm_url=upstream.url)).close()
assert "py3langid" not in sys.modules
"""
    subprocess.check_call([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
