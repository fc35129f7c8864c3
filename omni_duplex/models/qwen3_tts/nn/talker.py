"""The Talker, which reads text and earlier frames and gives each frame's first code."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.weights import Weights
from omni_duplex.models.qwen3_tts.config import GROUPS, TalkerConfig


class Talker:
    def __init__(self, weights: Weights, config: TalkerConfig, spare_rows: int) -> None:
        width, text_width = config.decoder.width, config.text_hidden_size
        codes = config.code_predictor_config.vocab_size
        self.config = config
        self.decoder = Decoder(weights / "model", config.decoder)
        self.head = weights.linear(width, {"codec_head": config.vocab_size}, False)
        self._text = weights.get("model.text_embedding.weight", config.text_vocab_size, text_width)
        self._text_in = weights.linear(text_width, {"text_projection.linear_fc1": text_width})
        self._text_out = weights.linear(text_width, {"text_projection.linear_fc2": width})

        later = weights / "code_predictor.model.codec_embedding"
        tables = [weights.get("model.codec_embedding.weight", config.vocab_size, width)]
        tables += [later.get(f"{group}.weight", codes, width) for group in range(GROUPS - 1)]
        # One table: each group's codes, a row of zeros, and spare rows for a batch's x-vectors.
        self.code_table = torch.cat([*tables, tables[0].new_zeros(1 + spare_rows, width)])
        sizes = [len(table) for table in tables]
        self.zero_row = sum(sizes)
        self.group_starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.group_tables = self.code_table[: self.zero_row].split_with_sizes(sizes)

    def embed(self, text_ids: Tensor, code_rows: Tensor) -> Tensor:
        """[T], and rows of `code_table` [T, GROUPS] -> [T, C]."""
        text = self._text_out(functional.silu(self._text_in(self._text.index_select(0, text_ids))))
        codes = self.code_table.index_select(0, code_rows.flatten())
        return text + codes.view(len(text), GROUPS, -1).sum(1)
