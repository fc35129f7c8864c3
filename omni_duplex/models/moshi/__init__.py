"""Moshi and PersonaPlex: native full duplex in frames of 80 ms. See docs/moshi.md."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_duplex.core.model import Facets
from omni_duplex.engine import hub
from omni_duplex.models import registry
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.moshi.options import MoshiLoadOptions, SessionOptions
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.resources import Resources

MIMI_FILE = "tokenizer-e351c8d8-checkpoint125.safetensors"
TOKENIZER_FILE = "tokenizer_spm_32k_3.model"
VOICES_FILE = "voices.tgz"

_KYUTAI_ID = re.compile(r"kyutai/moshik[ao]-pytorch-bf16", re.IGNORECASE)


class MoshiFamily(Family):
    load_options = MoshiLoadOptions
    session_options = SessionOptions

    def matches_name(self, model: str) -> bool:
        folder = Path(model).expanduser()
        return bool(_KYUTAI_ID.fullmatch(model)) or (folder / MIMI_FILE).is_file()

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        # The port of Moshi in transformers has the same type, and other files.
        is_port = "audio_encoder_config" in config
        return config.get("model_type") in ("moshi", "personaplex") and not is_port

    def fetch(self, options: ModelOptions) -> Path:
        if stt := MoshiLoadOptions.of(options).stt:
            registry.download(registry.part_options(options, stt))
        weights = [] if options.load_format == "dummy" else ["model.safetensors", MIMI_FILE]
        files = ["*config.json", TOKENIZER_FILE, VOICES_FILE, *weights]
        return hub.fetch(options.model, files, options.revision)

    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        from omni_duplex.models.moshi.loading import load_stages
        from omni_duplex.models.moshi.model import Moshi

        if only not in (None, "conversations"):
            return Facets()
        scheduler = resources.scheduler  # a platform that cannot be used costs no download
        speech_to_text = None
        if stt := MoshiLoadOptions.of(options).stt:  # first, since the caches take what is left
            part = registry.load_part(options, stt, "speech_to_text", resources)
            speech_to_text = part.speech_to_text
        stages = load_stages(self.fetch(options), scheduler, options)
        resources.cache_gauges.append(lambda: {"temporal": stages.pool.used_ratio})
        model = Moshi(stages, options, resources.detector, speech_to_text)
        return Facets(conversations=model, speech_to_text=speech_to_text)
