from importlib.resources import files

import numpy as np
import pytest

from omni_duplex.bench.clips import read_clip
from omni_duplex.bench.seed_tts.judge import Judge, words

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]


def test_the_judge_listens_past_thirty_seconds():
    speech = read_clip(files("omni_duplex.bench") / "data" / "speech.flac")
    judge = Judge("openai/whisper-base", "cpu", "en")
    assert words(judge.transcribe(speech), "en")[-3:] == ["easier", "to", "drive"]
    assert words(judge.transcribe(np.tile(speech, 3)), "en").count("drive") == 3
