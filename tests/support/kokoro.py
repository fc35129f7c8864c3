"""Kokoro's real network, with voices of the test's own."""

import numpy as np

from omni_duplex.engine import hub

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
FILES = ["config.json", "tokenizer.json", "onnx/model.onnx"]


def checkpoint(folder, made_up_voices=()):
    """A folder in the hub's layout. A made-up voice's style is all zeros."""
    source = hub.fetch(REPOSITORY, FILES)
    (folder / "onnx").mkdir(parents=True)
    for name in FILES:
        (folder / name).symlink_to(source / name)
    for name in made_up_voices:
        (folder / "voices").mkdir(exist_ok=True)
        np.zeros((510, 256), np.float32).tofile(folder / "voices" / f"{name}.bin")
    return folder
