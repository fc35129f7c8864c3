"""All of a checkpoint's networks, from its two files of weights."""

import torch

from omni_duplex.engine.weights import Source, Weights
from omni_duplex.models.qwen3_tts.config import Config
from omni_duplex.models.qwen3_tts.nn.codec_decoder import CodecDecoder
from omni_duplex.models.qwen3_tts.nn.codec_encoder import CodecEncoder
from omni_duplex.models.qwen3_tts.nn.predictor import Predictor
from omni_duplex.models.qwen3_tts.nn.speaker_encoder import SpeakerEncoder
from omni_duplex.models.qwen3_tts.nn.talker import Talker
from omni_duplex.models.qwen3_tts.stages.talker import MAX_ROWS
from omni_duplex.platforms.base import Platform


class Networks:
    def __init__(self, model: Source, codec: Source, config: Config, platform: Platform) -> None:
        weights, codec_weights = (
            Weights(each, platform, platform.dtype) for each in (model, codec)
        )
        sizes = config.model.talker_config
        self.talker = Talker(weights / "talker", sizes, MAX_ROWS)
        self.predictor = Predictor(
            weights / "talker.code_predictor",
            sizes.code_predictor_config,
            self.talker.group_tables,
            MAX_ROWS,
        )
        self.codec_decoder = CodecDecoder(codec_weights / "decoder", config.codec.decoder_config)
        self.encoders: tuple[SpeakerEncoder, CodecEncoder] | None = None
        if config.model.tts_model_type == "base":
            speaker = weights.as_type(torch.float32) / "speaker_encoder"
            encoder = codec_weights.as_type(torch.float32) / "encoder"
            self.encoders = (
                SpeakerEncoder(speaker, config.model.speaker_encoder_config, sizes.decoder.width),
                CodecEncoder(encoder, config.codec.encoder_config),
            )
