"""Reads benchmark case files, in the layout of vllm-omni's, and turns them into commands."""

import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest

from tests.support.marks import hardware_marks

SHIPPED = sorted((Path(__file__).parent / "cases").glob("*.json"))

_RENAMED = {"seed_tts_locale": "locale", "seed_tts_turns_per_session": "turns_per_session"}
_NOT_OPTIONS = {
    "dataset_name",
    "endpoint",  # follows from the backend
    "expected_duplex_audio_turns_per_session",  # checked against the result
    "no_oversample",  # targets are never repeated
    "percentile-metrics",  # all are reported
    "trust_remote_code",  # there is none
}
_ENDPOINTS = {"openai-realtime-tts": "/v1/realtime", "openai-audio-speech": "/v1/audio/speech"}
_OPTIONS_BY_VARIABLE = {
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
    marks = [getattr(pytest.mark, each) for each in names]
    marks += hardware_marks(**hardware[0]) if hardware else []
    benchmarks = [each for swept in entry["benchmark_params"] for each in _sweep(swept)]
    if not benchmarks:
        raise ValueError(f"{name}: benchmark_params holds no benchmark")
    return Case(name, marks, [server["model"], *server.get("extra_cli_args", [])], benchmarks)


def _sweep(parameters):
    choices = [value if isinstance(value, list) else [value] for value in parameters.values()]
    return [dict(zip(parameters, values, strict=True)) for values in itertools.product(*choices)]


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
