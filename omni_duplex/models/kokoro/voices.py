"""A checkpoint's voices. The first letter of a name is its language, and its file is its style."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omni_duplex.core.errors import SetupError
from omni_duplex.models.voice_catalog import VoiceCatalog

logger = logging.getLogger(__name__)

_LANGUAGES = {"a": "en-US", "b": "en-GB", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-BR"}
_UNSERVED = {
    f"{letter}{sex}_": f"Kokoro's {language} voices need the phonemes of its authors' misaki, "
    "which espeak-ng cannot give"
    for letter, language in (("j", "Japanese"), ("z", "Chinese"))
    for sex in "fm"
}
VOICE_FILES = f"voices/[{''.join(_LANGUAGES)}][fm]_*.bin"
_DEFAULT = "af_heart"
_STYLES_SHAPE = (510, 1, 256)  # a style for each count of phonemes that the model takes
_FILE_BYTES = 4 * int(np.prod(_STYLES_SHAPE))


class Voices:
    def __init__(self, checkpoint: Path) -> None:
        paths = sorted(checkpoint.glob(VOICE_FILES), key=lambda path: (path.stem != _DEFAULT, path))
        if not paths:
            raise SetupError(
                f"{checkpoint} has no voice that can be served. Kokoro needs its voices folder, "
                f"with files such as voices/{_DEFAULT}.bin."
            )
        for path in checkpoint.glob("voices/*.bin"):
            if path not in paths and not path.stem.startswith(tuple(_UNSERVED)):
                logger.warning("%s is not served: only %s tell a language.", path, VOICE_FILES)
        for path in paths:
            if not path.is_file() or path.stat().st_size != _FILE_BYTES:
                raise SetupError(f"{path} is not a Kokoro voice, which has {_FILE_BYTES} bytes.")
        self.languages = {path.stem: _LANGUAGES[path.stem[0]] for path in paths}  # default first
        self.catalog = VoiceCatalog(self.languages, _UNSERVED)
        self._paths = {path.stem: path for path in paths}
        self._styles: dict[str, NDArray[np.float32]] = {}

    def resolve(self, name: str | None) -> str:
        """The voice's name, or the default's for None. Any other is `Refused` with the reason."""
        if not name or name in self.languages:
            return name or next(iter(self.languages))
        raise self.catalog.refusal(name)

    def style(self, name: str, phoneme_count: int) -> NDArray[np.float32]:
        """[1, 256]. It blocks when a voice is first used."""
        if name not in self._styles:
            self._styles[name] = np.fromfile(self._paths[name], "<f4").reshape(_STYLES_SHAPE)
        style: NDArray[np.float32] = self._styles[name][phoneme_count - 1]
        return style
