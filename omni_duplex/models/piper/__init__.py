"""Text to speech with a Piper voice, streamed from inside each sentence. It runs on the CPU."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Capabilities, Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family, VoiceListing
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.voice_catalog import VoiceCatalog
from omni_duplex.runtime.resources import Resources

_VOICES_REPOSITORY = "rhasspy/piper-voices"
_HUB_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(x_low|low|medium|high)")
_MEMORY_PER_FILE_BYTE = 4  # with the phonemizer, and the copies that cutting the graph leaves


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

    def list_voices(self, options: ModelOptions) -> VoiceListing:
        return _listing(self._checked(options))

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        if only not in (None, "text_to_speech"):
            return Facets()
        model = self._checked(options)
        from omni_duplex.models.piper.tts import PiperTts

        listing = _listing(model)
        try:
            voice = PiperTts(model, _config_of(model), listing, resources.policy)
        except Exception as error:  # protobuf and onnxruntime each have their own kinds
            raise SetupError(f"{model} is not a Piper voice that can be run: {error!r}") from error
        resources.on_close(voice.close)
        return Facets(text_to_speech=voice)

    def _checked(self, options: ModelOptions) -> Path:
        if missing := [name for name in ("onnx", "piper") if find_spec(name) is None]:
            raise SetupError(
                f"Piper voices need an extra (missing: {', '.join(missing)}). "
                "Install it with: pip install 'omni-duplex[cascade]'"
            )
        model = self.fetch(options)
        if not (config := _config_of(model)).is_file():
            raise SetupError(
                f"A Piper voice needs its settings beside it, but {config} is missing."
            )
        return model


def _config_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def _listing(model: Path) -> VoiceListing:
    """The voice's name, or its speakers' names if it has several."""
    try:
        settings = json.loads(_config_of(model).read_bytes())
        # A voice trained at home may state only espeak-ng's name, which is a BCP-47 tag too.
        locale = settings.get("language", {}).get("code", settings["espeak"]["voice"])
        names = settings.get("speaker_id_map") or [model.stem]
        catalog = VoiceCatalog(dict.fromkeys(names, locale.replace("_", "-")))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{model} is not a Piper voice that can be run: {error!r}") from error
    memory_bytes = _MEMORY_PER_FILE_BYTE * model.stat().st_size
    return VoiceListing(catalog, Capabilities(times_words=True), memory_bytes)
