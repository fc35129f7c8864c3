"""The real en_US-ljspeech-medium voice."""

import asyncio
import signal
import subprocess
import sys
from contextlib import aclosing
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest

from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.core.spoken import read
from omni_duplex.models import ModelOptions, registry
from omni_duplex.models.cascade.options import DEFAULT_TTS
from omni_duplex.models.piper.words import word_spans
from tests.support.cascade import load_piper
from tests.support.priority import urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SENTENCE = "The quick brown fox jumps over the lazy dog near the river."


@pytest.fixture(scope="module")
def speaker():
    model = load_piper()
    yield model.text_to_speech
    model.close()


def speakable(text, language="en"):
    passages = read(text, language, spoken_forms=False).passages
    return " ".join(passage.text for passage in passages)


def request(text, seed=1, speed=1.0):
    return SpeechRequest(ReadAloud(text), Voice(speed=speed), Sampling(seed=seed))


async def heard(speaker, *args, **kwargs):
    chunks = [chunk async for chunk in speaker.speak(request(*args, **kwargs), urgent())]
    words = [word for chunk in chunks for word in chunk.words]
    return np.concatenate([chunk.samples for chunk in chunks]), words


def uncut_voice(path):
    """The published graph, with nothing changed but that its noise is fed in."""
    model = onnx.load(path)
    names = []
    for node in [each for each in model.graph.node if each.op_type == "RandomNormalLike"]:
        model.graph.node.remove(node)
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], 1, None))
        names.append(node.output[0])
    return onnxruntime.InferenceSession(model.SerializeToString()), names


def test_streamed_windows_match_the_uncut_voice(speaker):
    voice = speaker._voice
    (phonemes,) = speaker._phonemizer.phonemize(["The quick brown fox jumps over it."])
    frames = voice.draw(phonemes, 0, np.random.default_rng(5))
    windows = [voice.render(frames, *span) for span in pairwise([0, 24, 72, 100, len(frames)])]

    session, noise_names = uncut_voice(registry.download(ModelOptions(DEFAULT_TTS)))
    ids = [each for phoneme in ["^", *phonemes] for each in (*voice._ids[phoneme], 0)] + [2]
    random = np.random.default_rng(5)
    noises = [
        random.standard_normal(shape, np.float32)
        for shape in [(1, 2, len(ids)), frames.drawn.shape]
    ]
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": voice._scales}
    (whole,) = session.run(None, feed | dict(zip(noise_names, noises, strict=True)))
    np.testing.assert_allclose(np.concatenate(windows), whole.ravel(), atol=1e-4)


async def test_a_sentence_starts_with_a_small_chunk_and_is_audible(speaker):
    chunks = [chunk.samples async for chunk in speaker.speak(request(SENTENCE), urgent())]
    assert 0.15 < len(chunks[0]) / 24_000 < 0.3
    samples = np.concatenate(chunks)
    assert samples.dtype == np.float32
    assert 2.5 < len(samples) / 24_000 < 5
    assert 0.3 < np.abs(samples).max() < 1


async def test_a_seed_gives_the_same_samples_beside_other_requests(speaker):
    alone, _ = await heard(speaker, "Hello there. Bye.", seed=-7)
    seeds = [-7, 8, -7, None]
    together = await asyncio.gather(*(heard(speaker, "Hello there. Bye.", each) for each in seeds))
    assert [np.array_equal(samples, alone) for samples, _ in together] == [True, False, True, False]


@pytest.mark.parametrize("speed", [0.5, 2.0])
async def test_speed_scales_the_audio_and_the_word_times(speaker, speed):
    plain, plain_words = await heard(speaker, "Good morning to you.")
    changed, words = await heard(speaker, "Good morning to you.", speed=speed)
    assert len(changed) == pytest.approx(len(plain) / speed, rel=0.05)
    assert words[-1].end_ms == pytest.approx(plain_words[-1].end_ms / speed, abs=2)


async def test_words_are_timed_in_order_where_there_is_sound(speaker):
    text = "Most of the bridge opened in 1932. It stands."
    samples, words = await heard(speaker, text)
    assert [word.word for word in words] == text.split()
    assert all(a.start_ms < a.end_ms <= b.start_ms for a, b in pairwise(words))
    assert max(words, key=lambda word: word.end_ms - word.start_ms).word == "1932."
    assert words[-1].end_ms <= len(samples) / 24
    pause = samples[words[-3].end_ms * 24 : words[-2].start_ms * 24]
    assert len(pause) > 2400
    assert all(samples[w.start_ms * 24 : w.end_ms * 24].std() > pause.std() for w in words)


def test_fused_and_expanded_words_keep_their_own_phonemes():
    sentence = list("ɒvðə twˈɛnti wˈʌn.")
    spans = word_spans(sentence, [list("ˈɒv"), list("ðˈə"), list("twˈɛnti wˈʌn.")])
    assert ["".join(sentence[a:b]) for a, b in spans] == ["ɒv", "ðə", "twˈɛnti wˈʌn"]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("## **Big** _news_ 🎉", "Big news"),
        ("\ufeff- [x] one\r\n* `two`\r\n> ~~three~~", "one two three"),
        ("See [the docs](https://a.b/c_(d)) or ![a cat](cat.png).", "See the docs or a cat."),
        ("```python\nsnake_case\n```", ""),
        ("| a | b |\n|---|:-:|\n| 1 | 2 |", "a, b 1, 2"),
        ("half a **bold", "half a bold"),
        ("2 * 3 is 6, -4 < 5, C# and #1", "2 × 3 is 6, -4 < 5, C# and #1"),
        ("a<br>b <b>c</b> if x<b and y>z", "a b c if x<b and y>z"),
        ("👨‍👩‍👧 🇫🇷 👍🏽 ❤️ ok\0\ud800", "ok"),
        ("𝐁𝐨𝐥𝐝 ｗｉｄｅ [[x]]", "Bold wide x"),
    ],
)
def test_marks_and_emoji_are_not_read(text, spoken):
    assert speakable(text) == spoken


async def test_marked_up_text_sounds_like_plain_text(speaker):
    marked, _ = await heard(speaker, "# **Well** done! 🎉")
    np.testing.assert_array_equal(marked, (await heard(speaker, "Well done!"))[0])
    assert [chunk async for chunk in speaker.speak(request("*** ..."), urgent())] == []


@pytest.mark.parametrize(
    ("text", "script"), [("你好。", "Han"), ("नमस्ते", "Devanagari"), ("Καλά", "Greek")]
)
async def test_another_script_is_refused_before_any_audio(speaker, text, script):
    with pytest.raises(Refused, match=f"{script} script"):
        await anext(speaker.speak(request(text), urgent()))


def test_scripts_follow_the_voices_language():
    assert not read("A naïve café, 5 µm, π r²", "en-us").left_out
    assert not read("Привет, Python", "ru").left_out
    with pytest.raises(Refused, match="Cyrillic"):
        read("Привет", "de")


async def test_text_that_expands_into_many_phonemes_is_drawn_in_bounded_pieces(
    speaker, monkeypatch
):
    draw, lengths = speaker._voice.draw, []
    monkeypatch.setattr(
        speaker._voice, "draw", lambda *args: lengths.append(len(args[0])) or draw(*args)
    )
    async with aclosing(speaker.speak(request("7%" * 5000), urgent())) as chunks:
        await anext(chunks)
    await asyncio.sleep(0.1)
    assert len(lengths) == 1  # and nothing more once the generator is closed
    assert lengths[0] <= 400


@pytest.mark.parametrize("piece", ["a.", "A .", "é.", "ａ．", "α."])
def test_endless_dotted_letters_do_not_crash_the_phonemizer(speaker, piece):
    child = speaker._phonemizer._child
    assert speaker._phonemizer.phonemize([speakable(piece * 250)])[0]
    assert speaker._phonemizer._child is child


async def test_a_dead_phonemizer_is_replaced(speaker):
    before, _ = await heard(speaker, "Still here.")
    speaker._phonemizer._child.kill()
    np.testing.assert_array_equal((await heard(speaker, "Still here."))[0], before)


def test_the_gpl_phonemizer_never_enters_the_servers_process():
    program = (
        "import sys; from tests.support.cascade import load_piper;"
        "load_piper(None).close(); sys.exit('piper' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_wrong_voice_is_a_setup_error(tmp_path):
    model = tmp_path / "voice.onnx"
    with pytest.raises(SetupError, match="neither a file nor a voice name"):
        load_piper(str(model))
    model.write_bytes(b"not a graph")
    with pytest.raises(SetupError, match=r"voice\.onnx\.json is missing"):
        load_piper(str(model))
    settings = registry.download(ModelOptions(DEFAULT_TTS)).with_suffix(".onnx.json")
    (tmp_path / "voice.onnx.json").write_bytes(settings.read_bytes())
    with pytest.raises(SetupError, match="not a Piper voice"):
        load_piper(str(model))


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\uff9e\u0316", "\u0f73"])
def test_a_run_of_combining_marks_is_cut_before_it_is_normalised(marks):
    """Normalising is quadratic in such a run, and holds the interpreter."""
    spoken = speakable(f"Hello{marks * 2000} there")
    assert len(spoken) < 100
    assert (spoken[:4], spoken[-6:]) == ("Hell", " there")


async def test_closing_does_not_wait_for_a_hung_phonemizer():
    model = await asyncio.to_thread(load_piper)
    speaker = model.text_to_speech
    hung = speaker._phonemizer._child
    hung.send_signal(signal.SIGSTOP)
    speaking = asyncio.create_task(heard(speaker, "Hello."))
    await asyncio.sleep(0.2)
    await asyncio.to_thread(model.close)
    with pytest.raises(RuntimeError, match="closed"):
        await speaking
    assert speaker._phonemizer._child is hung
