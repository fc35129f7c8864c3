import json
import subprocess
import sys

import pytest

from tests.bench.case_files import SHIPPED, bench_words, read_cases
from tests.bench.commands import parse

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ACCURACY = next(path for path in SHIPPED if path.stem == "minicpmo_accuracy")
DATA = {"SEED_TTS_DATASET_PATH": "data"}


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_benchmark_is_a_valid_command(path):
    benchmarks = [each for case in read_cases(path) for each in case.benchmarks]
    assert benchmarks
    assert all(parse(*bench_words(each, DATA)).run for each in benchmarks)


def test_the_accuracy_case_reads_128_unshuffled_targets():
    ((parameters,),) = (case.benchmarks for case in read_cases(ACCURACY))
    arguments = parse(*bench_words(parameters, DATA | {"SEED_TTS_EVAL_DEVICE": "cuda:0"}))
    assert arguments.num_prompts * arguments.turns_per_session == 128
    assert (arguments.disable_shuffle, arguments.no_wer, arguments.max_wer) == (True, False, 0.05)
    assert (arguments.dataset_path.name, arguments.eval_device) == ("data", "cuda:0")
    assert arguments.extra_body == {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
    with pytest.raises(ValueError, match="Set 'SEED_TTS_DATASET_PATH'"):
        bench_words(parameters, {})


def changed_case(tmp_path, **changes):
    (case,) = json.loads(ACCURACY.read_bytes())
    (tmp_path / "case.json").write_text(json.dumps([case | changes]), encoding="utf-8-sig")
    return tmp_path / "case.json"


def test_lists_are_swept(tmp_path):
    (case,) = read_cases(changed_case(tmp_path, benchmark_params=[{"a": [1, 2], "b": [3], "c": 4}]))
    assert case.benchmarks == [{"a": 1, "b": 3, "c": 4}, {"a": 2, "b": 3, "c": 4}]


def test_a_case_written_for_vllm_omni_becomes_our_commands(tmp_path):
    words = ["--deploy-config", "vllm_omni/deploy/minicpmo_4_5.yaml", "--trust-remote-code"]
    benchmark = {
        "dataset_name": "seed-tts",
        "dataset_path": "someone/seed-tts-eval",
        "num_prompts": [4, 8],
        "max_concurrency": [1, 2],
        "baseline": {"H100": {"mean_audio_rtf": [0.5, 0.6]}},
    }
    server = {"model": "some/model", "extra_cli_args": words}
    with pytest.warns(UserWarning, match="vllm-omni's stages"):
        (case,) = read_cases(
            changed_case(tmp_path, server_params=server, benchmark_params=[benchmark])
        )
    assert case.serve_words == ["some/model", "--trust-remote-code"]
    runs = [parse(*bench_words(each, DATA)) for each in case.benchmarks]
    assert [(run.num_prompts, run.max_concurrency) for run in runs] == [(4, 1), (8, 2)]
    assert runs[0].dataset_path.name == "data"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mark": ["full_model"]}, "exactly one hardware_marks"),
        ({"server_params": {}}, "lacks the key 'model'"),
        ({"benchmark_params": []}, "no benchmark"),
        ({"benchmark_params": [{"dataset_name": "omniinteract"}]}, "no omniinteract benchmark"),
    ],
)
def test_a_bad_case_is_explained(tmp_path, changes, message):
    with pytest.raises(pytest.UsageError, match=message):
        read_cases(changed_case(tmp_path, **changes))


def test_the_nightly_expression_selects_the_chosen_files_case(tmp_path, pytestconfig):
    path = changed_case(tmp_path, test_name="chosen")
    options = [f"--test-config-file={path}", "-m", "H100 and B200 and cards_1", "--collect-only"]
    command = [sys.executable, "-m", "pytest", "-q", "tests/bench/test_cases.py", *options]
    listed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert [line for line in listed.splitlines() if "::" in line] == [
        "tests/bench/test_cases.py::test_benchmark[chosen]"
    ]
