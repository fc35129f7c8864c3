"""Speech to text with Whisper."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

RATE_HZ = 16_000


class WhisperFamily(Family):
    def matches_config(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "whisper"

    def fetch(self, options: ModelOptions) -> Path:
        weights = [] if options.load_format == "dummy" else ["model*.safetensors"]
        return hub.fetch(options.model, ["*.json", "merges.txt", *weights], options.revision)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        from omni_duplex.models.whisper.checkpoint import load_checkpoint
        from omni_duplex.models.whisper.transcriber import Transcriber

        if only not in (None, "speech_to_text"):
            return Facets()
        scheduler = resources.scheduler
        checkpoint = load_checkpoint(self.fetch(options), options.load_format == "dummy")
        return Facets(speech_to_text=Transcriber(checkpoint, scheduler, resources.detector))
