"""Smart Turn: whether a speaker who has paused sounds finished."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from omni_duplex.core.errors import SetupError
from omni_duplex.core.pcm import Samples
from omni_duplex.engine import hub
from omni_duplex.engine.workers import usable_cores

RATE_HZ = 16_000
WINDOW_SAMPLES = 8 * RATE_HZ
_HUB_FILE = "smart-turn-v3.2-cpu.onnx"
_MAX_THREADS = 4


def fetch_turn_model(name: str) -> Path:
    """From an ONNX file's path, or a folder or hub id that holds the authors' file."""
    if name.endswith(".onnx"):
        return hub.require(Path(name).expanduser())
    return hub.require(hub.fetch(name, [_HUB_FILE]) / _HUB_FILE)


class TurnModel:
    """Each stream asks once at a time, so admission bounds the queue."""

    def __init__(self, path: Path) -> None:
        from transformers import WhisperFeatureExtractor  # seconds to import

        self._extract = WhisperFeatureExtractor(chunk_length=WINDOW_SAMPLES // RATE_HZ)  # type: ignore[no-untyped-call]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._network = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            self._is_finished(np.zeros(1, np.float32))
        except Exception as error:  # onnxruntime's have no common class
            raise SetupError(f"{path} is not a Smart Turn v3 model: {error}") from error
        threads = min(max(usable_cores() // 2, 1), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "turn-model")

    def ask(self, samples: Samples) -> asyncio.Future[bool]:
        """About the end of a turn, its pause included. Cancelled in the queue, it never runs."""
        return asyncio.get_running_loop().run_in_executor(self._threads, self._is_finished, samples)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _is_finished(self, samples: Samples) -> bool:
        last = samples[-WINDOW_SAMPLES:]
        window = np.pad(last, (WINDOW_SAMPLES - len(last), 0))
        inputs = self._extract(window, sampling_rate=RATE_HZ, do_normalize=True)  # [1, 80, 800]
        (probability,) = self._network.run(None, {"input_features": inputs["input_features"]})
        return bool(probability.item() > 0.5)
