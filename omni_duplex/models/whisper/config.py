"""A checkpoint's sizes, from its config.json. Unknown keys are ignored."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from omni_duplex.engine.layers.encoder import EncoderConfig

logger = logging.getLogger(__name__)

FULL_WINDOW_S = 30
FRAMES_PER_S = 50  # of the encoder's output
AUDIO_POSITIONS = FULL_WINDOW_S * FRAMES_PER_S


@dataclass(frozen=True)
class Config:
    mel_bins: int
    encoder: EncoderConfig
    decoder: EncoderConfig
    vocabulary: int
    text_positions: int
    ties_embeddings: bool
    # The cross-attention heads that follow the speech through time, each as (layer, head).
    alignment_heads: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, raw: Mapping[str, Any], generation: Mapping[str, Any]) -> "Config":
        def sizes(part: str) -> EncoderConfig:
            keys = f"{part}_layers", "d_model", f"{part}_attention_heads", f"{part}_ffn_dim"
            return EncoderConfig(*(raw[key] for key in keys))

        if (activation := raw.get("activation_function", "gelu")) != "gelu":
            raise ValueError(f"its activation_function is {activation!r}, not 'gelu'")
        try:
            return cls(
                mel_bins=raw["num_mel_bins"],
                encoder=sizes("encoder"),
                decoder=sizes("decoder"),
                vocabulary=raw["vocab_size"],
                text_positions=raw["max_target_positions"],
                ties_embeddings=raw.get("tie_word_embeddings", True),
                alignment_heads=_alignment_heads(generation, sizes("decoder")),
            )
        except KeyError as missing:
            raise ValueError(f"its config.json lacks the key {missing}") from None


def _alignment_heads(
    generation: Mapping[str, Any], decoder: EncoderConfig
) -> tuple[tuple[int, int], ...]:
    """Those that the checkpoint names, or else every head of the decoder's upper half."""
    heads = set(product(range(decoder.layers), range(decoder.heads)))
    named = {(layer, head) for layer, head in generation.get("alignment_heads") or []}
    if not named <= heads:  # a distilled model may have kept its teacher's
        logger.warning("Word times may be coarse: alignment_heads names heads that Whisper lacks.")
        named = set()
    return tuple(sorted(named or {each for each in heads if each[0] >= decoder.layers // 2}))
