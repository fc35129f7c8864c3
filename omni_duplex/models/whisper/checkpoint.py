"""Loads a Whisper checkpoint, and names what an incomplete one lacks.

transformers alone would make up missing tensors, and an empty vocabulary for a missing tokenizer.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import read_json, require
from omni_duplex.engine.weights import open_safetensors

_library: Any = transformers


@dataclass(frozen=True)
class WhisperCheckpoint:
    model: Any
    feature_extractor: Any
    tokenizer: Any
    generation_config: dict[str, Any]


def load_checkpoint(folder: Path, dummy: bool) -> WhisperCheckpoint:
    try:
        return WhisperCheckpoint(
            feature_extractor=_library.WhisperFeatureExtractor.from_pretrained(folder),
            tokenizer=_load_tokenizer(folder),
            generation_config=read_json(folder / "generation_config.json"),
            model=_load_model(folder, dummy),
        )
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise SetupError(f"{folder} is not a usable Whisper checkpoint: {error}") from error


def _load_tokenizer(folder: Path) -> Any:
    if not (folder / "vocab.json").exists():
        require(folder / "tokenizer.json")
    for pattern in ("*token*.json", "vocab.json"):
        for path in folder.glob(pattern):
            read_json(path)  # the library's own error would not name the file
    tokenizer = _library.AutoTokenizer.from_pretrained(folder)
    if "<|notimestamps|>" not in tokenizer.get_vocab():
        raise ValueError("its tokenizer.json is missing, or lacks Whisper's control tokens")
    return tokenizer


def _load_model(folder: Path, dummy: bool) -> Any:
    kind = _library.WhisperForConditionalGeneration
    if dummy:
        return kind(_library.AutoConfig.from_pretrained(folder))
    open_safetensors(folder)  # names a shard that is missing or cut short
    model, report = kind.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
    )
    matrices = {name: each for name, each in model.named_parameters() if each.ndim > 1}
    faults = {
        "missing": report["missing_keys"],
        "not of the shape in config.json": [name for name, *_ in report["mismatched_keys"]],
        # Some downloaders give a file its full size first.
        "all zeros": [name for name, matrix in matrices.items() if not matrix.any()],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(f"{len(names)} of its tensors are {fault}, such as {min(names)}")
    return model
