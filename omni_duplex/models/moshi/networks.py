"""All of a checkpoint's networks, from its two files of weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_duplex.engine.graphs import ROW_BUCKETS
from omni_duplex.engine.weights import Source, Weights
from omni_duplex.models.moshi.config import Config
from omni_duplex.models.moshi.nn.lm import Depth, Temporal
from omni_duplex.models.moshi.nn.mimi import MimiDecoder, MimiEncoder
from omni_duplex.platforms.base import Platform

MAX_ROWS = ROW_BUCKETS[-1]


class Networks:
    def __init__(
        self,
        lm: Source,
        mimi: Source,
        config: Config,
        platform: Platform,
        voice_embeddings: Sequence[Tensor] = (),
    ) -> None:
        weights = Weights(lm, platform, platform.dtype)
        self.temporal = Temporal(weights, config.lm, voice_embeddings)
        self.depth = Depth(weights, config.lm, MAX_ROWS)
        # bfloat16 would change one code in seven.
        is_wide = platform.dtype == torch.float32
        codec = Weights(mimi, platform, torch.float32 if is_wide else torch.float16)
        self.encoder = MimiEncoder(codec, config.mimi)
        self.decoder = MimiDecoder(codec, config.mimi)
