"""Kokoro's ONNX graph: phonemes to samples at 24 kHz. It draws no random numbers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from omni_duplex.core.pcm import Samples


class Network:
    """Holds no state between calls, so threads share it."""

    def __init__(self, graph: Path, vocabulary: Mapping[str, int], threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads must leave their cores to the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it keeps a plan for every length it has seen
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._ids = vocabulary

    def known(self, phonemes: str) -> str:
        """Without espeak-ng's finer marks, which the model was trained without."""
        return "".join(each for each in phonemes if each in self._ids)

    def render(
        self, phonemes: str, style: NDArray[np.float32], run: onnxruntime.RunOptions
    ) -> Samples:
        inputs = {
            "input_ids": np.array([[0, *(self._ids[each] for each in phonemes), 0]], np.int64),
            "style": style,
            # It rounds each phoneme to frames of 25 ms, so other speeds come out up to 10% off.
            "speed": np.ones(1, np.float32),
        }
        samples: Samples = self._session.run(None, inputs, run)[0].ravel()
        return samples
