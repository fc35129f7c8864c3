"""MiniCPM-o 4.5, native full duplex. docs/minicpmo.md tells how its parts fit together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models import registry
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.minicpmo.options import MiniCpmLoadOptions, SessionOptions
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

CODE2WAV_FOLDER = "assets/token2wav"
DEFAULT_VOICE_FILE = "assets/HT_ref_audio.wav"
_SMALL_FILES = ["*.json", f"{CODE2WAV_FOLDER}/flow.yaml", DEFAULT_VOICE_FILE]
_WEIGHT_FILES = ["*.safetensors", f"{CODE2WAV_FOLDER}/*"]


class MiniCpmFamily(Family):
    load_options = MiniCpmLoadOptions
    session_options = SessionOptions

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        # Other versions have the same type, and other networks.
        return config.get("model_type") == "minicpmo" and str(config.get("version", 4.5)) == "4.5"

    def fetch(self, options: ModelOptions) -> Path:
        if stt := MiniCpmLoadOptions.of(options).stt:
            registry.download(registry.part_options(options, stt))
        weights = [] if options.load_format == "dummy" else _WEIGHT_FILES
        return hub.fetch(options.model, _SMALL_FILES + weights, options.revision)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        from omni_duplex.models.minicpmo.loading import load_stages
        from omni_duplex.models.minicpmo.model import MiniCpm

        if only == "speech_to_text":
            stt = MiniCpmLoadOptions.of(options).stt
            return registry.load_part(options, stt, only, resources) if stt else Facets()
        own, speech_to_text = MiniCpmLoadOptions.of(options), None
        scheduler = resources.scheduler  # a platform that cannot be used costs no download
        if own.stt and only is None:  # first, since the stages take the memory that is left
            part = registry.load_part(options, own.stt, "speech_to_text", resources)
            speech_to_text = part.speech_to_text
        stages = load_stages(self.fetch(options), scheduler, options, only == "text_to_speech")
        resources.on_close(stages.close)
        resources.cache_gauges.append(stages.used_ratios)
        model = MiniCpm(stages, options, resources.detector, speech_to_text)
        return Facets(model, model, speech_to_text)
