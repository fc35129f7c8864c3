"""The default model: voice detection, speech to text, a chat model and text to speech, streaming.

The first and the last can be any model that has the facet.
"""

from pathlib import Path

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models import registry
from omni_duplex.models.cascade.options import (
    DEFAULT_TTS,
    CascadeLoadOptions,
    SessionOptions,
    llm_files,
)
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.options import CASCADE, ModelOptions
from omni_duplex.platforms.torch_import import import_torch
from omni_duplex.runtime.resources import Resources


class CascadeFamily(Family):
    needs_torch = False  # its voice alone may not
    load_options = CascadeLoadOptions
    session_options = SessionOptions

    def matches_name(self, model: str) -> bool:
        return model == CASCADE

    def fetch(self, options: ModelOptions) -> Path:
        own = _own_options(options)
        last = registry.download(registry.part_options(options, own.speech_to_text))
        if not options.tts:  # the registry fetches the voices that are named
            last = registry.download(registry.part_options(options, DEFAULT_TTS))
        return last if own.llm_url else hub.fetch(own.local_llm, llm_files(options))

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        own = _own_options(options)
        if only == "speech_to_text":
            return registry.load_part(options, own.speech_to_text, only, resources)
        tts = registry.load_voices(options, options.tts_models or [DEFAULT_TTS], resources)
        if only == "text_to_speech":
            return Facets(text_to_speech=tts)
        import_torch()
        from omni_duplex.models.cascade.model import Cascade

        ear = registry.load_part(options, own.speech_to_text, "speech_to_text", resources)
        assert ear.speech_to_text
        cascade = Cascade(options, resources, ear.speech_to_text, tts)
        return Facets(cascade, tts, ear.speech_to_text)


def _own_options(options: ModelOptions) -> CascadeLoadOptions:
    if options.revision:
        raise SetupError(
            "The cascade is several checkpoints, so it has no --revision. Download each part "
            "at its revision, and name the folders with --stt, --llm and --tts."
        )
    own = CascadeLoadOptions.of(options)
    if own.dummy_answer and options.load_format != "dummy":
        raise SetupError("The option dummy_answer needs --load-format dummy.")
    return own
