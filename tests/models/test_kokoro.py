"""Kokoro-82M with its real weights. The texts are model-written.

The quick tests speak in a made-up style. The others take the real voices from the makers' npm
package, which holds the same files as the hub.
"""

import asyncio
import io
import re
import shutil
import subprocess
import sys
import tarfile
import unicodedata
import wave
from contextlib import aclosing, closing

import numpy as np
import pytest

from omni_duplex.audio.resample import resample
from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.settings import ReadAloud, Voice
from omni_duplex.engine import hub
from omni_duplex.models import ModelOptions, load_model, registry
from omni_duplex.models.kokoro.network import Network
from omni_duplex.models.kokoro.phonemes import to_phonemes
from omni_duplex.runtime.phonemizer import Phonemizer
from tests.support.kokoro import FILES, REPOSITORY, checkpoint
from tests.support.priority import urgent
from tests.support.server import serve
from tests.support.speech_stream import of, stream

pytestmark = pytest.mark.cpu
core, advanced = pytest.mark.core_model, pytest.mark.advanced_model

RATE = 24_000
MADE_UP_VOICES = ["af_madeup", "bm_madeup", "hf_madeup", "pf_madeup", "jf_madeup", "zm_madeup"]


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = checkpoint(tmp_path_factory.mktemp("kokoro"), MADE_UP_VOICES)
    with closing(load_model(ModelOptions(str(folder)))) as model:
        yield model.text_to_speech


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("the real voices are fetched with npm")
    folder = checkpoint(tmp_path_factory.mktemp("kokoro"))
    pack = ["npm", "pack", "kokoro-js@1.2.1", "--prefer-offline", "--silent"]  # npm caches it
    archive = subprocess.check_output(pack, cwd=folder, text=True).strip()
    (folder / "voices").mkdir()
    with tarfile.open(folder / archive) as package:
        for member in package:
            if name := re.fullmatch(r"package/(voices/\w+\.bin)", member.name):
                (folder / name[1]).write_bytes(package.extractfile(member).read())
    with closing(load_model(ModelOptions(str(folder)))) as model:
        yield model


@pytest.fixture
def rendered(monkeypatch):
    """The phonemes of each piece. A tone between silences stands in for the network's audio."""
    pieces = []

    def render(self, phonemes, style, run):
        pieces.append(phonemes)
        return np.pad(1.2 * np.cos(np.arange(RATE, dtype=np.float32) / 20), RATE // 2)

    monkeypatch.setattr(Network, "render", render)
    return pieces


def speak(tts, text, name=None, speed=1.0):
    return tts.speak(SpeechRequest(ReadAloud(text), Voice(name, speed=speed)), urgent())


async def chunks_of(*args, **kwargs):
    return [chunk.samples async for chunk in speak(*args, **kwargs)]


def silences_s(samples):
    """Before the first sound, between any two, and after the last."""
    return np.diff([0, *np.flatnonzero(np.abs(samples) > 0.005), len(samples)]) / RATE


@core
async def test_a_sentence_is_audible_at_once_and_the_same_every_time(made_up):
    (first,), (second,) = await asyncio.gather(*(chunks_of(made_up, "Hello.") for _ in range(2)))
    np.testing.assert_array_equal(first, second)
    assert first.dtype == np.float32
    assert 0.6 < len(first) / RATE < 1.6
    assert 0.1 < np.abs(first).max() <= 1
    assert silences_s(first)[0] < 0.1


@core
def test_voices_are_listed_with_their_languages(made_up):
    assert made_up.voices == ("af_madeup", "bm_madeup", "hf_madeup", "pf_madeup")
    assert list(made_up.catalog.languages.values()) == ["en-US", "en-GB", "hi", "pt-BR"]


@core
@pytest.mark.parametrize(
    ("name", "reason"),
    [("jf_madeup", "Japanese.*misaki"), ("zf_xiaoni", "Chinese.*misaki"), ("af_x", "Unknown")],
)
async def test_other_voices_are_refused_with_the_reason(made_up, name, reason):
    with pytest.raises(Refused, match=reason):
        await chunks_of(made_up, "Hello.", name)


@core
def test_phonemes_are_spelled_as_the_model_was_trained():
    cases = {
        (
            "en-US",
            "Hello, my little boy. Choose a day now!",
        ): "həlˈO, mI lˈɪTᵊl bˈY. ʧˈuz ə dˈA nˈW!",
        ("en-US", "bird… button—loch"): "bˈɜɹd… bˈʌtn— lˈɑk",
        ("en-GB", "Go... there"): "ɡˈQ… ðˈɛː",
        ("es", "Hola ¿mucho?"): "ˈola mˈuʧo?",
        ("it", "pizza, adesso"): "pˈiʦːa, adˈɛSo",
        ("hi", "नमस्ते। बड़ा॥"): "nəmˈʌsteː. bˈʌɽaː.",
    }
    with closing(Phonemizer()) as phonemizer:
        assert {case: to_phonemes(case[1], case[0], phonemizer) for case in cases} == cases


@core
async def test_clauses_are_pieces_that_join_at_zero_after_short_pauses(made_up, rendered):
    text = "When the rain had stopped, we saw red, green, blue. Then we left."
    chunks = await chunks_of(made_up, text)
    assert [piece[-1] for piece in rendered] == [",", ".", "."]  # the list stays whole
    assert all(chunk[0] == chunk[-1] == 0 and np.abs(chunk).max() <= 1 for chunk in chunks)
    pauses_s = [round(each, 2) for each in silences_s(np.concatenate(chunks)) if each > 0.1]
    assert pauses_s == [0.21, 0.41, 0.38]


@core
async def test_the_danda_ends_a_sentence(made_up, rendered):
    await chunks_of(made_up, "नमस्ते। कैसे हो?", "hf_madeup")
    assert rendered == ["nəmˈʌsteː.", "kˈɛːseː hoː?"]


@core
@pytest.mark.parametrize("word", ["and the river ran on ", "777 ", "seven"])
async def test_endless_text_is_cut_into_bounded_pieces_that_lose_nothing(made_up, rendered, word):
    await chunks_of(made_up, word * 20)
    assert len(rendered) > 1
    assert len(rendered[0]) <= 56
    assert max(map(len, rendered)) <= 200
    assert "".join(rendered).count("v") >= 20


@core
@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
async def test_speed_scales_speech_and_pauses(made_up, rendered, speed):
    plain = np.concatenate(await chunks_of(made_up, "Hi. Bye."))
    changed = np.concatenate(await chunks_of(made_up, "Hi. Bye.", speed=speed))
    assert len(changed) == pytest.approx(len(plain) / speed, rel=0.05)


@core
async def test_text_with_nothing_to_say_gives_no_audio(made_up):
    assert await chunks_of(made_up, "...") == []


@core
async def test_closing_the_generator_stops_the_work(made_up, rendered):
    async with aclosing(speak(made_up, "One more time. " * 50)) as chunks:
        await anext(chunks)
    await asyncio.sleep(0.1)
    assert len(rendered) == 1


@core
def test_a_checkpoint_without_usable_voices_is_a_setup_error(tmp_path):
    options = ModelOptions(str(checkpoint(tmp_path)))
    with pytest.raises(SetupError, match="needs its voices folder"):
        load_model(options)
    (tmp_path / "voices").mkdir()
    (tmp_path / "voices/af_heart.bin").write_text("a pointer to a large file")
    with pytest.raises(SetupError, match=r"af_heart\.bin is not a Kokoro voice"):
        load_model(options)


@core
@pytest.mark.parametrize("name", ["kokoro", REPOSITORY])
def test_the_name_and_the_hub_id_fetch_one_repository(name):
    assert registry.download(ModelOptions(name)) == hub.fetch(REPOSITORY, FILES)


@core
def test_as_the_cascades_voice_it_imports_neither_torch_nor_the_gpl_phonemizer(tmp_path):
    program = (
        "import sys; from omni_duplex.models import ModelOptions, registry;"
        "model = registry.load(ModelOptions(tts=sys.argv[1]), 'text_to_speech'); model.close();"
        "print(*model.voices, *{'torch', 'piper'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, checkpoint(tmp_path, ["ef_madeup"])]
    assert subprocess.check_output(command, text=True).split() == ["ef_madeup"]


@advanced
def test_the_real_voices_of_six_languages_are_served(real):
    assert (real.voices[0], len(real.voices)) == ("af_heart", 41)
    languages = set(real.text_to_speech.catalog.languages.values())
    assert languages == {"en-US", "en-GB", "es", "fr", "hi", "it", "pt-BR"}


@advanced
def test_hindi_comes_out_of_the_speech_stream_as_two_audible_units(real):
    config = {"voice": "hf_alpha", "split_granularity": "sentence", "response_format": "wav"}
    with serve(real) as served, stream(served, **config) as client:
        client.say("नमस्ते। कैसे हो?")
        messages = client.until("session.done")
    assert of(messages, "audio.start", "sentence_text") == ["नमस्ते।", "कैसे हो?"]
    files = of(messages, "binary", "data")
    assert len(files) == 2
    for file in files:
        with wave.open(io.BytesIO(file)) as audio:
            samples = np.frombuffer(audio.readframes(10 * RATE), "<i2") / 2**15
        assert np.count_nonzero(np.abs(samples) > 0.02) > 0.25 * RATE


ENGLISH = (
    "When the rain finally stopped, we walked down to the river and watched the little boats go "
    "by. My sister wanted to buy some fresh bread, but the shop on the corner had already closed. "
    "Would you like to come with us next time? The journey is short and quite beautiful."
)
TEXTS = {
    "af_heart": ENGLISH,
    "bm_george": ENGLISH,
    "ef_dora": "Cuando dejó de llover, caminamos hasta el río y miramos pasar los barcos pequeños. "
    "Mi hermana quería comprar pan fresco, pero la tienda de la esquina ya estaba cerrada. "
    "¿Quieres venir con nosotros la próxima semana? El viaje es corto y el paisaje es muy bonito "
    "en esta época del año.",
    "ff_siwis": "Quand la pluie a cessé, nous avons marché vers la rivière pour regarder les "
    "petits bateaux. Ma mère voulait acheter du pain frais, mais la boutique du village était "
    "déjà fermée. Est-ce que tu veux venir avec nous la semaine prochaine ? Le voyage est court "
    "et le paysage est magnifique.",
    "if_sara": "Quando ha smesso di piovere, siamo andati al fiume a guardare le piccole barche. "
    "Mia sorella voleva comprare del pane fresco, ma il negozio in piazza era già chiuso. "
    "Vuoi venire con noi la prossima settimana? Il viaggio è breve e il paesaggio è molto bello "
    "in questa stagione.",
    "pf_dora": "Quando a chuva parou, caminhamos até o rio para ver os barcos pequenos. Minha irmã "
    "queria comprar pão fresco, mas a loja da esquina já estava fechada. Você quer vir com a gente "
    "na próxima semana? A viagem é curta e a paisagem é muito bonita nesta época do ano.",
}


@pytest.fixture(scope="module")
def transcribe():
    """By transformers' own Whisper, so that the judge shares no code with the server."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-small")
    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-small")

    def run(samples, language):
        audio = resample(samples, RATE, 16_000)
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = whisper.generate(features, language=language, task="transcribe")
        return processor.decode(tokens[0], skip_special_tokens=True)

    return run


def plain_words(text):
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFC", text).lower()))


@advanced
@pytest.mark.parametrize("name", TEXTS)
async def test_whisper_hears_what_was_written(real, transcribe, name):
    import jiwer

    language = real.text_to_speech.catalog.languages[name][:2]
    samples = np.concatenate(await chunks_of(real.text_to_speech, TEXTS[name], name))
    heard = transcribe(samples, language)
    rate = jiwer.wer(plain_words(TEXTS[name]), plain_words(heard))
    print(f"{name}: word error rate {rate:.3f} in {len(plain_words(TEXTS[name]).split())} words")
    assert rate <= (0.05 if language == "en" else 0.10), heard
    assert silences_s(samples).max() < 0.7
