"""Text to speech with Kokoro-82M, streamed clause by clause. It runs on the CPU."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Capabilities, Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family, VoiceListing
from omni_duplex.models.kokoro.voices import VOICE_FILES, Voices
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

_NAME, _REPOSITORY = "kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX"
_GRAPH, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"
_MEMORY_PER_FILE_BYTE = 2  # with the phonemizer and a clause's activations


class KokoroFamily(Family):
    """A model is `kokoro`, a hub id, or a folder in the hub's layout."""

    needs_torch = False

    def matches_name(self, model: str) -> bool:
        folder = Path(model).expanduser()
        has_layout = (folder / _GRAPH).is_file() and (folder / "voices").is_dir()
        return has_layout or model in (_NAME, _REPOSITORY)

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "style_text_to_speech_2"

    def fetch(self, options: ModelOptions) -> Path:
        is_alias = options.model == _NAME and not Path(_NAME, _GRAPH).is_file()
        source = _REPOSITORY if is_alias else options.model
        return hub.fetch(source, [_GRAPH, _TOKENIZER, VOICE_FILES], options.revision)

    def list_voices(self, options: ModelOptions) -> VoiceListing:
        folder = self._checked(options)
        memory_bytes = _MEMORY_PER_FILE_BYTE * (folder / _GRAPH).stat().st_size
        return VoiceListing(Voices(folder).catalog, Capabilities(), memory_bytes)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        folder = self._checked(options)
        from omni_duplex.models.kokoro.tts import KokoroTts

        graph, tokenizer = folder / _GRAPH, hub.read_json(folder / _TOKENIZER)
        voices = Voices(folder)
        try:
            tts = KokoroTts(graph, tokenizer["model"]["vocab"], voices, resources.policy)
        except Exception as error:  # onnxruntime has its own kinds
            raise SetupError(f"{folder} is not a Kokoro that can be run: {error!r}") from error
        resources.on_close(tts.close)
        return Facets(text_to_speech=tts)

    def _checked(self, options: ModelOptions) -> Path:
        if find_spec("piper") is None:
            raise SetupError(
                "Kokoro needs the phonemizer of an extra. "
                "Install it with: pip install 'omni-duplex[cascade]'"
            )
        folder = self.fetch(options)
        for name in _GRAPH, _TOKENIZER:
            hub.require(folder / name)
        return folder
