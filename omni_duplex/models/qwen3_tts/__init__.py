"""Qwen3-TTS at 12 Hz: CustomVoice, VoiceDesign and Base. See docs/qwen3-tts.md."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

logger = logging.getLogger(__name__)

CODEC_FOLDER = "speech_tokenizer"


class Qwen3TtsFamily(Family):
    def matches_config(self, config: Mapping[str, Any]) -> bool:
        # The 25 Hz models have the same type, and another codec.
        kinds = config.get("model_type"), config.get("tokenizer_type")
        return kinds == ("qwen3_tts", "qwen3_tts_tokenizer_12hz")

    def fetch(self, options: ModelOptions) -> Path:
        weights = [] if options.load_format == "dummy" else ["*.safetensors"]
        return hub.fetch(options.model, ["*.json", "merges.txt", *weights], options.revision)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        from omni_duplex.models.qwen3_tts.loading import load_tts

        if only not in (None, "text_to_speech"):
            return Facets()
        if options.dtype == "float16":
            raise SetupError("Qwen3-TTS overflows in float16. Use --dtype bfloat16 or float32.")
        scheduler = resources.scheduler  # a platform that cannot be used costs no download
        tts = load_tts(self.fetch(options), scheduler, options, is_part=only is not None)
        if only and not tts.config.model.talker_config.spk_id:
            logger.warning(
                "%s has no voice of its own: speech that is given none gets a new one each time.",
                options.model,
            )
        resources.cache_gauges.append(tts.stages.slots.used_ratios)
        return Facets(text_to_speech=tts)
