"""Whisper as the judge, and word error rates by Seed-TTS's rules.

It runs through transformers, so the score does not depend on the server's own Whisper code.
"""

import string
import unicodedata
from importlib.util import find_spec
from typing import Any

from omni_duplex.bench.clips import CLIP_RATE_HZ
from omni_duplex.bench.results import BenchError
from omni_duplex.core.pcm import Samples

_WINDOW_SAMPLES = 30 * CLIP_RATE_HZ


def require_packages(locale: str) -> None:
    for package in ("jiwer", "opencc") if locale == "zh" else ("jiwer",):
        if not find_spec(package):
            raise BenchError(f"Scoring needs {package}: pip install 'omni-duplex[bench]'")


def words(text: str, locale: str) -> list[str]:
    """Punctuation is deleted, so hyphenated words fuse. Numbers stay as they were written."""
    kept = "".join(
        character
        for character in text
        if character == "'"
        or not (character in string.punctuation or unicodedata.category(character)[0] == "P")
    )
    if locale == "en":
        return kept.lower().split()
    from opencc import OpenCC

    return list("".join(OpenCC("t2s").convert(kept).split()))


def word_errors(text: str, transcript: str, locale: str) -> dict[str, float]:
    """Uncapped: insertions can take `wer` above 1."""
    import jiwer

    counts = jiwer.process_words(" ".join(words(text, locale)), " ".join(words(transcript, locale)))
    return {
        "wer": counts.wer,
        "substitutions": counts.substitutions,
        "deletions": counts.deletions,
        "insertions": counts.insertions,
    }


class Judge:
    def __init__(self, name: str, device: str, locale: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._locale = locale
        try:
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(name)
            self._model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
                name, dtype=torch.float32
            )
            self._model.to(device)
        # A torch that was built without the device fails an assertion.
        except (OSError, ValueError, RuntimeError, AssertionError) as failure:
            raise BenchError(f"Cannot load the judge {name} on {device}: {failure}") from failure

    def transcribe(self, samples: Samples) -> str:
        """16 kHz audio of any length: runaway speech is transcribed whole, so its errors count."""
        is_long = len(samples) > _WINDOW_SAMPLES
        inputs = self._processor(
            samples,
            sampling_rate=CLIP_RATE_HZ,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if is_long else "max_length",
        ).to(self._model.device)
        tokens = self._model.generate(
            **inputs, language=self._locale, task="transcribe", return_timestamps=is_long
        )
        return str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()
