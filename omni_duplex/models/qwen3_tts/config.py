"""The checkpoint's three configuration files, under their own key names."""

import math
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from omni_duplex.engine.hub import read_config_file
from omni_duplex.engine.layers.decoder import DecoderConfig
from omni_duplex.models.qwen3_tts import CODEC_FOLDER

GROUPS = 16  # codes in a frame


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())


class PredictorConfig(_Section):
    vocab_size: int  # of each group

    @cached_property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig.parse(self.model_dump(), "qwen3")


class TalkerConfig(PredictorConfig):
    """Its vocabulary is the first group's codes, and then control ids."""

    code_predictor_config: PredictorConfig
    num_code_groups: Literal[16]
    text_vocab_size: int
    text_hidden_size: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, str | Literal[False]] = {}


class SpeakerEncoderConfig(_Section):
    """The published files state none of these sizes."""

    mel_dim: int = 128
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class ModelConfig(_Section):
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    talker_config: TalkerConfig
    speaker_encoder_config: SpeakerEncoderConfig = SpeakerEncoderConfig()
    im_start_token_id: int
    im_end_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int


class CodecDecoderConfig(_Section):
    codebook_size: int
    codebook_dim: int
    latent_dim: int
    decoder_dim: int
    sliding_window: int
    upsampling_ratios: tuple[int, ...]
    upsample_rates: tuple[int, ...]

    @cached_property
    def decoder(self) -> DecoderConfig:
        return DecoderConfig.parse(self.model_dump(), "llama")

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsampling_ratios + self.upsample_rates)


class CodecEncoderConfig(_Section):
    codebook_size: int
    codebook_dim: int
    num_filters: int
    kernel_size: int
    residual_kernel_size: int
    last_kernel_size: int
    compress: int
    upsampling_ratios: tuple[int, ...]  # the strides, last first
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    sliding_window: int


class CodecConfig(_Section):
    input_sample_rate: Literal[24_000]
    output_sample_rate: Literal[24_000]
    decoder_config: CodecDecoderConfig
    encoder_config: CodecEncoderConfig


class GenerationConfig(_Section):
    """The defaults are the published ones."""

    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0


class Config(NamedTuple):
    model: ModelConfig
    codec: CodecConfig
    generation: GenerationConfig


def read_config(folder: Path) -> Config:
    generation = folder / "generation_config.json"
    return Config(
        read_config_file(ModelConfig, folder / "config.json"),
        read_config_file(CodecConfig, folder / CODEC_FOLDER / "config.json"),
        read_config_file(GenerationConfig, generation)
        if generation.exists()
        else GenerationConfig(),
    )
