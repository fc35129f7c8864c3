"""`omni_duplex.Omni`, and the commands that are built on it."""

import asyncio
import gc
import io
import subprocess
import sys
import threading
import wave
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from omni_duplex import Omni, Refused, SetupError, Transcript
from omni_duplex.core.errors import SpeechCutShort
from omni_duplex.core.model import Facets, Recognition, SpeechChunk
from omni_duplex.entrypoints.cli import main
from omni_duplex.models import registry
from omni_duplex.models.family import Family, LoadOptions
from tests.support.scripted import ScriptedModel, tone
from tests.support.server import wait_until

pytestmark = pytest.mark.cpu

FIXTURES = Path(__file__).parents[1] / "fixtures"
CAPITAL, COLOUR = FIXTURES / "questions/capital.wav", FIXTURES / "questions/colour.wav"


class Meter(ScriptedModel):
    """Its transcript is the length and the peak of the audio."""

    speaking = None

    async def speak(self, request, ticket):
        self.speaking = request
        yield SpeechChunk(tone(0.5, 24_000))
        if request.text.text == "Run away.":
            raise SpeechCutShort
        if request.text.text == "Hang.":
            await asyncio.Event().wait()

    async def transcribe(self, samples, options, ticket):
        text = f"{len(samples) / self.rate_hz:.1f} s at {samples.max():.1f}"
        return Recognition(text, options.language)


class MeterOptions(LoadOptions):
    beams: int = 1


@pytest.fixture
def family(monkeypatch):
    """The family of the model `meter`, whose one checkpoint has both facets."""
    seen = SimpleNamespace(model=Meter(), loads=[], is_closed=False)

    class MeterFamily(Family):
        needs_torch, load_options, fetch = False, MeterOptions, None

        def matches_name(self, model):
            return model == "meter"

        def load(self, options, resources, only):
            asyncio.run(asyncio.sleep(0.05))  # as a warm-up does
            seen.loads.append((only, options.max_sessions, MeterOptions.of(options).beams))
            resources.on_close(lambda: setattr(seen, "is_closed", True))
            return Facets(None, seen.model, seen.model)

    installed = registry.families() | {"meter": MeterFamily()}
    monkeypatch.setattr(registry, "families", lambda: installed)
    return seen


@pytest.mark.core_model
def test_importing_the_package_and_its_client_loads_nothing_of_the_server():
    script = (
        "import sys, omni_duplex.client; print({'torch', 'fastapi', 'av'} & set(sys.modules))\n"
        "omni_duplex.Omni(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\nFalse\n"


@pytest.mark.core_model
def test_threads_share_one_load_of_a_checkpoint_that_has_both_facets(family):
    with Omni("meter", max_sessions="2", beams=3) as omni, ThreadPoolExecutor(4) as threads:
        assert family.loads == []
        assert [len(each.samples) for each in threads.map(omni.speak, "abcd")] == [12_000] * 4
        omni.transcribe(CAPITAL)
    assert family.loads == [("text_to_speech", 2, 3)]
    assert family.is_closed
    omni.close()
    with pytest.raises(RuntimeError, match="closed"):
        omni.speak("Hi.")


@pytest.mark.core_model
async def test_it_works_inside_a_running_event_loop(family):
    with Omni("meter") as omni:
        assert omni.speak("Hi.", voice="Bright", speed=2, seed=7).rate_hz == 24_000
    voice, seed = family.model.speaking.voice, family.model.speaking.sampling.seed
    assert (voice.name, voice.speed, seed) == ("bright", 2, 7)


@pytest.mark.core_model
def test_closing_ends_a_call_in_progress(family):
    with ThreadPoolExecutor(1) as thread:
        with Omni("meter") as omni:
            call = thread.submit(omni.speak, "Hang.")
            wait_until(lambda: family.model.speaking)
        with pytest.raises(CancelledError):
            call.result()


@pytest.mark.core_model
def test_an_instance_that_is_dropped_closes_its_model(family):
    Omni("meter").speak("Hi.")
    gc.collect()
    wait_until(lambda: family.is_closed)


@pytest.mark.core_model
def test_a_path_bytes_and_samples_are_the_same_audio(family, tmp_path):
    with Omni("meter") as omni:
        (speech := omni.speak("Hi.")).save(file := tmp_path / "speech.FLAC")
        heard = [omni.transcribe(each) for each in (file, str(file), file.read_bytes())]
        heard.append(omni.transcribe(speech.samples, rate_hz=speech.rate_hz))
        wide = tone(0.5, 44_100)
        for samples in (wide.tolist(), wide.astype(float), (wide * 32768).astype(np.int16)):
            heard.append(omni.transcribe(samples, rate_hz=44_100))
    assert set(heard) == {Transcript("0.5 s at 0.5", None)}


@pytest.mark.core_model
def test_bad_arguments_are_refused_by_name(family):
    samples = tone(1, 16_000)
    for options, message in [
        ({"max_sessions": 0}, "^max_sessions: Input should be greater"),
        ({"beams": "many"}, "beams: Input should be a valid integer"),
        ({"port": 1}, "port: meter has only these: beams"),
    ]:
        with pytest.raises(SetupError, match=message):
            Omni("meter", **options)
    with Omni("meter") as omni:
        for call, message in [
            (lambda: omni.speak("..."), "nothing to speak"),
            (lambda: omni.speak("Hi.", speed=float("nan")), "between 0.25 and 4"),
            (lambda: omni.speak("Hi.", voice="absent"), "Unknown voice"),
            (lambda: omni.speak("Hi.", ref_audio=CAPITAL), "cannot clone"),
            (lambda: omni.speak("Hi.").save("speech.txt"), "must end in"),
            (lambda: omni.transcribe(b"not audio"), "the file"),
            (lambda: omni.transcribe(samples), "need their rate_hz"),
            (lambda: omni.transcribe(samples, rate_hz=16), "need their rate_hz"),
            (lambda: omni.transcribe(samples.tobytes(), rate_hz=16_000), "one-dimensional"),
            (lambda: omni.transcribe(samples.reshape(2, -1), rate_hz=16_000), "one-dimensional"),
            (lambda: omni.transcribe(samples * 32768, rate_hz=16_000), "from -1 to 1"),
            (lambda: omni.transcribe(samples * np.nan, rate_hz=16_000), "from -1 to 1"),
        ]:
            with pytest.raises(Refused, match=message):
                call()
        with pytest.raises(FileNotFoundError):
            omni.transcribe("absent.wav")


@pytest.mark.core_model
def test_speech_that_was_cut_short_is_kept_and_says_so(family, tmp_path, capsys, recwarn):
    with Omni("meter") as omni:
        assert not omni.speak("Hi.").is_cut_short
        with pytest.warns(RuntimeWarning, match="was cut: 'Run away.'"):
            assert omni.speak("Run away.").is_cut_short
    assert main(["speak", "Run away.", "--model", "meter", "-o", str(tmp_path / "out.wav")]) == 0
    told = "omni-duplex: the speech reached its length budget and was cut.\n"
    assert capsys.readouterr().err == told
    assert not [each for each in recwarn if each.category is RuntimeWarning]
    with wave.open(str(tmp_path / "out.wav")) as audio:
        assert audio.getnframes() == 12_000


@pytest.mark.core_model
def test_transcribe_prints_each_file_and_goes_on_past_a_bad_one(family, monkeypatch, capsys):
    command = ["transcribe", "--model", "meter", "--family-option", "beams=5"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CAPITAL.read_bytes())))
    assert main([*command, "-"]) == 0
    alone = capsys.readouterr().out
    assert main([*command, "absent.wav", __file__, str(CAPITAL)]) == 1
    out, errors = capsys.readouterr()
    assert out == f"{CAPITAL}: {alone}"
    assert "Cannot read absent.wav" in errors
    assert __file__ in errors
    assert family.loads == [("speech_to_text", None, 5)] * 2


@pytest.mark.core_model
def test_a_voice_is_not_loaded_to_find_that_it_cannot_transcribe():
    with Omni("absent.onnx") as omni, pytest.raises(SetupError, match="has no speech to text"):
        omni.transcribe(CAPITAL)


@pytest.mark.advanced_model
def test_the_cascade_hears_what_it_said_without_its_language_model():
    threads, children = set(threading.enumerate()), psutil.Process().children()
    with Omni(stt="openai/whisper-tiny", llm="/absent") as omni:
        speech = omni.speak("What is the capital of France?", seed=1)
        heard = omni.transcribe(speech.samples, rate_hz=speech.rate_hz)
        assert heard == Transcript("What is the capital of France?", "en")
        assert omni.transcribe(np.zeros(0), rate_hz=8000).text == ""
    assert psutil.Process().children() == children
    assert {each.name for each in set(threading.enumerate()) - threads} <= {"tqdm_monitor"}


@pytest.mark.advanced_model
def test_a_script_clones_a_voice_in_an_event_loop_and_exits_without_closing():
    script = f"""
import asyncio, pathlib, omni_duplex
omni = omni_duplex.Omni(pathlib.Path({str(FIXTURES / "minicpmo-tiny")!r}), max_sessions=1)
async def cell():
    print(omni.speak("Hi.", ref_audio={str(COLOUR)!r}, seed=1).samples.any())
asyncio.run(cell())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
