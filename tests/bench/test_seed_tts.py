import json
import shutil
import wave
from pathlib import Path

import pytest

from omni_duplex.bench.results import BenchError
from omni_duplex.bench.seed_tts import command, score
from omni_duplex.bench.seed_tts.backends import HTTP, REALTIME, Take
from omni_duplex.bench.seed_tts.dataset import Row, make_groups, read_rows
from omni_duplex.bench.seed_tts.judge import word_errors
from tests.bench.commands import bench, measure
from tests.bench.unit_model import UnitModel
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FIXTURE = Path(__file__).parents[1] / "fixtures" / "seed-tts" / "en"
CLEAN = "a|Hello.|wavs/v.wav|It’s a café.\nb|Hello.|wavs/v.wav|Good night.\n"


@pytest.fixture
def meta(tmp_path):
    (tmp_path / "en" / "wavs").mkdir(parents=True)
    shutil.copy(FIXTURE / "prompt-wavs" / "forecast.wav", tmp_path / "en" / "wavs" / "v.wav")
    return tmp_path / "en" / "meta.lst"


def write_targets(meta, *texts):
    meta.write_text("".join(f"../{i}|Hi.|wavs/v.wav|{text}\n" for i, text in enumerate(texts)))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "# a comment\n\n" + CLEAN.replace("|", " | ") + "|||\n",
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\n", "|wavs/human.wav\n"),
    ],
)
def test_meta_lst_reads_the_same_however_it_was_saved(meta, text):
    meta.write_bytes(text.encode())
    wav = meta.parent / "wavs" / "v.wav"
    rows = [Row("a", "Hello.", wav, "It’s a café."), Row("b", "Hello.", wav, "Good night.")]
    assert read_rows(meta) == (rows, [])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("|", "\t").encode(), "no usable line: line 1"),
        (CLEAN.replace("Good", "Good|").encode(), "line 2: it has 5 fields"),
        (CLEAN.replace("b|", "a|").encode(), "line 2: the id 'a'"),
    ],
)
def test_an_ambiguous_meta_lst_is_refused(meta, data, message):
    meta.write_bytes(data)
    with pytest.raises(BenchError, match=message):
        read_rows(meta)


def test_skipped_lines_are_named(meta):
    meta.write_text(CLEAN + "c|short\nd|Hi.|wavs/gone.wav|Text.\n", encoding="utf-8")
    rows, (short, missing) = read_rows(meta)
    assert len(rows) == 2
    assert "line 3" in short
    assert "line 4 names 'wavs/gone.wav'" in missing


def test_a_group_shares_its_first_reference_and_no_target_repeats():
    rows = [Row(str(i), f"said {i}", Path(f"{i}.wav"), f"text {i}") for i in range(9)]
    first, second = make_groups(rows, 4, 2, None)
    assert [row.text for row in first + second] == [f"text {i}" for i in range(8)]
    assert {(row.reference_text, row.reference_wav.name) for row in second} == {("said 4", "4.wav")}
    assert make_groups(rows, 4, 2, 1) == make_groups(rows, 4, 2, 1) != [first, second]
    with pytest.raises(BenchError, match="need 12 targets, but the data has 9"):
        make_groups(rows, 4, 3, None)


@pytest.mark.parametrize(
    ("text", "transcript", "locale", "wer"),
    [
        ("Well, “hello” there!", "well hello there", "en", 0),
        ("A well-known fact.", "a wellknown fact", "en", 0),
        ("A well-known fact.", "a well known fact", "en", 2 / 3),
        ("We're here", "were here", "en", 0.5),
        ("Two cats", "2 cats", "en", 0.5),
        ("Yes", "yes yes yes yes", "en", 3),
        ("今天天气很好。", "今天天氣 很好", "zh", 0),
        ("你好，世界", "你好世间", "zh", 0.25),
    ],
)
def test_word_error_rate(text, transcript, locale, wer):
    assert word_errors(text, transcript, locale)["wer"] == pytest.approx(wer)


def test_timings_follow_their_definitions():
    row = Row("a", "", Path(), "text")
    two_seconds = bytearray(b"\x00\x20" * 48_000)
    quick = Take(row, two_seconds, [0.1, 0.3, 0.7], [0.2, 1.0], output_tokens=7)
    slow = Take(row, two_seconds, [0.1], [0.4, 3.0])
    groups = [score.Group([quick, quick, slow, slow], 9), score.Group([Take(row), quick], 50)]
    rows = [score.target_row(take, i) for i, group in enumerate(groups) for take in group.takes]
    means = {name: each["mean"] for name, each in score.timings(groups, rows).items()}
    assert means == {
        "ttft_ms": 100,
        "tpot_ms": 100,
        "itl_ms": 300,
        "e2el_ms": 9000,
        "audio_ttfp_ms": 280,
        "audio_rtf": 0.75,  # of the groups' 1.0 and 0.5
        "audio_duration_s": 2,
    }


@pytest.fixture
def judge_hears(monkeypatch):
    """A judge that hears the given transcripts in turn."""

    def install(*transcripts):
        remaining = iter(transcripts)
        monkeypatch.setattr(command.Judge, "__init__", lambda *_: None)
        monkeypatch.setattr(command.Judge, "transcribe", lambda *_: next(remaining))

    return install


def run_on(model, meta, output, *options):
    with serve(model) as served:
        data = ("--dataset-path", meta.parents[1], "--disable-shuffle")
        return measure("seed-tts", served.url, meta.parent / output, *data, *options)


def test_failed_and_silent_targets_count_as_one(meta, judge_hears):
    write_targets(meta, "one two three four", "fail now", "mute now", "too faint", "good")
    judge_hears("one two three five", "...", "Good.")
    model = UnitModel()
    status, result = run_on(model, meta, "a.json", "--save-audio-dir", meta.parent / "out")

    assert status == 1
    assert [row["wer"] for row in result["targets"]] == [0.25, 1, 1, 1, 0]
    assert "on purpose" in result["targets"][1]["error"]
    done, wer = result["completion"], result["accuracy"]
    assert (done["spoken"], done["failed"], done["silent"], done["passed"]) == (3, 1, 1, False)
    assert (wer["mean_wer"], wer["mean_wer_of_heard"]) == (0.65, 0.125)
    assert wer["empty_transcripts"] == 1
    assert len(model.opened) == 2 + 5  # warm-ups, then a session for each target
    assert all(each.settings.voice.reference for each in model.opened)
    assert len(list((meta.parent / "out").iterdir())) == 4
    with wave.open(str(meta.parent / "out" / result["targets"][0]["wav"])) as saved:
        assert (saved.getframerate(), saved.getnframes()) == (24_000, 12_000)


@pytest.mark.parametrize("backend", [REALTIME, HTTP])
def test_verdicts_are_separate_and_results_compare(meta, judge_hears, backend, capsys):
    write_targets(meta, "red", "green", "blue")
    options = ("--backend", backend, "--num-warmups", 0)
    judge_hears("red", "green", "blue", "red", "grin", "blue")
    good_status, _ = run_on(UnitModel(), meta, "good.json", *options)
    bad_status, bad = run_on(UnitModel(), meta, "bad.json", *options)
    assert (good_status, bad_status) == (0, 1)
    assert (bad["completion"]["passed"], bad["accuracy"]["passed"]) == (True, False)

    assert bench("compare", meta.parent / "good.json", meta.parent / "bad.json") == 0
    assert "0 improved, 2 unchanged, 1 worsened" in capsys.readouterr().out
    assert bench("compare", meta.parent / "bad.json", meta.parent / "good.json") == 0
    assert "1 improved, 2 unchanged, 0 worsened" in capsys.readouterr().out


def test_a_full_server_is_tried_again(meta):
    write_targets(meta, "red", "green")
    options = ("--turns-per-session", 1, "--max-concurrency", 2, "--num-warmups", 0, "--no-wer")
    status, result = run_on(UnitModel(max_sessions=1, delay_s=0.2), meta, "a.json", *options)
    assert (status, result["completion"]["spoken"], result["accuracy"]) == (0, 2, None)


def test_sampling_options_reach_the_model(meta):
    write_targets(meta, "red")
    model = UnitModel()
    body = json.dumps({"temperature": 0.7, "top_p": 0.8, "top_k": 20})
    run_on(model, meta, "a.json", "--extra-body", body, "--num-warmups", 0, "--no-wer")
    sampling = model.opened[0].settings.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.7, 0.8, 20)


def test_a_result_of_another_version_is_refused(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"benchmark": "seed-tts", "version": 2}')
    assert bench("compare", tmp_path / "a.json", tmp_path / "a.json") == 2
    assert "has version 2" in capsys.readouterr().err
