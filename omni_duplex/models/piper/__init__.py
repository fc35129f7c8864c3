"""Text to speech with a Piper voice, streamed from inside each sentence. It runs on the CPU."""

import re
from importlib.util import find_spec
from pathlib import Path

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

_VOICES_REPOSITORY = "rhasspy/piper-voices"
_HUB_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(x_low|low|medium|high)")


class PiperFamily(Family):
    """A model is a voice's name on the hub, or the path of its .onnx file."""

    needs_torch = False

    def matches_name(self, model: str) -> bool:
        is_file = model.endswith(".onnx") or Path(model).expanduser().is_file()
        return is_file or _HUB_NAME.fullmatch(model) is not None

    def fetch(self, options: ModelOptions) -> Path:
        voice = options.model
        if (path := Path(voice).expanduser()).is_file():
            if options.revision:
                raise SetupError(f"--revision chooses a version on the hub, but {path} is a file.")
            return path
        if not (name := _HUB_NAME.fullmatch(voice)):
            raise SetupError(f"{voice} is neither a file nor a voice name like en_US-john-medium.")
        locale, language, speaker, quality = name.groups()
        file = f"{language}/{locale}/{speaker}/{quality}/{voice}.onnx"
        path = hub.fetch(_VOICES_REPOSITORY, [file, f"{file}.json"], options.revision) / file
        if not path.is_file():
            raise SetupError(f"{_VOICES_REPOSITORY} has no voice named {voice}.")
        return path

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        if only not in (None, "text_to_speech"):
            return Facets()
        if missing := [name for name in ("onnx", "piper") if find_spec(name) is None]:
            raise SetupError(
                f"Piper voices need an extra (missing: {', '.join(missing)}). "
                "Install it with: pip install 'omni-duplex[cascade]'"
            )
        from omni_duplex.models.piper.tts import PiperTts

        model = self.fetch(options)
        config = model.with_name(f"{model.name}.json")
        if not config.is_file():
            raise SetupError(
                f"A Piper voice needs its settings beside it, but {config} is missing."
            )
        try:
            voice = PiperTts(model, config, resources.policy)
        except Exception as error:  # protobuf, onnxruntime and json each have their own kinds
            raise SetupError(f"{model} is not a Piper voice that can be run: {error!r}") from error
        resources.on_close(voice.close)
        return Facets(text_to_speech=voice)
