"""The code predictor: from the Talker's state and a frame's first code to its other fifteen."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.layers.frame_decoding import FrameDecoding
from omni_duplex.engine.weights import Weights
from omni_duplex.models.qwen3_tts.config import GROUPS, PredictorConfig
from omni_duplex.platforms.operands import Linear


class Predictor:
    def __init__(
        self, weights: Weights, config: PredictorConfig, tables: Sequence[Tensor], max_rows: int
    ) -> None:
        sizes, talker_width = config.decoder, tables[0].shape[1]
        self._decoder = Decoder(weights / "model", sizes, allows_fp8=False)
        self._heads = [
            weights.linear(sizes.width, {f"lm_head.{group}": config.vocab_size}, False)
            for group in range(GROUPS - 1)
        ]
        self._project: Linear = torch.nn.Identity()
        if talker_width != sizes.width:
            self._project = weights.linear(talker_width, {"small_to_mtp_projection": sizes.width})
        self._tables = [self._project(table) for table in tables[:-1]]  # the last is never fed
        counts = [2, *[1] * (GROUPS - 2)]  # the first pass has the Talker's state too
        self._decoding = FrameDecoding(self._decoder, counts, max_rows, rotates=True)

    def __call__(
        self, hidden: Tensor, first_codes: Tensor, draw: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """[B, Talker width] and [B] -> [B, GROUPS]. `draw` takes logits [B, V] and their group."""
        codes = [first_codes]
        for fed, (table, head) in enumerate(zip(self._tables, self._heads, strict=True)):
            x = table.index_select(0, codes[-1])
            if not fed:
                x = torch.stack([self._project(hidden), x], 1).flatten(0, 1)  # [2B, C]
            codes.append(draw(head(self._decoding(self._decoder, fed, x)), fed + 1))
        return torch.stack(codes, 1)
