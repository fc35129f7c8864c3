"""Reads benchmark case files, in the layout of vllm-omni's, and turns them into commands."""

import itertools
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest

from tests.support.marks import hardware_marks

SHIPPED = sorted((Path(__file__).parent / "cases").glob("*.json"))

_BENCHMARKS = ("seed-tts", "duplex", "frames", "speech")
_RENAMED = {"seed_tts_locale": "locale", "seed_tts_turns_per_session": "turns_per_session"}
_NOT_OPTIONS = {
    "baseline",  # the figures of another server
    "dataset_name",
    "endpoint",  # follows from the backend
    "expected_duplex_audio_turns_per_session",  # checked against the result
    "no_oversample",  # targets are never repeated
    "percentile-metrics",  # all are reported
    "trust_remote_code",  # there is none
}
_IN_STEP = ("num_prompts", "max_concurrency", "num_warmups")
_ENDPOINTS = {"openai-realtime-tts": "/v1/realtime", "openai-audio-speech": "/v1/audio/speech"}
_OPTIONS_BY_VARIABLE = {
    "SEED_TTS_DATASET_PATH": "dataset_path",  # vllm-omni's cases name a hub repository
    "SEED_TTS_HF_WHISPER_MODEL": "whisper_model",
    "SEED_TTS_EVAL_DEVICE": "eval_device",
    "SEED_TTS_WER_SAVE_AUDIO_DIR": "save_audio_dir",
}


@dataclass(frozen=True)
class Case:
    name: str
    marks: list
    serve_words: list
    benchmarks: list  # of parameters, with sweeps expanded


def read_cases(path):
    try:
        return [_case(entry) for entry in json.loads(Path(path).read_bytes())]
    except KeyError as missing:
        raise pytest.UsageError(f"{path}: a case lacks the key {missing}") from missing
    except (OSError, ValueError, TypeError) as fault:
        raise pytest.UsageError(f"{path}: {fault}") from fault


def _case(entry):
    name, server = entry["test_name"], entry["server_params"]
    names = [mark for mark in entry["mark"] if isinstance(mark, str)]
    hardware = [mark["hardware_marks"] for mark in entry["mark"] if not isinstance(mark, str)]
    if len(hardware) + ("cpu" in names) != 1:
        raise ValueError(f'{name}: mark needs exactly one hardware_marks object, or "cpu"')
    benchmarks = [each for swept in entry["benchmark_params"] for each in _sweep(swept)]
    if not benchmarks:
        raise ValueError(f"{name}: benchmark_params holds no benchmark")
    if other := {each.get("dataset_name") for each in benchmarks} - {*_BENCHMARKS, None}:
        raise ValueError(
            f"{name}: omni-duplex has no {min(other)} benchmark. "
            "Run vllm-omni's `vllm bench serve` against `omni-duplex serve`."
        )
    marks = [getattr(pytest.mark, each) for each in names]
    marks += hardware_marks(**hardware[0]) if hardware else []
    words = _without_foreign_deploy_file(server.get("extra_cli_args", []))
    return Case(name, marks, [server["model"], *words], benchmarks)


def _without_foreign_deploy_file(words):
    for at, (flag, path) in enumerate(itertools.pairwise(words)):
        if flag == "--deploy-config" and "vllm_omni/deploy/" in path:
            warnings.warn(f"{path} lays out vllm-omni's stages, so it is left out.", stacklevel=1)
            return words[:at] + words[at + 2 :]
    return words


def _sweep(parameters):
    """Lists are crossed, except that those of `_IN_STEP` go together if they are equally long."""
    lists = {k: v if isinstance(v, list) else [v] for k, v in parameters.items()}
    paired = [name for name in _IN_STEP if len(lists.get(name, ())) > 1]
    in_step = len({len(lists[name]) for name in paired}) == 1
    for indexes in itertools.product(*(range(len(each)) for each in lists.values())):
        chosen = dict(zip(lists, indexes, strict=True))
        if not in_step or len({chosen[name] for name in paired}) == 1:
            yield {name: lists[name][index] for name, index in chosen.items()}


def bench_words(parameters, environment=os.environ):
    """The words after `omni-duplex bench`. A key is the option of the same name."""
    benchmark = parameters["dataset_name"]
    options = {_RENAMED.get(k, k): v for k, v in parameters.items() if k not in _NOT_OPTIONS}
    if benchmark == "seed-tts":
        endpoint = _ENDPOINTS[options.get("backend", "openai-realtime-tts")]
        if parameters.get("endpoint", endpoint) != endpoint:
            raise ValueError(f"This backend's endpoint is {endpoint}.")
        options |= {
            o: environment[v] for v, o in _OPTIONS_BY_VARIABLE.items() if environment.get(v)
        }
        if environment.get("SEED_TTS_WER_EVAL") == "0":
            options["no_wer"] = True
        try:
            options["dataset_path"] = Template(options["dataset_path"]).substitute(environment)
        except KeyError as unset:
            raise ValueError(f"Set {unset} to the data set's folder.") from unset
    words = [benchmark]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words += [flag] * value
        else:
            words += [flag, value if isinstance(value, str) else json.dumps(value)]
    return words
