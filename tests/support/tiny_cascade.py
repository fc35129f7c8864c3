"""The whole cascade with random weights, which needs no download."""

import json
import shutil

from tests.support.whisper import FIXTURES, layout


def tiny_parts(folder):
    """Whisper, a chat model and Qwen3-TTS, by the names of their flags."""
    (stt := folder / "whisper").mkdir()
    (stt / "config.json").write_text(json.dumps(layout(64, 1, 1)))
    llm = shutil.copytree(FIXTURES / "qwen3-8b-layout", folder / "llm")
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = json.loads((llm / "config.json").read_text()) | sizes
    (llm / "config.json").write_text(json.dumps(config))
    return {"stt": str(stt), "llm": str(llm), "tts": str(FIXTURES / "qwen3-tts-tiny/custom-voice")}
