"""Sizes of the checkpoint's parts, read from its own files. Unknown keys are ignored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import read_json, require
from omni_duplex.engine.layers.decoder import DecoderConfig
from omni_duplex.engine.layers.encoder import EncoderConfig
from omni_duplex.models.minicpmo import CODE2WAV_FOLDER

RATE_HZ = 16_000  # of the input
UNIT_S = 1.0
MEL_BINS = 80
FRAMES_PER_CODE = 2  # of mel, for each speech code


@dataclass(frozen=True)
class VisionConfig:
    encoder: EncoderConfig
    patch_size: int
    table_side: int  # of the square table of positions
    epsilon: float
    queries: int
    tile_side: int  # a tile has about this many pixels squared


@dataclass(frozen=True)
class TalkerConfig:
    decoder: DecoderConfig
    codes: int  # the last one ends speech
    text_tokens: int
    audio_bos_id: int
    text_eos_id: int
    normalizes_hidden: bool


@dataclass(frozen=True)
class FlowConfig:
    codes: int
    speaker_size: int
    code_encoder: EncoderConfig
    mel_layers: int
    dit: EncoderConfig
    dit_head_size: int
    guidance: float


@dataclass(frozen=True)
class Config:
    thinker: DecoderConfig
    vocabulary: int
    audio: EncoderConfig
    audio_positions: int
    audio_pool: int
    vision: VisionConfig
    talker: TalkerConfig
    flow: FlowConfig


class _FlowLoader(yaml.SafeLoader):
    """flow.yaml tags its mappings with Python classes to build. Here they stay mappings."""


_FlowLoader.add_multi_constructor(
    "!new:", lambda loader, _, node: loader.construct_mapping(node, deep=True)
)


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        audio, vision, talker = raw["audio_config"], raw["vision_config"], raw["tts_config"]
        audio_keys = "encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim"
        vision_keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
        return Config(
            thinker=DecoderConfig.parse(raw, "qwen3"),
            vocabulary=raw["vocab_size"],
            audio=EncoderConfig(*(audio[key] for key in audio_keys)),
            audio_positions=audio.get("max_source_positions", 1500),
            audio_pool=raw.get("audio_pool_step", 5),
            vision=VisionConfig(
                EncoderConfig(*(vision[key] for key in vision_keys)),
                patch_size=vision["patch_size"],
                table_side=vision["image_size"] // vision["patch_size"],
                epsilon=vision.get("layer_norm_eps", 1e-6),
                queries=raw.get("query_num", 64),
                tile_side=raw.get("slice_config", {}).get("scale_resolution", 448),
            ),
            talker=TalkerConfig(
                DecoderConfig.parse(talker, "llama"),
                codes=talker["num_audio_tokens"],
                text_tokens=talker["num_text_tokens"],
                audio_bos_id=talker["audio_bos_token_id"],
                text_eos_id=talker["text_eos_token_id"],
                normalizes_hidden=talker.get("normalize_projected_hidden", False),
            ),
            flow=_read_flow(folder),
        )
    except KeyError as missing:
        raise SetupError(f"{path} lacks the key {missing}.") from missing


def _read_flow(folder: Path) -> FlowConfig:
    # A folder of bare configuration files may keep it beside config.json.
    path = folder / "flow.yaml"
    if not path.exists():
        path = require(folder / CODE2WAV_FOLDER / "flow.yaml")
    try:
        flow: dict[str, Any] = yaml.load(path.read_bytes(), _FlowLoader)["flow"]
        encoder, dit = flow["encoder"], flow["decoder"]["estimator"]
        encoder_keys = "num_blocks", "output_size", "attention_heads", "linear_units"
        width = dit["hidden_size"]
        return FlowConfig(
            codes=flow["vocab_size"],
            speaker_size=flow["spk_embed_dim"],
            code_encoder=EncoderConfig(*(encoder[key] for key in encoder_keys)),
            mel_layers=encoder["num_up_blocks"],
            dit=EncoderConfig(dit["depth"], width, dit["num_heads"], int(width * dit["mlp_ratio"])),
            dit_head_size=dit["head_dim"],
            guidance=flow["decoder"]["inference_cfg_rate"],
        )
    except KeyError as missing:
        raise SetupError(f"{path} lacks the key {missing}.") from missing
    except (yaml.YAMLError, TypeError) as error:
        raise SetupError(f"{path} is not a flow configuration: {error}") from error
