"""Speech to text with Whisper."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family, LoadOptions
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

RATE_HZ = 16_000
_PART_MEMORY_FRACTION = 0.05  # beside another model, whose caches take the rest


class WhisperLoadOptions(LoadOptions):
    # With random weights: how many tokens each second of speech is transcribed as.
    dummy_tokens_per_s: float = Field(4, gt=0, le=14)


class WhisperFamily(Family):
    load_options = WhisperLoadOptions

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "whisper"

    def fetch(self, options: ModelOptions) -> Path:
        weights = [] if options.load_format == "dummy" else ["model*.safetensors"]
        return hub.fetch(options.model, ["*.json", "merges.txt", *weights], options.revision)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        from omni_duplex.models.whisper.checkpoint import load_checkpoint
        from omni_duplex.models.whisper.decoding import GreedyDecoder
        from omni_duplex.models.whisper.slots import Slots
        from omni_duplex.models.whisper.transcriber import Transcriber

        if only not in (None, "speech_to_text"):
            return Facets()
        own, dummy = WhisperLoadOptions.of(options), options.load_format == "dummy"
        if "dummy_tokens_per_s" in own.model_fields_set and not dummy:
            raise SetupError("The option dummy_tokens_per_s needs --load-format dummy.")
        scheduler = resources.scheduler
        platform = scheduler.platform
        checkpoint = load_checkpoint(self.fetch(options), platform, dummy=dummy)
        fraction = options.memory_fraction or platform.cache_memory_fraction
        fraction = _PART_MEMORY_FRACTION if only else fraction
        is_alone = not only and platform.uses_graphs  # on a card, with no answers to hold up
        slots = Slots(checkpoint.network, fraction, options.max_sessions, is_alone)
        script_rate = own.dummy_tokens_per_s if dummy else None
        decoder = GreedyDecoder(checkpoint, scheduler, slots, script_rate, is_alone)
        transcriber = Transcriber(checkpoint.tokens, decoder, slots, resources.detector)
        return Facets(speech_to_text=transcriber)
